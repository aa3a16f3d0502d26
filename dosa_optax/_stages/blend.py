"""Stage 4: turns gradients and compact state into ordinary updates, and keeps their momentum."""

import dataclasses
import functools
import itertools
import warnings
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from dosa_optax import _checks
from dosa_optax._options import Mask, Pins, Sharding
from dosa_optax._paper import alpha_rules
from dosa_optax._paper.blend import ANCHOR_SHARE
from dosa_optax._stages import plumbing
from dosa_optax._stages.handoff import Handoff, Settings, scalar
from dosa_optax._state.blueprint import Blueprint, PerTensor, Slot, beside, placeholder
from dosa_optax._state.layout import Hints, Layout, Tensor
from dosa_optax._state.trees import resolve_mask
from dosa_optax._step import finish, xla
from dosa_optax._step import tensor as update
from dosa_optax._step.dense import DenseMomentum, Stored
from dosa_optax._step.formats import rank_of
from dosa_optax._step.layers import Operands, per_tensor
from dosa_optax._step.subspace import SubspaceMomentum

Alpha: TypeAlias = optax.ScalarOrSchedule | str | None


class BlendState(NamedTuple):
    """The momentum, and the blend's coefficients.

    Attributes:
      alpha: each sketched tensor's coefficient if a rule chooses it, else None.
      trial: what the rule `"lcb"` has seen, else None.
      mu: like the parameters. Adam's for an exact tensor, or else dense momentum's values, or
        the rows' side of a subspace.
      factor: at a parameter's path, each line's scale for integer momentum, or the columns' side.
    """

    blueprint: "BlendBlueprint"
    header: jax.Array
    alpha: Any
    trial: Any
    mu: Any = None
    factor: Any = None

    def stored(self, tensor: Tensor) -> Stored:
        """A tensor's momentum, in a bare state."""
        return Stored(self.mu[tensor.index], self.factor[tensor.index])

    def with_stored(self, stored: list[Stored]) -> "BlendState":
        mu, factor = map(PerTensor, zip(*stored, strict=True))
        return self._replace(mu=mu, factor=factor)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlendBlueprint(Blueprint):
    """With `placeholders`, `mu` has a leaf even for a tensor without momentum."""

    rule: str | None
    momentum: str | None
    mu_dtype: str
    placeholders: bool

    def identity(self) -> list[Any]:
        formats = [[index, *each.identity] for index, each in self.dense.items()]
        return ["blend", self.rule, self.mu_dtype, formats]

    @functools.cached_property
    def dense(self) -> dict[int, DenseMomentum | SubspaceMomentum]:
        """By tensor index."""
        names = [
            (t, t.pinned_momentum if t.pins else self.momentum) for t in self.layout.compressed
        ]
        return {t.index: self._in_format(t, name) for t, name in names if name}

    def _in_format(self, tensor: Tensor, name: str) -> DenseMomentum | SubspaceMomentum:
        if rank_of(name):
            # In a thin matrix, all the momentum in 8 bits takes less than its subspace.
            subspace, name = SubspaceMomentum(rank_of(name), tensor.matrix), "int8"
            if subspace.bits <= 8:
                return subspace
        return DenseMomentum.of(self.layout, tensor, name)

    def tensor_slots(self, tensor: Tensor) -> Stored:
        if tensor.index in self.dense:
            return self.dense[tensor.index].slots(self.layout, tensor)
        if tensor.why_exact and tensor.size:
            return Stored(beside(tensor, tensor.shape, self.mu_dtype), None)
        return Stored(placeholder(tensor, "int8") if self.placeholders else None, None)

    def design(self) -> BlendState:
        alpha = Slot((len(self.layout.sketchable),)) if self.rule else None
        trial = alpha_rules.trial_slots(self.layout) if self.rule == "lcb" else None
        state = BlendState(self, self.header, alpha, trial)  # type: ignore[arg-type]
        return state.with_stored([self.tensor_slots(tensor) for tensor in self.layout.tensors])


def design_blend(
    layout: Layout, alpha: Alpha, momentum: str | None, mu_dtype: DTypeLike | None
) -> BlendBlueprint:
    dtype = _checks.float_dtype_name("mu_dtype", mu_dtype)
    return BlendBlueprint(layout, _rule(layout, alpha), momentum, dtype, _is_whole(alpha, momentum))


