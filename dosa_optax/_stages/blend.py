"""Stage 4: turns gradients and compact state into ordinary updates."""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dosa_optax import _checks
from dosa_optax._maths.anchors import View
from dosa_optax._maths.blend import ANCHOR_SHARE, blend, clipping_factor
from dosa_optax._maths.numerics import mix
from dosa_optax._options import Mask, Pins, Sharding
from dosa_optax._stages import alpha_rules, carrier, clipping
from dosa_optax._stages.anchor import exact_updates
from dosa_optax._stages.carrier import Handoff
from dosa_optax._storage import placement
from dosa_optax._storage.blueprint import Blueprint, Slot
from dosa_optax._storage.layout import Hints, Layout, Tensor
from dosa_optax._storage.paging import momentum_decay

Alpha: TypeAlias = optax.ScalarOrSchedule | str | None


class BlendState(NamedTuple):
    """`alpha` is the coefficient of each sketched tensor when a rule chooses it, else None."""

    blueprint: "BlendBlueprint"
    header: Any
    alpha: Any
    trial: Any


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlendBlueprint(Blueprint):
    rule: str | None

    def identity(self) -> list[Any]:
        return ["blend", self.rule]

    def slots(self) -> BlendState:
        alpha = Slot((len(self.layout.upgradable),)) if self.rule else None
        trial = alpha_rules.trial_slots(self.layout) if self.rule == "lcb" else None
        return BlendState(self, self.header, alpha, trial)


class _Settings(NamedTuple):
    """Scalars that may be traced. None switches the feature off."""

    alpha: Any
    floor: Any
    compressed_threshold: Any
    exact_threshold: Any


def design_blend(layout: Layout, alpha: Alpha) -> BlendBlueprint:
    return BlendBlueprint(layout, alpha if isinstance(alpha, str) and layout.upgradable else None)


