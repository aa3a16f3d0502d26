"""Section 2.2's other candidate sets, on quadratics whose best candidate is known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa

pytestmark = pytest.mark.usefixtures("strict_ranks")


def choices(tx, curvature, distance=1.0, jump=0.0):
    """The choice after each of three decisions, on a bowl with slightly noisy gradients."""
    noises = jnp.asarray(np.random.default_rng(0).normal(size=(31, 48, 48)), jnp.float32)

    def step(carry, noise):
        w, state = carry
        updates, state = tx.update(curvature * (w + 1e-5 * noise), state, w)
        return (w + updates + jump * noise, state), state.choice

    start = distance * noises[0]
    return jax.lax.scan(step, (start, tx.init(start)), noises[1:])[1][9::10]


@pytest.mark.parametrize(("curvature", "best"), [(1.0, 3), (4.0, 2), (16.0, 1)])
def test_the_step_size_nearest_the_inverse_curvature_wins(curvature, best):
    tx = dosa.choose_step_size(optax.sgd(1.0), scales=(1 / 1024, 1 / 16, 1 / 4, 1.0, 4.0))
    assert choices(tx, curvature)[0] == best


@pytest.mark.parametrize(("jump", "best"), [(1e-4, 3), (0.1, 0)])
def test_a_target_that_moves_further_than_the_step_hides_longer_ones(jump, best):
    # The secant is the curvature times |step + jump| / |step|, which is 100 at the larger jump.
    # Eq. 1 then gains only from scales below 2 / 100.
    tx = dosa.choose_step_size(optax.sgd(1.0), scales=(1 / 1024, 1 / 16, 1 / 4, 1.0, 4.0))
    assert choices(tx, 1.0, jump=jump)[0] == best


def test_a_good_first_candidate_is_kept():
    tx = dosa.choose_step_size(optax.sgd(0.1), scales=(1.0, 0.25, 40.0))
    assert not choices(tx, 1.0).any()


@pytest.mark.parametrize(("distance", "best"), [(0.1, 1), (1.0, 2), (10.0, 3)])
def test_the_threshold_that_matches_the_distance_to_go_wins(distance, best):
    # The rate is far too high, so clipping sets the step.
    tx = dosa.choose_clipping(optax.sgd(1000.0), thresholds=(0.001, 0.1, 1.0, 10.0))
    assert choices(tx, 1.0, distance)[0] == best


def test_the_rule_that_descends_wins():
    rules = [optax.sgd(0.01), optax.sgd(-0.5), optax.sgd(0.9), optax.sign_sgd(5.0)]
    assert choices(dosa.choose_rule(rules), 1.0)[0] == 2


def test_too_few_or_invalid_candidates():
    with pytest.raises(ValueError, match="`scales` must list at least two"):
        dosa.choose_step_size(optax.sgd(1.0), scales=[1.0])
    with pytest.raises(ValueError, match="`thresholds`"):
        dosa.choose_clipping(optax.sgd(1.0), thresholds=[1.0, 0.0])
    with pytest.raises(ValueError, match="`optimizers`"):
        dosa.choose_rule(optax.sgd(1.0))