def anchored_blend(
    alpha: Alpha = None,
    *,
    momentum: str | None = None,
    mu_dtype: DTypeLike | None = None,
    clipping_threshold: ArrayLike | str | None = "auto",
    floor: ArrayLike = ANCHOR_SHARE,
    orthogonalize: Mask = None,
    multiply_by_parameter_scale: bool = False,
    stacked: Mask = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The last stage: `g / sqrt(v0 + alpha * (decoded - v0))` (Eq. 8), clipped, then averaged.

    Promoted tiles use their own `v` and momentum instead, and exact tensors follow Adam.

    Args:
      alpha: as in `scale_by_dosa`, like the other arguments. Anything but None needs
        `sketch_moments` earlier in the chain.
      momentum: a format, a rank, or None. It takes no `"auto"`, having no budget.
      floor: the blend never falls below this share of the anchor (our extension).

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> tx = optax.chain(dosa.factored_anchor(), dosa.sketch_moments(), dosa.anchored_blend(0.75))
      >>> grads = jnp.ones((64, 64))
      >>> updates, _ = tx.update(grads, tx.init(grads))
      >>> round(float(jnp.mean(updates**2)), 3)
      1.0
    """
    if isinstance(alpha, str):
        _checks.require_choice("alpha", alpha, alpha_rules.RULES)
    elif alpha is not None and not callable(alpha):
        _checks.require_number("alpha", alpha, "[0, 1]")
    _checks.require_momentum(momentum)
    _checks.require_number("floor", floor, "(0, 1]")
    dtype = _checks.float_dtype_name("mu_dtype", mu_dtype)
    thresholds = _checks.clipping_thresholds(clipping_threshold)
    _checks.require_static("multiply_by_parameter_scale", multiply_by_parameter_scale)
    hints = Hints(stacked, pins, sharding)

    def apply(updates: Any, state: BlendState, params: Any = None) -> tuple[Any, BlendState]:
        if plumbing.is_empty(updates):
            return updates, state
        received = plumbing.receive("anchored_blend", updates, state)
        handoff, blueprint = received.handoff, state.blueprint
        if alpha is not None and handoff.sketch is None:
            raise ValueError("`alpha` blends in a sketch: put sketch_moments earlier in the chain.")
        plumbing.require_made_with(
            alpha=(blueprint.rule, _rule(blueprint.layout, alpha)),
            momentum=(blueprint.momentum, momentum),
            mu_dtype=(blueprint.mu_dtype, dtype),
        )
        _check_earlier_stages(received.settings, handoff, blueprint)
        given = alpha(handoff.anchor.count - 1) if callable(alpha) else alpha
        shared = update.Step(
            handoff.anchor.count,
            handoff.hyper,
            scalar(thresholds[0]),
            scalar(thresholds[1]),
            jnp.float32(floor),
        )
        shapes = [jax.ShapeDtypeStruct(t.own_shape, jnp.float32) for t in blueprint.layout.tensors]
        hidden = _hidden(orthogonalize, blueprint.layout, received.treedef.unflatten(shapes))
        if multiply_by_parameter_scale and params is None:
            raise ValueError(
                "`multiply_by_parameter_scale` needs the parameters. Pass them to `update`."
            )
        scales = blueprint.layout.gradient_leaves(params) if multiply_by_parameter_scale else None
        step = functools.partial(_step, nesterov=received.settings.nesterov, hidden=hidden)
        inputs = handoff, scalar(None if isinstance(given, str) else given), shared, scales
        state, _, leaves = plumbing.advance(step, state, *inputs, like=lambda _: handoff.grads)
        tensors = blueprint.layout.tensors
        return received.treedef.unflatten(map(Tensor.as_given, tensors, leaves)), state

    def design(params: Any) -> BlendBlueprint:
        layout = hints.layout(params)
        _hidden(orthogonalize, layout, params)
        return design_blend(layout, alpha, momentum, mu_dtype)

    like_params = ("mu",) * _is_whole(alpha, momentum)
    return optax.GradientTransformation(
        plumbing.initialiser(design, BlendState, like_params), apply
    )


@functools.partial(jax.jit, static_argnames=("nesterov", "hidden"), inline=True)
def _step(
    state: BlendState,
    handoff: Handoff,
    alpha: Any,
    shared: update.Step,
    params: list[jax.Array] | None,
    nesterov: bool,
    hidden: frozenset[int],
) -> tuple[BlendState, list[jax.Array]]:
    blueprint, layout = state.blueprint, state.blueprint.layout
    sketched = [] if handoff.sketch is None else handoff.sketch.blueprint.tensors
    if sketched and blueprint.rule == "lcb":
        chosen, trial = alpha_rules.lcb_greedy(
            state.alpha, state.trial, handoff, shared.blend_floor
        )
        state = state._replace(alpha=chosen, trial=trial)
    elif sketched and blueprint.rule:
        state = state._replace(alpha=alpha_rules.closed_form(blueprint.rule, state.alpha, handoff))
    blends = {
        tensor.index: update.Blend(
            handoff.sketch.of(tensor), state.alpha[k] if blueprint.rule else alpha
        )
        for k, tensor in enumerate(sketched)
        if (blueprint.rule or alpha is not None) and "v" not in tensor.pins
    }

    # Muon takes Nesterov's form, which lets the small directions that it lifts be fresh ones.
    updates, stored = list(handoff.grads), [state.stored(tensor) for tensor in layout.tensors]
    for tensor in layout.exact:
        k = tensor.index
        updates[k], mu = per_tensor(
            functools.partial(update.exact, tensor.matrix, nesterov or k in hidden),
            Operands((updates[k], state.mu[k], handoff.anchor.nu[k]), shared),
            tensor.why_whole,
        )
        stored[k] = Stored(mu, None)
    salts = xla.opaque([np.uint32(tensor.index) for tensor in layout.compressed], shared.count)
    for tensor, salt in zip(layout.compressed, salts, strict=True):
        k = tensor.index
        dense = blueprint.dense.get(k)
        patch, patched = (handoff.patches or {}).get(k, (None, None))
        own = update.Own(
            handoff.sources[k], handoff.energies[k], patched, stored[k] if dense else None
        )
        updates[k], momentum = per_tensor(
            functools.partial(
                update.compressed, tensor.matrix, dense, nesterov or k in hidden, k not in hidden
            ),
            Operands(own, (patch, blends.get(k), salt, shared)),
            tensor.why_whole,
        )
        stored[k] = momentum or stored[k]
    for tensor in layout.tensors:
        k = tensor.index
        if k in hidden:
            layers_are_sharded = any(tensor.spec[:1])
            function = functools.partial(finish.orthogonalised, tensor.matrix, layers_are_sharded)
            updates[k] = per_tensor(function, Operands(updates[k]), tensor.why_whole)
        if params and tensor.size:
            function = functools.partial(finish.parameter_scaled, tensor.matrix)
            updates[k] = per_tensor(function, Operands((updates[k], params[k])), tensor.why_whole)
    return state.with_stored(stored), updates


def _hidden(orthogonalize: Mask, layout: Layout, params: Any) -> frozenset[int]:
    """The matrices that the mask selects. Vectors are passed over, so it may name whole layers."""
    if orthogonalize is None:
        return frozenset()
    chosen = list(
        itertools.compress(layout.tensors, resolve_mask("orthogonalize", orthogonalize, params))
    )
    matrices = frozenset(t.index for t in chosen if t.why_exact not in ("vector", "empty"))
    if chosen and not matrices:
        raise ValueError(
            f"`orthogonalize` selects only vectors, such as {chosen[0].name!r}. Select the hidden "
            "layers' matrices."
        )
    return matrices


def _rule(layout: Layout, alpha: Alpha) -> str | None:
    return alpha if isinstance(alpha, str) and layout.sketchable else None


def _is_whole(alpha: Alpha, momentum: str | None) -> bool:
    """Whether `mu` has a leaf for every parameter. Sketches may need the last byte instead."""
    return alpha is None or momentum is not None


def _check_earlier_stages(earlier: Settings, handoff: Handoff, blueprint: BlendBlueprint) -> None:
    if handoff.patches and earlier.momentum != blueprint.momentum:
        raise ValueError("Give lcb_select and anchored_blend the same `momentum`.")
    if earlier.mu_dtype not in ("float32", blueprint.mu_dtype):
        warnings.warn(
            f"anchored_blend keeps the momentum. Give it mu_dtype={earlier.mu_dtype!r} as well.",
            stacklevel=2,
        )
