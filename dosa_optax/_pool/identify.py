"""Measuring the candidates at every step, and holding a round when one is due."""

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._paper import one_step
from dosa_optax._pool import horizon
from dosa_optax._pool.decision import decide
from dosa_optax._pool.design import SelectState
from dosa_optax._pool.lcb import Bounds
from dosa_optax._pool.rules import Rules
from dosa_optax._pool.sampling import Sampler
from dosa_optax._pool.tiers import V
from dosa_optax._step.numerics import Hyperparameters


def identify(
    state: SelectState,
    rules: Rules,
    sampled: tuple[jax.Array, ...],
    hyper: Hyperparameters,
    count: jax.Array,
) -> SelectState:
    """`sampled` is the gradient and the anchor's root at the probes, then decoded `m` and `v`."""
    sampler = Sampler(state.blueprint.candidates, rules)
    state = state._replace(observed=jnp.minimum(state.observed, 2**31 - 2) + 1)
    due = count % rules.interval == 0

    def keep(state: SelectState) -> SelectState:
        return state

    if rules.score == "fixed":
        return jax.lax.cond(state.record.rounds == 0, lambda s: fixed_round(s, rules), keep, state)

    grad, root, *decoded = sampled
    if rules.score == "horizon":
        state = state._replace(probes=horizon.observe(state.probes, grad, hyper, state.observed))
        return jax.lax.cond(due, lambda s: horizon_round(s, rules, root, hyper), keep, state)

    fresh = one_step.scoring_gradient(state.probes, grad)
    state = state._replace(probes=one_step.accumulate(state.probes, sampler, fresh))
    if rules.gradients == "batches":
        due = fresh.count > 0
    state = jax.lax.cond(
        due & (state.probes.previous_batches > 0),
        lambda s: _run_round(s, rules, one_step.assess(s.probes, sampler, fresh)),
        keep,
        state,
    )
    has_v = sampler.candidates.layer_shares(state.ledger.written[:, V] > 0) > 0.5
    frozen = one_step.freeze(state.probes, fresh, grad, root, decoded, has_v, hyper, state.observed)
    return state._replace(probes=frozen)


def horizon_round(
    state: SelectState, rules: Rules, root: jax.Array, hyper: Hyperparameters
) -> SelectState:
    blueprint = state.blueprint
    bounds, remembered = horizon.assess(
        state.probes,
        Sampler(blueprint.candidates, rules),
        root,
        state.ledger,
        hyper,
        state.observed,
        blueprint.tiers,
        blueprint.momentum,
    )
    state = state._replace(probes=state.probes._replace(remembered=remembered))
    in_use = np.array([[tier in blueprint.in_use(rules) for tier in blueprint.tiers]])
    bounds = Bounds(*(jnp.where(in_use, bound, 0.0) for bound in bounds))
    return _run_round(state, rules, bounds)


def fixed_round(state: SelectState, rules: Rules) -> SelectState:
    candidates = state.blueprint.candidates
    layers = [member.tiling.layers for member in candidates.members]
    gains = np.repeat(np.array(state.blueprint.fixed_gains, np.float32), layers, axis=0)
    totals = candidates.group_sums(jnp.asarray(gains * candidates.layer_sizes[:, None]))
    return _run_round(state, rules, Bounds(totals, totals, totals))


def _run_round(state: SelectState, rules: Rules, bounds: Bounds) -> SelectState:
    blueprint = state.blueprint
    ledger, record = decide(
        state.ledger,
        state.record,
        bounds,
        blueprint.candidates,
        rules,
        blueprint.ladder,
        blueprint.pages,
        blueprint.page_bytes,
    )
    return state._replace(ledger=ledger, record=record)
