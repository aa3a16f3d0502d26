"""With nothing marked, DOSA fits what AdamW fits: sparse, periodic and badly scaled problems."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa

pytestmark = pytest.mark.optimized


def error_left(tx, target, curvature, active=lambda step: 1.0, steps=150, noise=0.0, pull=0.0):
    """The share of a quadratic's error that remains. `pull` is an L2 penalty on all weights."""

    def step(carry, index):
        w, state = carry
        jitter = noise * jax.random.normal(jax.random.key(index), w.shape) if noise else 0.0
        grad = curvature * (active(index) * (w - target) + jitter) + pull * w
        updates, state = tx.update(grad, state, w)
        return (optax.apply_updates(w, updates), state), None

    start = jnp.zeros_like(target)
    (end, _), _ = jax.jit(lambda: jax.lax.scan(step, (start, tx.init(start)), jnp.arange(steps)))()
    seen = np.broadcast_to(curvature > 0, target.shape)
    return float(np.sum(np.square(end - target), where=seen) / np.sum(target**2, where=seen))


def beside_adamw(rate, *problem, options=None, **settings):
    ours, adamw = dosa.dosa(rate, **options or {}), optax.adamw(rate)
    return error_left(ours, *problem, **settings), error_left(adamw, *problem, **settings)


def target_of(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


# Either side of each size at which the code has ever changed its path: a small matrix, a short
# line, a long matrix, and a sum down few columns.
SHAPES = [(32, 32), (33, 32), (256, 63), (256, 64), (2047, 64), (2048, 64), (64, 2048)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rows_that_get_a_gradient_in_turn(shape):
    lines = np.indices(shape)[int(np.argmax(shape))]
    # Out of step with any scheme that would read an eighth of the lines at a time.
    shard = lines * 8 // max(shape)
    settings = {"active": lambda step: shard == (step + 3) % 8, "steps": 400, "pull": 1e-4}
    ours, adamw = beside_adamw(2e-2, target_of(shape), np.float32(1), **settings)
    assert ours < 1.1 * adamw < 0.1


@pytest.mark.parametrize("rows", [2047, 2048])
def test_few_rows_are_used_and_the_columns_differ_a_thousand_times(rows):
    curvature = np.float32((np.arange(rows) < 128)[:, None] * np.geomspace(1e-3, 1, 64)[None])
    ours, adamw = beside_adamw(2e-2, target_of((rows, 64)), curvature, steps=100)
    assert ours < 1.1 * adamw < 0.2


@pytest.mark.parametrize(
    ("shape", "sides"),
    [
        ((12, 64, 256), (1, 2)),
        ((64, 12, 256), (0, 2)),
        ((3, 4, 64, 128), (2, 3)),
        ((6, 512, 8), (1, 2)),
    ],
    ids=["layers", "layers second", "experts", "adapters"],
)
def test_matrices_of_one_tensor_that_have_their_own_loud_rows_and_columns(shape, sides):
    rng = np.random.default_rng(1)
    factors = (rng.normal(size=np.where(np.arange(len(shape)) == a, 1, shape)) for a in sides)
    curvature = np.float32(np.exp(1.5 * sum(factors)))
    ours, adamw = beside_adamw(2e-2, target_of(shape), curvature)
    assert ours < 1.1 * adamw < 0.05


@pytest.mark.parametrize("seed", range(4))
def test_random_sparse_periodic_and_badly_scaled_problems(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(map(int, rng.permutation([rng.integers(40, 100), rng.integers(200, 2500)])))
    scales = rng.normal(size=(shape[0], 1)) + rng.normal(size=(1, shape[1]))
    curvature = np.float32(10.0 ** rng.uniform(-3, 3) * np.exp(scales))
    period, axis = rng.integers(2, 9), seed % 2
    turn = np.expand_dims(rng.integers(period, size=shape[axis]), 1 - axis)
    settings = {"active": lambda step: turn == step % period, "steps": 300}
    ours, adamw = beside_adamw(2e-2, target_of(shape, seed), curvature, **settings)
    assert ours < 1.1 * adamw < 0.1


@pytest.mark.parametrize(
    ("b1", "injected"), [(0.9, True), (0.97, False), (0.99, False), (0.99, True), (0.999, True)]
)
def test_any_b1_on_a_noisy_quadratic(b1, injected):
    make = optax.inject_hyperparams(dosa.dosa) if injected else dosa.dosa
    problem = target_of((128, 128)), np.float32(1)
    ours, adamw = (
        error_left(tx, *problem, steps=1500, noise=1.0)
        for tx in (make(1e-2, b1=b1), optax.adamw(1e-2, b1=b1))
    )
    assert ours < 1.5 * adamw


@pytest.mark.parametrize(
    "options",
    [
        {"nesterov": True},
        {"b2": 0.95},
        {"momentum": "int8"},
        {"momentum": "rank4"},
        {"momentum": None},
        {"budget": "5%"},
        {"clipping_threshold": None},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ({"promotion": True}, {"anchor": "8bit"}, {"anchor": "rank2"})
        ),
    ],
    ids=str,
)
def test_each_option_alone_fits_rows_in_turn(options):
    shard = np.arange(2048)[:, None] // 256
    settings = {"active": lambda step: shard == (step + 3) % 8, "steps": 400, "pull": 1e-4}
    problem = target_of((2048, 64)), np.float32(1)
    ours, adamw = beside_adamw(2e-2, *problem, options=options, **settings)
    assert ours < 1.5 * adamw