def anchored_blend(
    alpha: Alpha = None,
    *,
    clipping_threshold: ArrayLike | str | None = "auto",
    floor: ArrayLike = ANCHOR_SHARE,
    stacked: Mask = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The last stage: `g / sqrt(v0 + alpha * (decoded - v0))` (Eq. 8), clipped by its RMS.

    Promoted blocks use their own `v` and momentum instead, and exact tensors follow Adam.

    Args:
      alpha: as in `scale_by_dosa`, like the other arguments. Anything but None needs
        `sketch_moments` earlier in the chain.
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
    automatic = isinstance(clipping_threshold, str)
    if automatic:
        _checks.require_choice("clipping_threshold", clipping_threshold, ("auto", None))
    elif clipping_threshold is not None:
        _checks.require_number("clipping_threshold", clipping_threshold, "(0, inf]")
    _checks.require_number("floor", floor, "(0, 1]")
    thresholds = (1.0, None) if automatic else (clipping_threshold, clipping_threshold)
    hints = Hints(stacked, pins, sharding)

    def update(updates: Any, state: BlendState, params: Any = None) -> tuple[Any, BlendState]:
        if carrier.is_empty(updates):
            return updates, state
        received = carrier.receive("anchored_blend", updates, state)
        handoff, bare = received.handoff, carrier.unbox(state)
        if alpha is not None and handoff.sketch is None:
            raise ValueError("`alpha` blends in a sketch: put sketch_moments earlier in the chain.")
        given = alpha(handoff.anchor.count - 1) if callable(alpha) else alpha
        scalars = (None if isinstance(given, str) else given, floor, *thresholds)
        settings = _Settings(*(x if x is None else jnp.asarray(x, jnp.float32) for x in scalars))
        leaves, new = placement.call_on_any_mesh(
            _step, bare, handoff, settings, like=(handoff.grads, bare)
        )
        new = carrier.keep_sharded(new, handoff)
        return received.treedef.unflatten(leaves), carrier.rebox(new, state)

    init = carrier.initialiser(lambda params: design_blend(hints.layout(params), alpha))
    return optax.GradientTransformation(init, update)


@jax.jit
def _step(
    state: BlendState, handoff: Handoff, settings: _Settings
) -> tuple[list[jax.Array], BlendState]:
    layout, rule = state.blueprint.layout, state.blueprint.rule
    sketched = [] if handoff.sketch is None else handoff.sketch.blueprint.tensors
    if sketched and rule == "lcb":
        chosen, trial = alpha_rules.lcb_greedy(state.alpha, state.trial, handoff, settings.floor)
        state = state._replace(alpha=chosen, trial=trial)
    elif sketched and rule:
        state = state._replace(alpha=alpha_rules.closed_form(rule, state.alpha, handoff))
    alphas = {t.index: state.alpha[k] if rule else settings.alpha for k, t in enumerate(sketched)}

    updates = list(handoff.grads)
    for tensor, update in zip(layout.exact, exact_updates(handoff.anchor, handoff), strict=True):
        if settings.exact_threshold is not None:
            update = _clip(tensor, update, clipping.plain(tensor, update), settings.exact_threshold)
        updates[tensor.index] = update
    for tensor in layout.compressed:
        alpha = alphas.get(tensor.index)
        updates[tensor.index] = _clipped_update(tensor, handoff, alpha, settings)
    return [_narrow(u, g.dtype) for u, g in zip(updates, handoff.grads, strict=True)], state


def _clipped_update(
    tensor: Tensor, handoff: Handoff, alpha: jax.Array | None, settings: _Settings
) -> jax.Array:
    def update(block: jax.Array | None = None) -> jax.Array:
        return _compressed_update(tensor, block, handoff, alpha, settings.floor)

    if settings.compressed_threshold is None:
        return update()
    mean_square = clipping.shortcut(tensor, handoff) if alpha is None else None
    if mean_square is None:
        mean_square = placement.by_platform(
            handoff.anchor.blueprint.layout,
            handoff.grads,
            cpu=lambda: clipping.by_blocks(tensor, update),
            fused=lambda: clipping.plain(tensor, update()),
        )
    return _clip(tensor, update(), mean_square, settings.compressed_threshold)


def _compressed_update(
    tensor: Tensor,
    block: jax.Array | None,
    handoff: Handoff,
    alpha: jax.Array | None,
    floor: jax.Array,
) -> jax.Array:
    """The unclipped update of a whole tensor, or of one block of it."""
    view: View = (lambda whole: whole) if block is None else tensor.one_block(block)
    hyper, select = handoff.hyper, handoff.select
    grad, anchor = handoff.grad(tensor, view), handoff.root(tensor, view)
    root = anchor
    if alpha is not None:
        decoded = handoff.sketch.decode("v", tensor, view)
        root = jnp.sqrt(blend(anchor * anchor, decoded, alpha, floor))
    moments = None if select is None else select.moments(tensor, block)
    if moments is None:
        return grad / hyper.denominator(root)

    if select.blueprint.has_v:
        exact = jnp.sqrt(moments.v)
        anchor, root = (jnp.where(moments.v_age > 0, exact, x) for x in (anchor, root))
    direction = grad / hyper.denominator(root)
    if not select.blueprint.momentum_sizes:
        return direction
    momentum = moments.momentum
    if alpha is not None:
        # Pooled momentum is in the anchor's units.
        momentum *= hyper.denominator(anchor) / hyper.denominator(root)
    if handoff.anchor.blueprint.nesterov:
        decay = momentum_decay(hyper.b1, moments.momentum_age - 1)
        momentum = mix(momentum, direction, 1 - decay)
    return jnp.where(moments.momentum_age > 0, momentum, direction)


def _clip(
    tensor: Tensor, update: jax.Array, mean_square: jax.Array, threshold: jax.Array
) -> jax.Array:
    matrix = tensor.matrix
    factor = clipping_factor(mean_square, threshold)
    return update * factor.reshape(matrix.without(matrix.row_axes + matrix.column_axes))


def _narrow(update: jax.Array, dtype: Any) -> jax.Array:
    if dtype == jnp.float16:
        largest = float(jnp.finfo(dtype).max)
        update = jnp.clip(update, -largest, largest)
    return update.astype(dtype)
