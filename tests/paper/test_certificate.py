"""Algorithm 1, the certificate of Eq. 2-6, and the coverage of both kinds of radius."""

import jax
import numpy as np
import pytest

import dosa_optax as dosa
from benchmarks import coverage
from dosa_optax import theory
from dosa_optax._paper import descent
from dosa_optax._pool import evidence
from tests import reference
from tests.support import held, run


def test_the_formulas():
    assert theory.gradient_deviation(2.0, 8, 5, 0.1) == pytest.approx(np.log(100) ** 0.5)
    assert theory.smoothness_deviation(3.0, 25, 4, 5.0, 0.1) == pytest.approx(
        3 * np.log(1e3) ** 0.5
    )
    assert [theory.secant_smoothness(6.0, step) for step in (2.0, 0.0)] == [3, 0]
    assert [theory.identifies_best(np.array([1.0, 2.0]), gap) for gap in (4.0, 4.1)] == [0, 1]
    assert theory.required_accuracy(64.0, 4, 1.0, 0.25) == 2
    assert theory.required_accuracy(64.0, 4, 1.0, 4.0) == 1


def test_equation_4_bounds_the_error_and_is_tight():
    rng = np.random.default_rng(0)
    ratios = []
    for _ in range(300):
        grad, anchor, direction = rng.normal(size=(3, 1))
        noise, error = 0.3 * rng.normal(size=(2, 1))
        beta, estimate = rng.uniform(0, 2, size=2)

        def score(g, d, b, u=anchor):
            return -g @ d - b * u @ d - b * d @ d / 2

        radius = theory.certified_radius(
            gradient_deviation=abs(noise[0]),
            smoothness_deviation=abs(beta - estimate),
            smoothness=estimate,
            grad_norm=abs(grad + noise)[0],
            anchor_norm=abs(anchor[0]),
            direction_norm=abs(direction[0]),
            anchor_dot_direction=anchor @ direction,
            sketch_error=abs(error[0]),
        )
        miss = score(grad + noise, direction + error, estimate) - score(grad, direction, beta)
        ratios.append(abs(miss) / radius)
    assert max(ratios) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("options", [{"sigma": 0.3}, {}, {"directions": "sketch"}], ids=str)
def test_the_certificate_covers_the_true_score(options):
    assert coverage.algorithm_1(8, "paper", **options).share >= 0.95


def test_the_empirical_radii_cover_and_are_useful():
    for found in (
        coverage.algorithm_1(25, "empirical", probes=128),
        coverage.horizon(10, deviation=0.5),
        coverage.running_mean(1000, correlation=0.0),
        coverage.running_mean(1000, correlation=0.5),
    ):
        assert found.share > 0.9
        assert found.radius_over_score < 1


def test_a_few_probes_of_skewed_terms_still_cover():
    found = coverage.algorithm_1(50, "empirical")
    assert found.share > 0.93
    # Wider than with 128 probes, since so few need Student's quantile to cover.
    assert found.radius_over_score < 3


@pytest.mark.parametrize(("freedom", "quantile"), [(1, 12.706), (2, 4.303), (5, 2.571), (60, 2.0)])
def test_the_student_quantile_is_the_tables(freedom, quantile):
    for given in freedom, np.float32(freedom):
        assert evidence.critical_value(0.95, given) == pytest.approx(quantile, rel=1e-3)


def test_a_gradient_from_after_the_step_needs_no_cross_term():
    w, step, extra = np.random.default_rng(0).normal(size=(3, 8))
    # The loss is 3 |w|**2 / 2.
    gain = 1.5 * (np.sum((w + step) ** 2) - np.sum((w + step + extra) ** 2))
    before = descent.descent_from_products(3 * w @ extra, step @ extra, extra @ extra, 3.0)
    after = descent.descent_after_step(3 * (w + step) @ extra, extra @ extra, 3.0)
    np.testing.assert_allclose([before, after], gain, rtol=1e-5)


