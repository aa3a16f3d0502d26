"""Section 2.2's other candidate sets, on quadratics whose best candidate is known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa

pytestmark = pytest.mark.usefixtures("strict_ranks")


def choices(tx, curvature, steps=60):
    """Follows a target that jumps at random, so that the problem never runs out."""
    rng = np.random.default_rng(0)
    jumps = jnp.asarray(rng.normal(size=(steps, 48, 48)), jnp.float32)

    def step(carry, jump):
        w, state = carry
        updates, state = tx.update(curvature * w, state, w)
        return (w + updates + 0.1 * jump, state), state.choice

    return jax.lax.scan(step, (jumps[0], tx.init(jumps[0])), jumps)[1]


@pytest.mark.parametrize(("curvature", "best"), [(1.0, 3), (4.0, 2), (16.0, 1)])
def test_the_step_size_nearest_the_inverse_curvature_wins(curvature, best):
    tx = dosa.choose_step_size(optax.sgd(1.0), scales=(1 / 64, 1 / 16, 1 / 4, 1.0, 4.0))
    assert choices(tx, curvature, steps=120)[-1] == best


def test_a_good_first_candidate_is_kept():
    tx = dosa.choose_step_size(optax.sgd(1.0), scales=(1.0, 0.25, 4.0))
    assert not choices(tx, 1.0).any()


def test_the_threshold_that_matches_the_distance_to_go_wins():
    # The rate is far too high, so clipping sets the step. The target moves by 0.1 a step.
    tx = dosa.choose_clipping(optax.sgd(1000.0), thresholds=(10.0, 1.0, 0.1, 0.001))
    assert choices(tx, 1.0, steps=200)[-1] == 2


def test_the_rule_that_descends_wins():
    rules = [optax.sgd(0.01), optax.sgd(-0.5), optax.sgd(0.9), optax.sign_sgd(5.0)]
    assert choices(dosa.choose_rule(rules), 1.0)[-1] == 2


def test_too_few_or_invalid_candidates():
    with pytest.raises(ValueError, match="`scales` must list at least two"):
        dosa.choose_step_size(optax.sgd(1.0), scales=[1.0])
    with pytest.raises(ValueError, match="`thresholds`"):
        dosa.choose_clipping(optax.sgd(1.0), thresholds=[1.0, 0.0])
    with pytest.raises(ValueError, match="`optimizers`"):
        dosa.choose_rule(optax.sgd(1.0))
