"""Stage 1: a cheap second moment for large tensors, and Adam's for the rest."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from dosa_optax import _checks
from dosa_optax._options import Mask, Pins, Sharding
from dosa_optax._stages import plumbing
from dosa_optax._stages.handoff import Handoff, Settings, Source, UnfinishedDosaUpdate
from dosa_optax._state.blueprint import Blueprint, PerTensor, Slot, beside, placeholder
from dosa_optax._state.layout import Hints, Layout, Tensor
from dosa_optax._step import anchors, second_moment
from dosa_optax._step.formats import rank_of
from dosa_optax._step.layers import Operands, per_tensor
from dosa_optax._step.numerics import Hyperparameters

_DEFAULT_B2 = 0.999
_SMALLEST_EPS = 1e-18
_LARGEST_RANK = 256
_MOST_COUNTED = 2**30


class AnchorState(NamedTuple):
    """The second moments.

    Attributes:
      not_finite: how many gradient elements were NaN or infinite, and so counted as zero.
      nu: like the parameters. Adam's for an exact tensor, or else the anchor's first array.
      factors: at each compressed parameter's path, a tuple of the anchor's other arrays.
      norm: the last global norm that `value_and_step` measured for `max_norm`, or 0.
    """

    blueprint: "AnchorBlueprint"
    header: jax.Array
    count: jax.Array  # type: ignore[assignment]
    not_finite: jax.Array
    nu: Any
    factors: Any
    norm: jax.Array

    def arrays(self, tensor: Tensor) -> anchors.Arrays:
        """A tensor's anchor, in a bare state."""
        return self.nu[tensor.index], *(self.factors[tensor.index] or ())

    def with_arrays(self, arrays: list[anchors.Arrays]) -> "AnchorState":
        nu, factors = PerTensor(a[0] for a in arrays), PerTensor(a[1:] or None for a in arrays)
        return self._replace(nu=nu, factors=factors)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AnchorBlueprint(Blueprint):
    """The anchors.

    Attributes:
      request: the options of the `scale_by_dosa` that made this, if one did.
      decays: `b1` and `b2` at `init`, unless they were traced. Only `convert` reads them.
    """

    anchor: anchors.Anchor
    request: tuple[tuple[str, str], ...] = ()
    decays: tuple[float | None, ...] = dataclasses.field(default=(None, None), compare=False)

    def identity(self) -> list[Any]:
        return ["anchor", [self.kind(tensor).name for tensor in self.layout.compressed]]

    def kind(self, tensor: Tensor) -> anchors.Anchor:
        return anchors.Dense() if "v" in tensor.pins else self.anchor

    def tensor_slots(self, tensor: Tensor) -> tuple[Slot, ...]:
        if tensor.why_exact:
            return (beside(tensor, tensor.shape) if tensor.size else placeholder(tensor, "int8"),)
        return tuple(beside(tensor, *each) for each in self.kind(tensor).shapes(tensor.matrix))

    def design(self) -> AnchorState:
        counter: Any = Slot((), jnp.int32)
        state = AnchorState(self, self.header, counter, counter, None, None, Slot(()))  # type: ignore[arg-type]
        return state.with_arrays([self.tensor_slots(t) for t in self.layout.tensors])  # type: ignore[misc]


def design_anchor(layout: Layout, anchor: str) -> AnchorBlueprint:
    return AnchorBlueprint(layout, parse_anchor(anchor))


def parse_anchor(anchor: str) -> anchors.Anchor:
    _checks.require_static("anchor", anchor)
    if anchor in ("factored", "8bit"):
        return anchors.Factored() if anchor == "factored" else anchors.EightBit()
    if 0 < rank_of(anchor) <= _LARGEST_RANK:
        return anchors.LowRank(rank_of(anchor))
    raise ValueError(
        f"`anchor` must be 'factored', '8bit', or a rank from 'rank1' to 'rank{_LARGEST_RANK}'; "
        f"got {anchor!r}."
    )


