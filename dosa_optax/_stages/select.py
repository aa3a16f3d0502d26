"""Stage 3: promotion by lower confidence bound, and the moments that were promoted."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dosa_optax import _checks
from dosa_optax._options import Mask, Pins, Promotion, Sharding
from dosa_optax._pool import paging
from dosa_optax._pool.candidates import Member
from dosa_optax._pool.design import SelectBlueprint, SelectState, design_pool
from dosa_optax._pool.identify import identify
from dosa_optax._pool.pages import Pages, Queue
from dosa_optax._pool.rules import Rules
from dosa_optax._pool.sampling import sample
from dosa_optax._pool.tiers import MOMENTUM, V
from dosa_optax._stages import plumbing
from dosa_optax._stages.handoff import AVERAGED, DIRECTION, GRADIENT, Handoff, Patch, scalar
from dosa_optax._state import placement
from dosa_optax._state.budget import Budget, spell_bytes
from dosa_optax._state.layout import Hints
from dosa_optax._step import hashing, rule, xla
from dosa_optax._step.formats import rank_of
from dosa_optax._step.layers import Operands, per_tensor
from dosa_optax._step.numerics import straight_through

# A trip of a gathering loop takes at most this share of the model.
_TRIPS_PER_MODEL = 112


def lcb_select(
    budget: str | float = "10%",
    *,
    radius: str = "empirical",
    promotion: Promotion | None = None,
    momentum: str | None = None,
    clipping_threshold: ArrayLike | str | None = "auto",
    stacked: Mask = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The third stage: promotes `argmax(score - radius)` into a pool reserved at `init`.

    Promotion only edits a page table, so the state's structure never changes. A decision takes
    effect from the next step.

    Args:
      budget: this stage's own allowance: for the pool, its table, the probes, and the moments
        that `pins` gives to compressed tensors.
      momentum: the dense format that `anchored_blend` keeps, on which the pool improves.
      clipping_threshold: as given to `anchored_blend`. Pooled momentum averages clipped steps.
      radius: as in `scale_by_dosa`, like the other arguments.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> tx = optax.chain(dosa.factored_anchor(), dosa.lcb_select("25%"), dosa.anchored_blend())
      >>> int(dosa.metrics(tx.init(jnp.ones((256, 256))))["pages"])
      118
    """
    promotion = _checks.as_options("promotion", promotion, Promotion)
    allowance, rules = Budget.parse(budget), Rules.resolve(promotion, radius)
    _checks.require_momentum(momentum)
    threshold, _ = _checks.clipping_thresholds(clipping_threshold)
    hints = Hints(stacked, pins, sharding)

    def design(params: Any) -> SelectBlueprint:
        layout = hints.layout(params)
        size = allowance.bytes_for(layout.parameters)
        if layout.pinned_bytes > size:
            raise ValueError(
                f"`pins` need {spell_bytes(layout.pinned_bytes)} of lcb_select, but its `budget` "
                f"is {spell_bytes(size)}. Pin less or raise the budget."
            )
        return design_pool(layout, params, size, rules, promotion or Promotion(), momentum)

    def update(updates: Any, state: SelectState, params: Any = None) -> tuple[Any, SelectState]:
        if plumbing.is_empty(updates):
            return updates, state
        received = plumbing.receive("lcb_select", updates, state)
        handoff, blueprint, layout = received.handoff, state.blueprint, state.blueprint.layout
        size = allowance.bytes_for(layout.parameters)
        plumbing.require_made_with(
            budget=(spell_bytes(blueprint.allowance), spell_bytes(size)),
            promotion=(blueprint.scoring, rules.scoring),
            momentum=(blueprint.momentum, momentum),
        )
        sliceable = placement.tiles_are_local(layout, handoff.grads)
        step = functools.partial(
            _step, rules=rules, nesterov=received.settings.nesterov, sliceable=sliceable
        )
        like = {m.tensor.index: handoff.grads[m.tensor.index] for m in blueprint.candidates.members}
        state, _, (grads, patches) = plumbing.advance(
            step, state, handoff, scalar(threshold), like=lambda _: (like, None)
        )
        patched = {k: dataclasses.replace(handoff.sources[k], grad=g) for k, g in grads.items()}
        handoff = handoff._replace(sources=handoff.sources | patched, patches=patches)
        settings = dataclasses.replace(received.settings, momentum=momentum)
        changes: dict[str, Any] = {"handoff": handoff, "settings": settings}
        return dataclasses.replace(received, last_stage="lcb_select", **changes), state

    return optax.GradientTransformation(plumbing.initialiser(design, SelectState), update)


def pages_of(blueprint: SelectBlueprint, member: Member) -> Pages:
    layout, axes = blueprint.layout, member.tensor.striping.sharded_axes
    return Pages(member.tiling.tile_shape, layout.stripes, axes, layout.page_length)