def known_problem():
    """An early and a later gradient. On "gains", a few loud coordinates have converged by then.

    They still inflate the anchor, so exact `v` lengthens the steps of all the others.
    """
    loud = np.random.default_rng(0).random((32, 64)) < 0.1
    flat = np.ones((32, 64), np.float32)
    early = {"flat": flat, "gains": np.float32(np.where(loud, 2.0, 0.3))}
    return early, {"flat": 0.9 * flat, "gains": np.float32(np.where(loud, 0.0, 0.3))}


def identify(radius, noise, **options):
    """Two rounds of Algorithm 1's loop."""
    rng, rounds = np.random.default_rng(1), known_problem()
    promotion = dosa.Promotion(gradients="batches", candidates="tensors", **options)
    sketched = {"widths": 2048} if options.get("directions") == "sketch" else {}
    padding = {"unused": np.zeros((256, 256), np.float32)}
    pins = dosa.Pins(floor={"flat": False, "gains": False, "unused": True})
    tx = dosa.scale_by_dosa(
        "90%", momentum=None, radius=radius, promotion=promotion, pins=pins, **sketched
    )
    update, observe = jax.jit(tx.update), jax.jit(dosa.observe)
    state, seen = tx.init(rounds[0] | padding), []
    for grads in rounds:
        for _ in range(4):
            batch = {k: np.float32(g + noise * rng.normal(size=g.shape)) for k, g in grads.items()}
            state = observe(state, batch | padding)
        for _ in range(3):
            _, state = update(grads | padding, state)
            seen.append(grads["gains"])
    return state, seen


@pytest.mark.parametrize("directions", ["probe", "sketch"])
def test_the_certificate_can_be_earned(directions):
    state, seen = identify("paper", noise=1e-3, probes=1024, directions=directions)
    assert held(state, "v") == {"gains": 1.0}
    assert dosa.metrics(state)["rounds"] == 1
    assert dosa.report(state).splitlines()[-1].split()[-2:] != ["not", "certified"]

    # Frozen: the direction comes from the three updates before the scoring batches.
    (row,) = (row for row in dosa.report(state).rows if row.held)
    steps = [-update for update in reference.updates(seen[:3])]
    direction = -1 - steps[-1]
    flat = np.ones((32, 64))
    beta = np.linalg.norm([seen[3] - seen[0], 0.1 * flat]) / np.linalg.norm([sum(steps), 3 * flat])
    expected = dosa.predicted_descent(seen[3], steps[-1], direction, beta)
    assert row.certified is True
    assert row.score == pytest.approx(float(expected), rel=0.01)


def test_noise_withholds_the_certificate():
    state, _ = identify("paper", noise=3.0, probes=1024)
    assert dosa.metrics(state)["rounds"] == 1
    assert "Nothing is promoted" in dosa.report(state)


def test_a_promotion_with_a_close_rival_is_not_certified():
    promotion = dosa.Promotion(
        candidates="tensors", max_total=1, sigma=1e-3, probes=1024, interval=3
    )
    unused = np.zeros((256, 256), np.float32)
    early, later = ({"a": g["gains"], "b": g["gains"], "unused": unused} for g in known_problem())
    pins = dosa.Pins(floor={"a": False, "b": False, "unused": True})
    _, state = run(
        dosa.scale_by_dosa("90%", momentum=None, radius="paper", promotion=promotion, pins=pins),
        [early, later, later],
    )
    assert [row.certified for row in dosa.report(state).rows if row.held] == [False]
    assert dosa.report(state).endswith("not certified")


def test_the_one_step_score_needs_no_extra_batches():
    # Noise on a few coordinates inflates the anchor. The quiet tensor keeps the secant small.
    rng, (early, later) = np.random.default_rng(0), known_problem()
    noise, flat = early["gains"] - later["gains"], np.ones((256, 256), np.float32)
    grads = [
        {"flat": flat, "gains": np.float32(later["gains"] + noise * rng.normal(size=noise.shape))}
        for _ in range(60)
    ]
    promotion = dosa.Promotion(score="one_step", candidates="tensors", probes=128, max_total=1)
    _, state = run(dosa.scale_by_dosa("99%", momentum=None, promotion=promotion), grads)
    assert held(state, "v") == {"gains": 1.0}