def factored_anchor(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = _DEFAULT_B2,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    anchor: str = "factored",
    momentum: str | None = None,
    stacked: Mask = None,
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
    kind, hints = parse_anchor(anchor), Hints(stacked, pins, sharding)
    settings = Settings(bool(nesterov), _checks.float_dtype_name("mu_dtype", mu_dtype))

    def update(updates: Any, state: AnchorState, params: Any = None) -> tuple[Any, AnchorState]:
        if isinstance(updates, UnfinishedDosaUpdate):
            raise TypeError(f"factored_anchor received {updates!r}")
        if not isinstance(state.blueprint, AnchorBlueprint):
            if jax.tree.leaves(updates):
                raise ValueError("This state was made from a tree without parameters; redo `init`.")
            return updates, state
        blueprint = state.blueprint
        plumbing.require_made_with(anchor=(blueprint.anchor.name, kind.name))
        grads = blueprint.layout.gradient_leaves(updates)
        hyper = hyperparameters(b1, b2, eps, eps_root)

        def like(old: AnchorState) -> Any:
            return {
                t.index: Source(grads[t.index], None, old.arrays(t), blueprint.kind(t))  # type: ignore[arg-type]
                for t in blueprint.layout.compressed
            }, None

        step = functools.partial(_step, has_dense=momentum is not None)
        state, new, (sources, energies) = plumbing.advance(step, state, grads, hyper, like=like)
        handoff = Handoff(grads, hyper, new, sources, energies)
        treedef = jax.tree.structure(updates)
        return UnfinishedDosaUpdate(handoff, settings, treedef, "factored_anchor"), state

    def design(params: Any) -> AnchorBlueprint:
        decays = tuple(None if isinstance(x, jax.core.Tracer) else float(x) for x in (b1, b2))  # type: ignore[arg-type]
        return dataclasses.replace(design_anchor(hints.layout(params), anchor), decays=decays)

    return optax.GradientTransformation(plumbing.initialiser(design, AnchorState, ("nu",)), update)


def hyperparameters(
    b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, eps_root: ArrayLike
) -> Hyperparameters:
    def decay(value: ArrayLike) -> jax.Array:
        # bfloat16 rounds every decay above 0.998 to 1, which would freeze the moment.
        value = jnp.asarray(value, jnp.float32)
        return jnp.where(value >= 1, _DEFAULT_B2, value)

    unused = isinstance(eps_root, int | float) and eps_root == 0
    return Hyperparameters(
        decay(b1),
        decay(b2),
        jnp.maximum(jnp.asarray(eps, jnp.float32), _SMALLEST_EPS),
        None if unused else jnp.asarray(eps_root, jnp.float32),
    )


@functools.partial(jax.jit, static_argnames="has_dense", inline=True)
def _step(
    state: AnchorState, grads: list[jax.Array], hyper: Hyperparameters, has_dense: bool
) -> tuple[AnchorState, Any]:
    blueprint, count = state.blueprint, optax.safe_increment(state.count)
    step = second_moment.Step.at(count, hyper, forget_early=has_dense)
    arrays = [state.arrays(tensor) for tensor in blueprint.layout.tensors]
    sources, energies, not_finite = {}, {}, [state.not_finite.astype(jnp.float32)]
    for tensor in blueprint.layout.exact:
        operands = Operands((state.nu[tensor.index], grads[tensor.index]), hyper.b2)
        nu, bad = per_tensor(second_moment.exact, operands, tensor.why_whole)
        arrays[tensor.index] = (nu,)
        not_finite.append(bad)
    for tensor in blueprint.layout.compressed:
        index, kind = tensor.index, blueprint.kind(tensor)
        arrays[index], sources[index], energies[index], bad = per_tensor(
            functools.partial(second_moment.compressed, kind, tensor.matrix, has_dense),
            Operands((arrays[index], grads[index]), (np.uint32(index), step)),
            tensor.why_whole,
        )
        not_finite.append(bad)
    total = jnp.minimum(jnp.stack(not_finite).sum(), _MOST_COUNTED).astype(jnp.int32)
    return state.with_arrays(arrays)._replace(count=count, not_finite=total), (sources, energies)
