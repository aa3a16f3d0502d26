"""Stage 4: turns gradients and compact state into ordinary updates, and keeps their momentum."""

import dataclasses
import functools
import warnings
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from dosa_optax import _checks
from dosa_optax._options import KernelAxes, Mask, Pins, Sharding
from dosa_optax._paper import alpha_rules
from dosa_optax._paper.blend import ANCHOR_SHARE
from dosa_optax._paper.blended import Blend, blended
from dosa_optax._pool.pages import Pool
from dosa_optax._pool.paging import Paging
from dosa_optax._stages import plumbing
from dosa_optax._stages.handoff import Handoff, UnfinishedDosaUpdate
from dosa_optax._state.hidden import hidden_tensors
from dosa_optax._state.layout import Hints, Layout, Tensor
from dosa_optax._state.momentum import (
    BlendBlueprint,
    BlendState,
    Finish,
    design_blend,
    is_whole,
    rule_of,
)
from dosa_optax._step import xla
from dosa_optax._step.dense import Stored
from dosa_optax._step.direction import Direction
from dosa_optax._step.layers import Layer, Operands, Tree, per_tensor
from dosa_optax._step.scalars import scalar
from dosa_optax._step.tensor import Own, Shared, TensorPlan, TensorState, average
from dosa_optax._weights.trees import unpack

Alpha: TypeAlias = optax.ScalarOrSchedule | str | None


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
    kernel_axes: KernelAxes = None,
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
    hints = Hints(stacked, pins, sharding, kernel_axes)

    def apply(updates: Tree, state: BlendState, params: Tree = None) -> tuple[Tree, BlendState]:
        if plumbing.is_empty(updates):
            return updates, state
        received = plumbing.receive("anchored_blend", updates, state)
        handoff, blueprint = received.handoff, state.blueprint
        if alpha is not None and handoff.sketch is None:
            raise ValueError("`alpha` blends in a sketch: put sketch_moments earlier in the chain.")
        plumbing.require_made_with(
            alpha=(blueprint.rule, rule_of(blueprint.layout, alpha)),
            momentum=(blueprint.momentum, momentum),
            mu_dtype=(blueprint.mu_dtype, dtype),
        )
        _check_earlier_stages(received, blueprint)
        given = alpha(handoff.anchor.count - 1) if callable(alpha) else alpha
        layout, treedef = blueprint.layout, received.treedef
        finish = Finish(received.nesterov, hidden_tensors(orthogonalize, layout, treedef))
        inputs = (
            handoff._replace(scalars=handoff.scalars.clipped_at(thresholds)),
            scaling_parameters(multiply_by_parameter_scale, layout, params),
            scalar(None if isinstance(given, str) else given),
            jnp.float32(floor),
        )
        step = functools.partial(_step, finish=finish)
        state, _, leaves = plumbing.advance(step, state, *inputs, like=lambda _: handoff.grads)
        return treedef.unflatten(map(Tensor.as_given, layout.tensors, leaves)), state

    def design(params: Tree) -> BlendBlueprint:
        layout = hints.layout(params)
        hidden_tensors(orthogonalize, layout, jax.tree.structure(params))
        return design_blend(layout, alpha, momentum, mu_dtype)

    like_params = ("mu",) * is_whole(alpha, momentum)
    return optax.GradientTransformation(
        plumbing.initialiser(design, BlendState, like_params), apply
    )


def scaling_parameters(wanted: bool, layout: Layout, params: Tree) -> list[jax.Array | None]:
    if wanted and params is None:
        raise ValueError(
            "`multiply_by_parameter_scale` needs the parameters. Pass them to `update`."
        )
    return [*layout.gradient_leaves(unpack(params))] if wanted else [None] * len(layout.tensors)


@functools.partial(jax.jit, static_argnames="finish", inline=True)
def _step(
    state: BlendState,
    handoff: Handoff,
    params: list[jax.Array | None],
    alpha: jax.Array | None,
    floor: jax.Array,
    finish: Finish,
) -> tuple[BlendState, list[jax.Array]]:
    state, blends = _blends(state, handoff, alpha, floor)
    paged, anchors = handoff.paged, handoff.anchor
    pagings, tables = (dict(paged.pagings), paged.tables) if paged else ({}, {})
    updates, kept = list(handoff.grads), {}
    salts = xla.salts(len(updates), anchors.count)
    for tensor in state.blueprint.layout.filled:
        k, plan = tensor.index, state.blueprint.plan(tensor, anchors.blueprint, finish)
        own = Own(updates[k], TensorState(anchors.arrays(tensor), state.kept(tensor)), params[k])
        updates[k], kept[k], _ = per_tensor(
            functools.partial(_of_tensor, plan, pagings.get(k)),
            Operands(
                (own, handoff.directions.get(k)),
                (Shared(handoff.scalars, salts[k], tables.get(k)), blends.get(k)),
                paged.pool if paged and k in pagings else None,
            ),
            tensor.why_whole,
        )
    return state.with_kept(kept), updates


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_tensor(
    plan: TensorPlan,
    paging: Paging | None,
    layer: Layer,
    arrays: tuple[Own, Direction | None],
    common: tuple[Shared, Blend | None],
    pool: Pool | None,
) -> tuple[jax.Array, Stored | None, Pool | None]:
    (own, direction), (shared, blend) = arrays, common
    if direction and paging and pool:
        holdings = paging.holdings(layer, shared.table, pool)
        direction = dataclasses.replace(direction, promoted=holdings)
    if direction and blend:
        direction = blended(plan.matrix.at(layer), direction, blend, shared.scalars)
    return *average(plan, layer, own, shared, direction), pool


def _blends(
    state: BlendState, handoff: Handoff, alpha: jax.Array | None, floor: jax.Array
) -> tuple[BlendState, dict[int, Blend]]:
    """Lets a rule choose `alpha`, and gives each tensor's blend by its index."""
    rule, sketches = state.blueprint.rule, handoff.sketch
    if sketches is None or not sketches.blueprint.tensors:
        return state, {}
    if rule == "lcb":
        chosen, trial = alpha_rules.lcb_greedy(state.alpha, state.trial, handoff, sketches, floor)
        state = state._replace(alpha=chosen, trial=trial)
    elif rule:
        state = state._replace(alpha=alpha_rules.closed_form(rule, state.alpha, handoff, sketches))
    tensors = sketches.blueprint.tensors
    alphas = [alpha] * len(tensors) if state.alpha is None else list(state.alpha)
    return state, {
        tensor.index: Blend(sketches.of(tensor), each, floor)
        for tensor, each in zip(tensors, alphas, strict=True)
        if each is not None and "v" not in tensor.pins
    }


def _check_earlier_stages(earlier: UnfinishedDosaUpdate, blueprint: BlendBlueprint) -> None:
    if earlier.handoff.paged and earlier.pool_momentum != blueprint.momentum:
        raise ValueError("Give lcb_select and anchored_blend the same `momentum`.")
    if (earlier.anchor_momentum is None) != (blueprint.momentum is None):
        warnings.warn(
            f"Give factored_anchor momentum={blueprint.momentum!r}, as anchored_blend has. Its "
            "rule depends on it, and a stage cannot see a later one's options.",
            stacklevel=2,
        )
    if earlier.mu_dtype not in ("float32", blueprint.mu_dtype):
        warnings.warn(
            f"anchored_blend keeps the momentum. Give it mu_dtype={earlier.mu_dtype!r} as well.",
            stacklevel=2,
        )
