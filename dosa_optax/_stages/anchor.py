"""Stage 1: a cheap second moment for large tensors, and Adam's for the rest."""

import dataclasses
import functools

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from dosa_optax import _checks
from dosa_optax._options import KernelAxes, Mask, Pins, Sharding
from dosa_optax._stages import plumbing
from dosa_optax._stages.handoff import Handoff, UnfinishedDosaUpdate
from dosa_optax._state.anchors import AnchorBlueprint, AnchorState, design_anchor, parse_anchor
from dosa_optax._state.layout import Hints, Tensor
from dosa_optax._step import xla
from dosa_optax._step.direction import Direction, Source
from dosa_optax._step.layers import Layer, Operands, Tree, per_tensor
from dosa_optax._step.numerics import Hyperparameters
from dosa_optax._step.scalars import DEFAULT_B2, Scalars, hyperparameters
from dosa_optax._step.tensor import Own, Shared, TensorPlan, TensorState, precondition


def factored_anchor(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = DEFAULT_B2,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    anchor: str = "factored",
    momentum: str | None = None,
    stacked: Mask = None,
    kernel_axes: KernelAxes = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The first stage: keeps the anchor `v0 = row * column / mean` of every large tensor.

    Vectors, matrices of at most 1,024 elements and tensors pinned exact get Adam's `v`. Later
    stages take their decays and epsilons from here.

    Args:
      momentum: the dense format that `anchored_blend` keeps. Beside one, the anchor forgets its
        start as Adafactor's does, and a long matrix's shorter factor comes from an eighth of it,
        another each step, which saves a pass (our extension).
      b1: as in `scale_by_dosa`, like the other arguments.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> tx = optax.chain(dosa.factored_anchor(), dosa.anchored_blend())
      >>> grads = {"w": jnp.full((64, 64), -3.0)}
      >>> updates, _ = tx.update(grads, tx.init(grads))
      >>> round(float(updates["w"][0, 0]), 4)
      -1.0
    """
    for name, decay in (("b1", b1), ("b2", b2)):
        _checks.require_decay(name, decay)
    for name, epsilon in (("eps", eps), ("eps_root", eps_root)):
        _checks.require_number(name, epsilon, "[0, inf)")
    _checks.require_static("nesterov", nesterov)
    _checks.require_momentum(momentum)
    kind, hints = parse_anchor(anchor), Hints(stacked, pins, sharding, kernel_axes)
    dtype = _checks.float_dtype_name("mu_dtype", mu_dtype)

    def update(updates: Tree, state: AnchorState, params: Tree = None) -> tuple[Tree, AnchorState]:
        if isinstance(updates, UnfinishedDosaUpdate):
            raise TypeError(f"factored_anchor received {updates!r}")
        if plumbing.has_no_parameters(updates, state):
            return updates, state
        blueprint = state.blueprint
        plumbing.require_made_with(anchor=(blueprint.anchor.name, kind.name))
        grads = blueprint.layout.gradient_leaves(updates)
        step = functools.partial(_step, momentum=momentum)

        def like(old: AnchorState) -> Tree:
            def direction(tensor: Tensor) -> Direction:
                free: Tree = None
                arrays = grads[tensor.index], free, old.arrays(tensor), free
                return Direction(Source(*arrays, blueprint.kind(tensor)), free, free, free, free)

            return None, {tensor.index: direction(tensor) for tensor in blueprint.layout.compressed}

        hyper = hyperparameters(b1, b2, eps, eps_root)
        state, new, (scalars, directions) = plumbing.advance(step, state, grads, hyper, like=like)
        handoff, treedef = Handoff(grads, scalars, new, directions), jax.tree.structure(updates)
        options = bool(nesterov), dtype, momentum
        return UnfinishedDosaUpdate(handoff, treedef, "factored_anchor", *options), state

    def design(params: Tree) -> AnchorBlueprint:
        decays = tuple(None if isinstance(x, jax.core.Tracer) else float(x) for x in (b1, b2))  # type: ignore[arg-type]
        return dataclasses.replace(design_anchor(hints.layout(params), anchor), decays=decays)

    return optax.GradientTransformation(plumbing.initialiser(design, AnchorState, ("nu",)), update)


@functools.partial(jax.jit, static_argnames="momentum", inline=True)
def _step(
    state: AnchorState, grads: list[jax.Array], hyper: Hyperparameters, momentum: str | None
) -> tuple[AnchorState, tuple[Scalars, dict[int, Direction]]]:
    scalars, arrays, not_finite = state.next_scalars(hyper, momentum), {}, []
    directions: dict[int, Direction] = {}
    salts = xla.salts(len(grads), scalars.step)
    for tensor in state.blueprint.layout.filled:
        k, plan = tensor.index, state.blueprint.plan(tensor, momentum)
        own = Own(grads[k], TensorState(state.arrays(tensor), None), None)
        arrays[k], direction, bad = per_tensor(
            functools.partial(_of_tensor, plan),
            Operands(own, Shared(scalars, salts[k])),
            tensor.why_whole,
        )
        directions |= {k: direction} if direction else {}
        not_finite.append(bad)
    return state.advanced(scalars.step, arrays, not_finite), (scalars, directions)


@functools.partial(jax.jit, static_argnums=0)
def _of_tensor(plan: TensorPlan, layer: Layer, own: Own, shared: Shared, _: None) -> Tree:
    return precondition(plan, layer, own, shared)
