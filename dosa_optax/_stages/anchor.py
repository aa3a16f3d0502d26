"""Stage 1: a cheap second moment for large tensors, and dense AdamW state for the rest."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from dosa_optax import _checks
from dosa_optax._maths import anchors, hashing
from dosa_optax._maths.numerics import Hyperparameters, mix, newest_weight, saturate
from dosa_optax._options import Mask, Pins, Sharding
from dosa_optax._stages.carrier import Handoff, UnfinishedDosaUpdate, advance, rebox
from dosa_optax._storage import placement
from dosa_optax._storage.blueprint import Blueprint, Slot
from dosa_optax._storage.layout import Hints, Layout, Tensor

_DEFAULT_B2 = 0.999
_SMALLEST_EPS = 1e-18
_JOINED_SIZE = 2**14


class AnchorState(NamedTuple):
    """`mu` and `nu` are Adam's, for exact tensors. `finite` is False once a gradient was not."""

    blueprint: "AnchorBlueprint"
    header: Any
    count: Any
    finite: Any
    mu: Any
    nu: Any
    anchors: Any


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AnchorBlueprint(Blueprint):
    anchor: anchors.Anchor
    mu_dtype: str
    nesterov: bool

    def identity(self) -> list[Any]:
        return ["anchor", self.anchor.name, self.mu_dtype]

    def tensor_slots(self, tensor: Tensor) -> tuple[Slot, ...]:
        if tensor.why_exact:
            return tuple(Slot(tensor.shape, dtype, tensor.spec) for dtype in (self.mu_dtype, "f4"))
        return tuple(
            Slot(shape, dtype, tensor.spec if shape == tensor.shape else ())
            for shape, dtype in self.anchor.shapes(tensor.matrix)
        )

    def slots(self) -> AnchorState:
        dense = [self.tensor_slots(tensor) for tensor in self.layout.exact]
        return AnchorState(
            self,
            self.header,
            Slot((), jnp.int32),
            Slot((), jnp.bool_, fill=True),
            tuple(mu for mu, _ in dense) or None,
            tuple(nu for _, nu in dense) or None,
            tuple(self.tensor_slots(tensor) for tensor in self.layout.compressed) or None,
        )


def design_anchor(
    layout: Layout, anchor: str, mu_dtype: DTypeLike | None, nesterov: bool
) -> AnchorBlueprint:
    return AnchorBlueprint(layout, parse_anchor(anchor), _dtype_name(mu_dtype), bool(nesterov))


