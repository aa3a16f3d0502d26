"""CountSketch, its widths and the rules for the blend coefficient."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from dosa_optax import diagnostics, theory
from dosa_optax._sketch import count_sketch as sketch
from tests import reference
from tests.support import abstract, gradient_stream, run, stages_of, state_bytes

pytestmark = pytest.mark.usefixtures("strict_ranks")
BACKENDS = pytest.mark.parametrize("backend", ["fold", "scatter"])
NO_POOL = dosa.Sketch(share=1.0)


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_sketch_is_the_explicit_matrix(self):
        x = np.random.default_rng(0).normal(size=(2, 333)).astype(np.float32)
        for backend, width in (("fold", 100), ("fold", 7), ("scatter", 7)):
            matrix = reference.sketch_matrix(333, width, 11, backend)
            encoded = self.variant(lambda x, w=width, b=backend: sketch.encode(x, w, 11, b))(x)
            decoded = self.variant(lambda s, b=backend: sketch.decode(s, 333, 11, b))(encoded)
            np.testing.assert_allclose(encoded, x @ matrix.T, atol=1e-4)
            np.testing.assert_allclose(decoded, x @ matrix.T @ matrix, atol=1e-4)


def round_trips(x, width, backend, count):
    def trip(seed):
        return sketch.decode(sketch.encode(x, width, seed, backend), x.size, seed, backend)

    seeds = np.random.default_rng(0).integers(2**32, size=count, dtype=np.uint32)
    return np.asarray(jax.jit(jax.vmap(trip))(seeds), np.float64)


@BACKENDS
@pytest.mark.parametrize("structured", [False, True])
def test_decoding_is_unbiased_with_the_stated_variance(backend, structured):
    rng = np.random.default_rng(1)
    # A period equal to the width is the worst case for a fold's fixed collisions.
    x = np.tile(rng.lognormal(size=32), 10) if structured else rng.lognormal(size=310)
    decoded = round_trips(jnp.asarray(x, jnp.float32), 32, backend, 4000)
    standard_errors = decoded.std(axis=0) / 4000**0.5
    assert np.abs((decoded.mean(axis=0) - x) / standard_errors).max() < 4.5
    measured = np.mean(np.sum((decoded - x) ** 2, axis=1)) / np.sum(x**2)
    assert measured == pytest.approx(sketch.relative_variance(x.size, 32, backend), rel=0.04)


def widths(params, budget, **options):
    rows = dosa.plan(params, budget, momentum=None, promotion=True, alpha=0.5, **options).rows
    return np.array([row.sketch_bytes // 4 for row in rows])


SIZES = np.array([200 * 200, 400 * 400, 800 * 800])
THREE = abstract([(200, 200), (400, 400), (800, 800)])
TAILS = [0.9, 0.1, 0.01]


@pytest.mark.parametrize(
    ("policy", "weights"),
    [
        ("uniform", np.ones(3)),
        ("proportional", SIZES),
        ("linear", SIZES * TAILS),
        ("sqrt", np.sqrt(SIZES * TAILS)),
    ],
)
def test_width_policies(policy, weights):
    tails = TAILS if policy in ("linear", "sqrt") else None
    options = dosa.Sketch(share=1.0, backend="scatter", tail_masses=tails)
    found = widths(THREE, "2%", widths=policy, sketch=options)
    np.testing.assert_allclose(found / found.sum(), weights / weights.sum(), rtol=0.002)
    assert dosa.plan(
        THREE, "2%", momentum=None, alpha=0.5, widths=policy, sketch=options
    ).total_bytes > (0.999 * 0.02 * 8 * SIZES.sum())


def test_an_exact_tensor_passes_its_surplus_on():
    options = dosa.Sketch(share=1.0, backend="scatter")
    found = widths(THREE, "20%", widths="uniform", sketch=options)
    assert found[0] == SIZES[0]
    assert found[1] == found[2] > 0.98 * (0.4 * SIZES.sum() - SIZES[0]) / 2


def test_explicit_widths_are_kept_and_the_pool_takes_the_rest():
    assert widths(THREE, "10%", widths=[10, 20, 10**4]).tolist() == [10, 20, 10**4]
    assert (
        dosa.plan(THREE, dosa.scale_by_dosa(momentum=None, alpha=0.5, widths=10)).pool_bytes
        > 0.8 * 0.8 * SIZES.sum()
    )


def test_a_layer_too_large_to_hash_is_refused():
    assert dosa.plan(abstract({"w": (2**16, 2**16 - 1)}), alpha=0.5).total_bytes
    with pytest.raises(ValueError, match="too many to sketch"):
        dosa.plan(abstract({"w": (2**16, 2**16)}), alpha=0.5)


def test_only_a_blend_pays_for_sketches():
    assert not any(row.sketch_bytes for row in dosa.plan(THREE).rows)
    assert widths(THREE, "10%").sum() * 4 == pytest.approx(0.4 * SIZES.sum(), rel=0.1)


@BACKENDS
def test_full_width_is_exact_storage(backend):
    grads = gradient_stream((40, 40), 4)
    options = {"widths": 10**6, "sketch": dosa.Sketch(backend=backend, share=1.0)}
    _, state = run(dosa.scale_by_dosa("60%", momentum=None, alpha=1.0, **options), grads)
    *_, v = reference.debiased_averages((g**2 for g in grads), 0.999)
    np.testing.assert_allclose(stages_of(state).sketch.v[0].reshape(40, 40), v, rtol=1e-4)


def test_calibration_finds_the_tail_masses():
    rng = np.random.default_rng(0)
    scales = {k: np.exp(s * rng.normal(size=(128, 128))) for k, s in (("a", 0.1), ("b", 0.5))}
    scales["c"] = np.exp(1.5 * rng.normal(size=(128, 128)))
    grads = [
        {k: np.float32(s * rng.normal(size=s.shape)) for k, s in scales.items()} for _ in range(40)
    ]
    tails = dosa.calibrate(iter(grads), "20%", width=512)
    for name in scales:
        exact = diagnostics.tail_mass(np.mean([g[name] ** 2 for g in grads], axis=0), 512)
        assert tails[name] == pytest.approx(exact, abs=0.12)
    found = widths(grads[0], "10%", widths="sqrt", sketch=dosa.Sketch(tail_masses=tails))
    assert found[0] > found[1] > found[2]
    with pytest.raises(ValueError, match=r"width=1024.*budget"):
        dosa.calibrate(grads, "1%")
    with pytest.raises(ValueError, match="`gradients` is empty"):
        dosa.calibrate([])


def test_theorem_2_by_simulation():
    rng = np.random.default_rng(0)
    tensors = [scale * rng.normal(size=4000).astype(np.float32) for scale in [9.0] + [1.0] * 7]
    difficulties = [(x.size - 1) * float(x @ x) for x in tensors]
    accuracy = (max(difficulties) / 2000) ** 0.5
    adaptive = theory.adaptive_widths(difficulties, accuracy)

    def error(x, width):
        return np.mean(np.sum((round_trips(x, int(width), "scatter", 50) - x) ** 2, axis=1)) ** 0.5

    for x, width in zip(tensors[:2], adaptive, strict=False):
        assert error(x, width) == pytest.approx(accuracy, rel=0.06)
    assert error(tensors[0], adaptive.mean()) > 2.5 * accuracy
    uniform_total = adaptive.max() * len(tensors)
    assert uniform_total / adaptive.sum() == pytest.approx(
        theory.separation_ratio(difficulties), rel=0.02
    )


def test_proposition_4_minimises_the_error():
    rng = np.random.default_rng(0)
    v = rng.lognormal(size=512).astype(np.float32)
    anchor, decoded = v + 2 * rng.normal(size=512), round_trips(v, 256, "scatter", 500)
    grid = np.linspace(0, 1, 101)
    errors = [np.mean((anchor + alpha * (decoded - anchor) - v) ** 2) for alpha in grid]
    best = theory.optimal_alpha(np.linalg.norm(v - anchor) / np.linalg.norm(v), (511 / 256) ** 0.5)
    assert best == pytest.approx(grid[np.argmin(errors)], abs=0.02)
    assert [theory.optimal_alpha(*re) for re in ((0.0, 0.0), (0.0, 1.0), (1.0, 0.0))] == [0, 0, 1]


def test_proposition_5_at_horizon_one_is_equation_1():
    grad, anchor, direction = np.random.default_rng(0).normal(size=(3, 9)).astype(np.float32)

    def model_descent(step):
        return -grad @ step - 0.7 * step @ step / 2

    assert dosa.predicted_descent(grad, anchor, direction, 0.7) == pytest.approx(
        model_descent(anchor + direction) - model_descent(anchor), rel=1e-5
    )


def test_proposition_5_at_a_long_horizon_is_equation_9():
    weight, residual, error = np.random.default_rng(0).uniform(0.1, 2, size=(3, 5))
    grid = np.linspace(0, 1, 1001)[:, None]
    noise = (1 - 0.9) / (1 + 0.9) * error**2
    surrogate = np.sum(weight * ((1 - grid) ** 2 * residual**2 + grid**2 * noise), axis=1)
    # The offset would overflow float32 outside logs.
    found = theory.global_alpha(
        np.log(weight) + 200, residual, error * theory.ema_error_factor(0.9)
    )
    assert found == pytest.approx(grid[np.argmin(surrogate), 0], abs=2e-3)
    assert theory.log_importance(2.0, 1e-20) == pytest.approx(np.log(1e60), rel=1e-5)


@pytest.mark.parametrize("rule", ["per_tensor", "global", "global_fixed_hash"])
def test_closed_form_rules_need_no_exact_v(rule):
    grads = [{"w": g, "silent": np.zeros_like(g)} for g in gradient_stream((128, 128), 20)]
    updates, state = run(
        dosa.scale_by_dosa("25%", momentum=None, alpha=rule, widths=4096, sketch=NO_POOL), grads
    )
    *_, v = reference.debiased_averages((g["w"] ** 2 for g in grads), 0.999)
    bias = diagnostics.blend_errors(v)["(root)"].r ** 2
    noise = (128**2 - 1) / 4096 * (0.001 / 1.999 if rule == "global" else 1)
    silent, alpha = stages_of(state).blend.rule.alpha
    assert alpha == pytest.approx(bias / (bias + noise), rel=0.05)
    assert silent == (0 if rule == "per_tensor" else alpha)
    assert state_bytes(state) < 0.15 * 8 * 2 * 128**2
    np.testing.assert_array_equal(updates[-1]["silent"], 0)


@pytest.mark.parametrize("noise_is_loud", [True, False])
def test_the_lcb_rule_moves_only_to_a_better_coefficient(noise_is_loud):
    # Half the coordinates are noise and half are steady. Exact `v` favours the quieter half.
    rng = np.random.default_rng(0)
    noisy = rng.random((64, 64)) < 0.5
    noise = 4.0 if noise_is_loud else 0.25
    grads = [np.float32(np.where(noisy, noise * rng.normal(size=(64, 64)), 1)) for _ in range(40)]
    _, state = run(
        dosa.scale_by_dosa("70%", momentum=None, alpha="lcb", widths=10**6, sketch=NO_POOL), grads
    )
    assert (dosa.metrics(state)["alpha"] > 0) == noise_is_loud


@pytest.mark.parametrize("backend", ["fold", "scatter"])
def test_the_blend_follows_equation_8(backend):
    grads = gradient_stream((40, 64), 5)
    tx = optax.chain(
        dosa.factored_anchor(),
        dosa.sketch_moments("50%", widths=700, sketch=dosa.Sketch(backend=backend, seed=5)),
        dosa.anchored_blend(lambda count: 0.5 + count / 10, floor=0.2),
    )
    seed = 0
    for part in (5, 0):
        seed = reference.scramble((seed + 0x9E3779B9 + part) % 2**32)
    sketch = reference.sketch_matrix(40 * 64, 700, seed, backend)
    exact = reference.debiased_averages((g**2 for g in grads), 0.999)
    expected = []
    for count, (grad, v, anchor) in enumerate(
        zip(grads, exact, reference.factored_estimates(grads), strict=True)
    ):
        decoded = (sketch.T @ (sketch @ v.ravel())).reshape(v.shape)
        blended = np.maximum(anchor + (0.5 + count / 10) * (decoded - anchor), 0.2 * anchor)
        expected.append(reference.clip(grad / (np.sqrt(blended) + 1e-8), 1.0))
    np.testing.assert_allclose(run(tx, grads)[0], expected, 2e-3, 2e-3)