@functools.partial(jax.jit, static_argnames=("rules", "nesterov", "sliceable"), inline=True)
def _step(
    state: SelectState,
    handoff: Handoff,
    threshold: Any,
    rules: Rules,
    nesterov: bool,
    sliceable: bool,
) -> tuple[SelectState, Any]:
    if state.pool is None:
        return state, ({}, {})
    blueprint, ledger, count = state.blueprint, state.ledger, handoff.anchor.count
    candidates, layout = blueprint.candidates, blueprint.layout
    nbytes = ledger.planes * state.pool.dtype.itemsize
    held = nbytes > 0
    contents = jnp.where(held[:, MOMENTUM], AVERAGED, jnp.where(held[:, V], DIRECTION, GRADIENT))
    contents = contents.astype(jnp.int8)
    queue = Queue.of(jnp.concatenate([nbytes[:, t.moment] == t.nbytes for t in blueprint.tiers]))
    b2 = jnp.minimum(handoff.hyper.b2, 1 - rule.early_weight(count) * bool(blueprint.momentum))
    step = paging.Step(
        ledger,
        queue,
        handoff.hyper._replace(b2=b2),
        threshold,
        hashing.derive_seed(rules.seed, count),
    )

    pool, peak, grads, patches, samples = state.pool, ledger.peak, {}, {}, []
    most = max(layout.parameters // layout.page_size // _TRIPS_PER_MODEL, 1)
    first_tiles = xla.opaque(list(candidates.first_tiles[:-1]), count)
    probes = 0 if state.probes is None else candidates.probes
    options = (
        most,
        sliceable,
        blueprint.momentum is not None,
        nesterov,
        rank_of(blueprint.momentum) > 0,
    )
    for member, first_tile in zip(candidates.members, first_tiles, strict=True):
        tensor, _, tiling = member
        pages, spec = pages_of(blueprint, member), None
        if placement.differs_from_pool(layout, tensor, handoff.grads):
            pages, spec = dataclasses.replace(pages, spec=blueprint.slots.pool.spec), tensor.spec
        paged = paging.Paged(tensor.matrix, tiling, pages, blueprint.tiers, spec, *options)
        own = handoff.sources[tensor.index], handoff.energies[tensor.index]
        shared = first_tile, step, _sketches(handoff, member, rules)
        spanning = "its layers share tiles of the pool" if tiling.layers == 1 else None
        grads[tensor.index], mean_square, sampled, pool, peak = per_tensor(
            functools.partial(_step_tensor, member, paged, probes, rules),
            Operands(own, shared, (pool, peak)),
            tensor.why_whole or spanning,
        )
        patches[tensor.index] = Patch(contents, first_tile, tiling, paged.rescaled), mean_square
        samples.append(sampled)

    age = jnp.minimum(ledger.age, 2**31 - 2) + held
    ledger = ledger._replace(age=age, written=nbytes.astype(jnp.int8), peak=peak)
    sampled = tuple(map(jnp.concatenate, zip(*samples, strict=True)))
    # The pool stays out of `cond`, whose outputs XLA would copy.
    state = identify(
        state._replace(pool=None, ledger=ledger),
        rules,
        sampled,
        jax.lax.stop_gradient(handoff.hyper),
        count,
    )
    return state._replace(pool=pool), (grads, patches)


def _step_tensor(
    member: Member,
    paged: paging.Paged,
    probes: int,
    rules: Rules,
    layer: jax.Array | None,
    own: Any,
    shared: Any,
    pooled: Any,
) -> tuple[Any, ...]:
    """Reads the probes, then patches the gradient."""
    # Reverse mode cannot enter a loop of dynamic length. A patch takes the anchor's derivative.
    smooth = own[0]
    (source, energy), (first_tile, step, sketches), pooled = jax.lax.stop_gradient(
        (own, shared, pooled)
    )

    def read() -> Any:
        if not probes:
            return first_tile, ()
        decoded = [each.decode() for each in sketches if rules.directions == "sketch"]
        part, decoded = sample(member, first_tile, probes, rules.seed, (source, decoded), layer)
        return first_tile, (part.clean, part.root, *decoded)

    readers = energy, [each.buckets for each in sketches]
    grad, (first, sampled) = xla.before_overwriting(source.grad, read, readers)
    tiling, first = paged.tiling.at(layer, first)
    paged = dataclasses.replace(paged, matrix=paged.matrix.at(layer), tiling=tiling)
    source = dataclasses.replace(source, grad=grad)
    grad, pool, peak, mean_square = paging.advance(paged, source, energy, *pooled, first, step)
    like = smooth.grad
    if not paged.rescaled:
        held = jax.lax.dynamic_slice_in_dim(step.ledger.planes, first, tiling.tiles).any(axis=1)
        like = jnp.where(tiling.spread(held), smooth.direction(step.hyper), like).astype(like.dtype)
    energy_as_given = jnp.mean(own[1], paged.matrix.across, keepdims=True)
    grad, mean_square = map(straight_through, (grad, mean_square), (like, energy_as_given))
    return grad, mean_square, sampled, pool, peak


def _sketches(handoff: Handoff, member: Member, rules: Rules) -> list[Any]:
    kept = [m for m in "mv" if handoff.sketch and getattr(handoff.sketch, m)]
    if rules.directions == "sketch" and len(kept) < 2:
        raise ValueError(
            "`Promotion(directions='sketch')` needs sketches of m and v. Put sketch_moments "
            "before lcb_select, with a budget for them and Sketch(moments='mv')."
        )
    return [handoff.sketch.of(member.tensor, moment) for moment in kept]
