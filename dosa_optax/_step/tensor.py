"""One tensor's whole update: its second moment, the pool, the clip, momentum, and the finish."""

import dataclasses
import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from dosa_optax._step import finish, hashing, rule, second_moment, sums, xla
from dosa_optax._step.anchors import Anchor, Arrays, Factored
from dosa_optax._step.dense import DenseMomentum, Stored
from dosa_optax._step.direction import Direction
from dosa_optax._step.layers import Layer, Tree
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.numerics import clean, narrow, widen
from dosa_optax._step.scalars import Scalars
from dosa_optax._step.subspace import SubspaceMomentum


class Paging(Protocol):
    """How a tensor's promoted tiles step. `table` and `pool` are the pool's own business."""

    def advance(
        self, layer: Layer, direction: Direction, scalars: Scalars, table: Tree, pool: Tree
    ) -> tuple[Direction, Tree, Tree]:
        """The direction with those tiles in it, the values at the probes, and the new pool."""


@dataclasses.dataclass(frozen=True)
class TensorPlan:
    """What is static about a tensor's update. Tensors that agree on it are traced once.

    Attributes:
      anchor: None for an exact tensor, which follows Adam.
      has_dense: the optimizer has dense momentum, beside which the anchor takes short cuts.
      layers_together: orthogonalise all layers at once, because they lie on different devices.
      gain: what the update is multiplied by at the end.
    """

    matrix: Matrix
    anchor: Anchor | None
    has_dense: bool
    momentum: DenseMomentum | SubspaceMomentum | None = None
    nesterov: bool = False
    orthogonalized: bool = False
    layers_together: bool = False
    paging: Paging | None = None
    gain: float = 1.0

    @property
    def steps_from_momentum(self) -> bool:
        """Whether the pool is read for the last time where the new momentum is made."""
        if isinstance(self.momentum, DenseMomentum):
            kind = self.momentum.format
            return kind.is_integer and not kind.offset and not self.nesterov
        return self.momentum is not None


class TensorState(NamedTuple):
    """For an exact tensor these are Adam's `(nu,)` and `Stored(mu, None)`."""

    anchor: Arrays
    momentum: Stored | None


class Own(NamedTuple):
    """A tensor's arrays. `param` is there only if the update is scaled by it."""

    grad: jax.Array
    state: TensorState
    param: jax.Array | None


class Shared(NamedTuple):
    """What each layer of a tensor reads whole. `salt` gives the tensor noise of its own."""

    scalars: Scalars
    salt: jax.Array
    table: Tree = None


class Stepped(NamedTuple):
    update: jax.Array
    state: TensorState
    not_finite: jax.Array
    probes: Tree
    pool: Tree


@functools.partial(jax.jit, static_argnums=0)
def step_tensor(plan: TensorPlan, layer: Layer, own: Own, shared: Shared, pool: Tree) -> Stepped:
    """Steps a whole tensor, or with `layer` that one layer of a stack."""
    anchor, direction, not_finite = precondition(plan, layer, own, shared)
    probes = None
    if plan.paging and direction:
        direction, probes, pool = plan.paging.advance(
            layer, direction, shared.scalars, shared.table, pool
        )
    own = own._replace(state=own.state._replace(anchor=anchor))
    update, momentum = average(plan, layer, own, shared, direction)
    # The next tensor writes the pool in place, so this one must have finished reading it.
    if plan.paging and momentum and plan.steps_from_momentum:
        factor, pool = xla.finished((momentum.factor, pool), shared.scalars.step)
        momentum = momentum._replace(factor=factor)
    elif plan.paging:
        update, pool = xla.finished((update, pool), shared.scalars.step)
    return Stepped(update, TensorState(anchor, momentum), not_finite, probes, pool)


def precondition(
    plan: TensorPlan, layer: Layer, own: Own, shared: Shared
) -> tuple[Arrays, Direction | None, jax.Array]:
    """The new second moment, a compressed tensor's direction, and the count not finite."""
    matrix, grad, arrays, scalars = (
        plan.matrix.at(layer),
        own.grad,
        own.state.anchor,
        shared.scalars,
    )
    if plan.anchor is None:
        nu = rule.adam_second_moment(arrays[0], clean(grad), scalars.adam)
        return (nu,), None, sums.count_not_finite(grad)
    if isinstance(plan.anchor, Factored):
        return second_moment.advance_factored(matrix, plan.has_dense, arrays, grad, scalars)
    noise = hashing.Noise(hashing.derive_seed(scalars.seed), layer, shared.salt)
    return second_moment.advance_any(matrix, plan.anchor, arrays, grad, scalars, noise)


def average(
    plan: TensorPlan, layer: Layer, own: Own, shared: Shared, direction: Direction | None
) -> tuple[jax.Array, Stored | None]:
    """The update and the new momentum. `own` has the second moment with this gradient in it."""
    matrix, (anchor, stored), scalars = plan.matrix.at(layer), own.state, shared.scalars
    if direction is None:
        assert stored is not None
        update, mu = rule.adam(
            clean(own.grad), stored.values, anchor[0], scalars.hyper, scalars.adam, plan.nesterov
        )
        if scalars.exact_threshold is not None:
            mean_square = jnp.mean(update * update, matrix.axes, keepdims=True)
            update *= rule.clipping_factor(mean_square, scalars.exact_threshold)
        stored = Stored(mu, None)
    elif plan.momentum and stored:
        momentum = dataclasses.replace(plan.momentum, matrix=matrix)
        noise = hashing.Noise(scalars.seed, layer, shared.salt)
        update, stored = momentum.average(stored, direction, scalars, noise, plan.nesterov)
    else:
        update = direction.clip(scalars) * direction.elements(scalars)

    if plan.orthogonalized:
        update = finish.orthogonalised(matrix, narrow(update, own.grad.dtype), plan.layers_together)
    if own.param is not None:
        update = finish.parameter_scaled(matrix, update, own.param)
    if plan.gain != 1:
        update = plan.gain * widen(update)
    return narrow(update, own.grad.dtype), stored
