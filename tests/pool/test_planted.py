"""With default settings, DOSA finds allocations that are known to be right."""

import functools

import jax
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from tests.problems import best_run, planted_momentum, planted_v, trainer
from tests.support import share_of

pytestmark = pytest.mark.optimized
EXACT_V = ("v16", "v")
SMALL = (64, 96)
TILES = 15  # in one tensor of `planted_v`


def with_dosa(budget, **options):
    options = {"promotion": True} | options
    return lambda rate: dosa.dosa(rate, weight_decay=0.0, budget=budget, **options)


def oracle(budget, tensor, tier):
    def gain(name, offered):
        return float(name == tensor and offered == tier)

    return with_dosa(budget, momentum=None, promotion=dosa.Promotion(score=gain, tiers=(tier,)))


def tuned_loss(problem, optimizer):
    return float(best_run(problem, optimizer)[0])


def test_it_matches_adam_and_the_oracle_where_only_v_helps():
    problem = planted_v()
    loss, state, _ = best_run(problem, with_dosa(0.15))
    adam = tuned_loss(problem, functools.partial(optax.adam, b2=0.99))
    # Spare pages stay with a tensor whose first gradients did not factor: nothing else bids.
    assert [row.candidate for row in dosa.report(state).rows if row.lower > 0] == ["w2"]
    assert share_of(state, "w2", EXACT_V) == 1
    assert loss < 1.3 * adam
    assert loss < 1.3 * tuned_loss(problem, oracle(0.15, "w2", "v"))
    assert tuned_loss(problem, with_dosa(0.0)) > 2.5 * adam
    # No churn: each page that w2 leaves over changes hands at most once.
    assert dosa.metrics(state)["evictions"] <= dosa.metrics(state)["pages"] - TILES


def test_it_finds_the_tensor_wherever_it_sits():
    problems = [planted_v(planted, seed=planted) for planted in range(6)]
    tx = with_dosa(0.15)(0.02)
    update = jax.jit(tx.update)
    for planted, problem in enumerate(problems):
        params, state, gradient = problem.params, tx.init(problem.params), jax.jit(problem.gradient)
        for step in range(30):
            updates, state = update(gradient(params, jax.random.key(step), step), state, params)
            params = optax.apply_updates(params, updates)
        assert share_of(state, f"w{planted}", EXACT_V) == 1


def losses_along_the_dial(problem, rate, budgets, **options):
    return np.array([trainer(problem, with_dosa(b, **options))(rate)[0] for b in budgets])


@pytest.mark.slow
def test_one_rate_serves_the_dial_and_more_memory_is_never_worse():
    losses = losses_along_the_dial(planted_v(shape=SMALL), 0.02, (0.0, 0.08, 0.15, 0.5, 1.0))
    assert (losses[1:] < 1.15 * np.minimum.accumulate(losses)[:-1]).all(), losses
    assert losses[2] < losses[0] / 2


@pytest.mark.slow
def test_where_only_momentum_helps_no_budget_is_worse_than_adamw():
    problem = planted_momentum()
    floor, *between, adamw = losses_along_the_dial(problem, 0.32, (0.0, 0.1, 0.5, 1.0))
    assert max(between) < adamw < floor / 2
    # The noise of 2 bits grows with the rate, so they need a lower one.
    assert tuned_loss(problem, with_dosa(0.055)) < tuned_loss(problem, with_dosa(1.0))


def test_pages_move_once_when_the_useful_tensor_changes():
    problem = planted_v(planted=1, moves_to=4, move_step=300)

    def watch(params, state):
        return problem.loss(params), dosa.metrics(state)["evictions"]

    # This budget has pages for one tensor's `v`, and none over. Its default probes would be too few
    # for the holder's interval and the challenger's to separate.
    optimizer = with_dosa(0.116, promotion=dosa.Promotion(probes=16))
    run = trainer(problem, optimizer, steps=700, watch=watch)
    _, state, (losses, evictions) = run(0.02)
    assert share_of(state, "w4", EXACT_V) == 1
    assert dosa.metrics(state)["pages"] == TILES
    assert share_of(state, "w1", EXACT_V) == 0
    assert evictions[299] == evictions[100]
    assert evictions[-1] == evictions[600] > evictions[299]
    for step in np.nonzero(np.diff(evictions[300:]))[0] + 300:
        assert losses[step : step + 30].max() < 1.1 * losses[step - 30 : step].max()
