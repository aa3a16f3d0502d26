"""Stage 3: promotion by lower confidence bound, and the moments that were promoted."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dosa_optax._maths import hashing
from dosa_optax._maths.lcb import Bounds
from dosa_optax._options import Mask, Pins, Promotion, Sharding
from dosa_optax._promotion import horizon, one_step
from dosa_optax._promotion.decision import decide
from dosa_optax._promotion.design import SelectBlueprint, SelectState, design_pool
from dosa_optax._promotion.rules import Rules
from dosa_optax._promotion.sampling import Sampler
from dosa_optax._stages.carrier import Handoff, middle_stage
from dosa_optax._storage import paging, placement
from dosa_optax._storage.budget import Budget, spell_bytes
from dosa_optax._storage.layout import Hints


def lcb_select(
    budget: str | float = "10%",
    *,
    radius: str = "empirical",
    promotion: Promotion | None = None,
    stacked: Mask = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The third stage: promotes `argmax(score - radius)` into a pool reserved at `init`.

    Promotion only edits a page table, so the state's structure never changes.

    Args:
      budget: this stage's own allowance, for the pool, its table and the probes.
      radius: as in `scale_by_dosa`, like the other arguments.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> tx = optax.chain(dosa.factored_anchor(), dosa.lcb_select("25%"), dosa.anchored_blend())
      >>> int(dosa.metrics(tx.init(jnp.ones((256, 256))))["pages"])
      116
    """
    allowance, rules = Budget.parse(budget), Rules.resolve(promotion, radius)
    hints = Hints(stacked, pins, sharding)

    def design(params: Any) -> SelectBlueprint:
        layout = hints.layout(params)
        size = allowance.bytes_for(layout.parameters)
        blueprint = design_pool(layout, params, size, rules, promotion or Promotion())
        if blueprint.pages and blueprint.nbytes > size:
            raise ValueError(
                f"`pins` need {spell_bytes(blueprint.nbytes)} of lcb_select, but its `budget` is "
                f"{spell_bytes(size)}. Pin less or raise the budget."
            )
        return blueprint

    return middle_stage("lcb_select", "select", design, _step)


def run_round(state: SelectState, bounds: Bounds) -> SelectState:
    blueprint = state.blueprint
    ledger, record = decide(
        state.ledger,
        state.record,
        bounds,
        blueprint.candidates,
        blueprint.rules,
        blueprint.pages,
        blueprint.layout.page_bytes,
    )
    return state._replace(ledger=ledger, record=record)


def horizon_round(state: SelectState, sampler: Sampler, handoff: Handoff) -> SelectState:
    anchor = handoff.anchor
    bounds, remembered = horizon.assess(
        state.probes, sampler, sampler(handoff.root), state.ledger, handoff.hyper, anchor.count
    )
    return run_round(state._replace(probes=state.probes._replace(remembered=remembered)), bounds)


def fixed_round(state: SelectState) -> SelectState:
    candidates = state.blueprint.candidates
    blocks = [tensor.tiling.blocks for tensor in candidates.free]
    gains = np.repeat(np.array(state.blueprint.fixed_gains, np.float32), blocks, axis=0)
    totals = candidates.group_sums(jnp.asarray(gains * candidates.sizes[: len(gains), None]))
    return run_round(state, Bounds(totals, totals, totals))


@jax.jit
def _step(state: SelectState, handoff: Handoff) -> SelectState:
    if state.pool is None:
        return state
    before, blueprint = state.ledger, state.blueprint
    if state.record is not None:
        # The pool stays out of `cond`, whose outputs XLA would copy.
        state = _identify(state._replace(pool=None), handoff)._replace(pool=state.pool)

    anchor, members = handoff.anchor, blueprint.candidates.members
    sources = [
        paging.Source(t, handoff.grads[t.index], functools.partial(handoff.root, t))
        for t, _ in members
    ]
    step = paging.Step(
        before,
        state.ledger,
        handoff.hyper,
        hashing.derive_seed(blueprint.rules.seed, anchor.count),
        blueprint.momentum_sizes,
        blueprint.has_v,
        anchor.blueprint.nesterov,
    )
    pool, ledger = placement.by_platform(
        blueprint.layout,
        handoff.grads,
        cpu=lambda: paging.advance_owned(state.pool, step, sources, not handoff.has_sketches),
        fused=lambda: paging.advance_all(state.pool, step, sources),
    )
    return state._replace(pool=pool, ledger=ledger)


def _identify(state: SelectState, handoff: Handoff) -> SelectState:
    rules, anchor, hyper = state.blueprint.rules, handoff.anchor, handoff.hyper
    due = anchor.count % rules.interval == 0

    def when(due: jax.Array, round_: Callable[[SelectState], SelectState]) -> SelectState:
        return jax.lax.cond(due & anchor.finite, round_, lambda same: same, state)

    if rules.score == "fixed":
        return when(state.record.rounds == 0, fixed_round)

    sampler = Sampler.of(state)
    grad = sampler(handoff.grad)
    if rules.score == "horizon":
        state = state._replace(probes=horizon.observe(state.probes, grad, hyper, anchor.count))
        return when(due, lambda state: horizon_round(state, sampler, handoff))

    fresh = one_step.scoring_gradient(state.probes, grad)
    state = state._replace(probes=one_step.accumulate(state.probes, sampler, fresh))
    if rules.gradients == "batches":
        due = (fresh.count > 0) & jnp.isfinite(fresh.mean).all()
    state = when(
        due & (state.probes.previous_batches > 0),
        lambda state: run_round(state, one_step.assess(state.probes, sampler, fresh)),
    )
    return freeze_directions(state, sampler, handoff, fresh, grad)


def freeze_directions(
    state: SelectState, sampler: Sampler, handoff: Handoff, fresh: one_step.Batches, grad: jax.Array
) -> SelectState:
    decoded, anchor = None, handoff.anchor
    if sampler.rules.directions == "sketch":
        if handoff.sketch is None or handoff.sketch.m is None:
            raise ValueError(
                "`Promotion(directions='sketch')` needs sketches of m and v. Put sketch_moments "
                "before lcb_select, with a budget for them and Sketch(moments='mv')."
            )
        m, v = (sampler(functools.partial(handoff.sketch.decode, moment)) for moment in "mv")
        decoded = m, v
    has_v = state.ledger.held[: len(sampler.weights), 0] > 0
    probes = one_step.freeze(
        state.probes,
        fresh,
        grad,
        sampler(handoff.root),
        decoded,
        has_v,
        handoff.hyper,
        anchor.count,
    )
    return state._replace(probes=probes)