def parse_anchor(anchor: str) -> anchors.Anchor:
    _checks.require_static("anchor", anchor)
    if anchor in ("factored", "8bit"):
        return anchors.Factored() if anchor == "factored" else anchors.EightBit()
    rank = anchor.removeprefix("rank") if isinstance(anchor, str) else ""
    if rank != anchor and rank.isdecimal() and int(rank) > 0:
        return anchors.LowRank(int(rank))
    raise ValueError(
        f"`anchor` must be 'factored', '8bit', or a low rank such as 'rank4'; got {anchor!r}."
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
    stacked: Mask = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The first stage: keeps the anchor `v0 = row * column / mean` of every large tensor.

    Vectors, matrices of at most 1,024 elements and tensors pinned exact get AdamW's two moments.
    This state is the *floor*. Later stages take their decays and epsilons from here. The
    arguments are those of `scale_by_dosa`.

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
    parse_anchor(anchor)
    _dtype_name(mu_dtype)
    hints = Hints(stacked, pins, sharding)

    def init(params: Any) -> AnchorState:
        all_exact = pins is not None and pins.exact is True
        if not jax.tree.leaves(params):
            # A prefix of the real state, which is what `optax.tree.map_params` asks for.
            blank = AnchorState._make([jnp.zeros((), jnp.int32)] * len(AnchorState._fields))
            return blank._replace(mu=params, nu=params) if all_exact else blank
        layout = hints.layout(params)
        slots = design_anchor(layout, anchor, mu_dtype, nesterov).slots()
        state = placement.allocate(slots._replace(mu=None, nu=None), params)
        leaves = jax.tree.leaves(params)
        for moment in ("mu", "nu") if layout.exact else ():
            dense = tuple(
                placement.allocate_like(slot, leaves[tensor.index], params)
                for slot, tensor in zip(getattr(slots, moment), layout.exact, strict=True)
            )
            # Shaped and boxed like the parameters, they suit tools written for `optax.adamw`.
            whole = len(dense) == len(leaves)
            state = state._replace(**{moment: rebox(dense, params) if whole else dense})
        return state

    def update(updates: Any, state: AnchorState, params: Any = None) -> tuple[Any, AnchorState]:
        if isinstance(updates, UnfinishedDosaUpdate):
            raise TypeError(f"factored_anchor received {updates!r}")
        if not isinstance(state.blueprint, AnchorBlueprint):
            if jax.tree.leaves(updates):
                raise ValueError("This state was made from a tree without parameters; redo `init`.")
            return updates, state
        grads = state.blueprint.layout.gradient_leaves(updates)
        handoff = Handoff(grads, hyperparameters(b1, b2, eps, eps_root))
        new = advance(_step, state, handoff)
        handoff = handoff._replace(anchor=new, factors=prepare_factors(new))
        carrier = UnfinishedDosaUpdate(handoff, jax.tree.structure(updates), "factored_anchor")
        return carrier, rebox(new, state)

    return optax.GradientTransformation(init, update)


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


@jax.jit
def prepare_factors(state: AnchorState) -> dict[int, anchors.Arrays]:
    pairs = zip(state.blueprint.layout.compressed, state.anchors or (), strict=True)
    return {t.index: state.blueprint.anchor.prepare(t.matrix, arrays) for t, arrays in pairs}


def exact_updates(state: AnchorState, handoff: Handoff) -> list[jax.Array]:
    """Adam's update for each exact tensor, from moments that already include this step."""
    hyper, count = handoff.hyper, state.count.astype(jnp.float32)
    mu_scale, nu_scale = (newest_weight(b, count) / (1 - b) for b in (hyper.b1, hyper.b2))
    next_mu_scale = newest_weight(hyper.b1, count + 1) / (1 - hyper.b1)
    updates = []
    for tensor, mu, nu in zip(
        state.blueprint.layout.exact, state.mu or (), state.nu or (), strict=True
    ):
        mu = mu.astype(jnp.float32)
        if state.blueprint.nesterov:
            grad = handoff.grad(tensor)
            momentum = mix(mu * next_mu_scale, grad * mu_scale, 1 - hyper.b1)
        else:
            momentum = mu * mu_scale
        updates.append(momentum / hyper.denominator(jnp.sqrt(nu * nu_scale)))
    return updates


@jax.jit
def _step(state: AnchorState, handoff: Handoff) -> AnchorState:
    blueprint, hyper, grads = state.blueprint, handoff.hyper, handoff.grads
    layout, count = blueprint.layout, optax.safe_increment(state.count)
    mu, nu = [], []
    for tensor, m, v in zip(layout.exact, state.mu or (), state.nu or (), strict=True):
        grad = saturate(grads[tensor.index])
        mu.append(mix(m.astype(jnp.float32), grad, 1 - hyper.b1).astype(m.dtype))
        nu.append(mix(v, grad * grad, 1 - hyper.b2))

    weight, arrays, witnesses = newest_weight(hyper.b2, count), [], []
    for tensor, old in zip(layout.compressed, state.anchors or (), strict=True):
        grad, seed = grads[tensor.index], hashing.derive_seed(tensor.index, count)
        new, witness = blueprint.anchor.update(tensor.matrix, old, grad, weight, seed)
        arrays.append(new)
        witnesses.append(witness)
    finite = state.finite
    if layout.compressed:
        # Joined into one reduction: a kernel for each of hundreds of vectors compiles slowly.
        witnesses += [
            v if v.size <= _JOINED_SIZE and not layout.stripes else jnp.max(v) for v in nu
        ]
        finite &= jnp.isfinite(jnp.concatenate([x.ravel() for x in witnesses])).all()
    return state._replace(
        count=count,
        finite=finite,
        mu=tuple(mu) or None,
        nu=tuple(nu) or None,
        anchors=tuple(arrays) or None,
    )


def _dtype_name(mu_dtype: DTypeLike | None) -> str:
    try:
        name = jnp.dtype(jnp.float32 if mu_dtype is None else mu_dtype).name
    except TypeError:
        name = ""
    if name not in ("float16", "bfloat16", "float32", "float64"):
        raise ValueError(f"`mu_dtype` must be a floating-point dtype or None; got {mu_dtype!r}.")
    return "float32" if name == "float64" else name
