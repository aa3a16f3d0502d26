"""Small problems whose right allocation is known."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax


@dataclasses.dataclass(frozen=True)
class Problem:
    params: dict
    loss: Callable
    gradient: Callable  # (params, key, step) -> grads
    rates: tuple = (0.01, 0.02, 0.04, 0.08)


def curvatures(rng, shape, planted, count=6):
    """Rank-one curvature everywhere but on `planted`. The next tensor is three times as loud."""
    result = {}
    for index in range(count):
        log_h = rng.normal(size=(shape[0], 1)) + rng.normal(size=(1, shape[1]))
        h = np.exp(2 * rng.normal(size=shape) if index == planted else log_h)
        loudness = 3 if index == (planted + 1) % count else 1
        result[f"w{index}"] = jnp.asarray(loudness * h / h.mean(), jnp.float32)
    return result


def normal_like(rng, tree):
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), jnp.float32), tree)


def noise_source(rng, shape):
    """`(key, count) -> count` standard normal arrays. Windows of a table are cheap to draw."""
    size = shape[0] * shape[1]
    table = jnp.asarray(rng.normal(size=2**20 + size), jnp.float32)

    def draw(key, count):
        starts = jax.random.randint(key, (count,), 0, 2**20)
        return [jax.lax.dynamic_slice(table, (start,), (size,)).reshape(shape) for start in starts]

    return draw


def planted_v(planted=2, shape=(240, 256), seed=0, moves_to=None, move_step=0):
    """Only an exact `v` on one tensor helps: its curvature does not factor."""
    rng = np.random.default_rng(seed)
    first = curvatures(rng, shape, planted)
    last = first if moves_to is None else curvatures(rng, shape, moves_to)
    noises = noise_source(rng, shape)

    def gradient(params, key, step):
        return {
            name: jnp.where(step < move_step, first[name], last[name]) * (w + noise)
            for (name, w), noise in zip(params.items(), noises(key, len(params)), strict=True)
        }

    def loss(params):
        return sum(jnp.mean(last[name] * w**2) for name, w in params.items()) / 2

    return Problem(normal_like(rng, first), loss, gradient)


def planted_momentum(planted=2, shape=(128, 128), seed=0):
    """Only momentum on one tensor helps: it has sharp directions that no diagonal can see.

    The others are noisy, well conditioned and louder, so shorter steps alone earn nothing.
    """
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(shape[1], shape[1])))[0]
    spectrum = np.where(np.arange(shape[1]) < shape[1] // 8, 30.0, 0.03)
    hessian = jnp.asarray(basis * spectrum @ basis.T, jnp.float32)
    sharp, noises = f"w{planted}", noise_source(rng, shape)

    def loss(params):
        terms = (w * (w @ hessian if name == sharp else 0.1 * w) for name, w in params.items())
        return sum(map(jnp.mean, terms)) / 2

    def gradient(params, key, step):
        return {
            name: w @ hessian + 0.01 * noise if name == sharp else 0.1 * (w + 0.3 * noise)
            for (name, w), noise in zip(params.items(), noises(key, len(params)), strict=True)
        }

    params = normal_like(rng, {f"w{k}": np.zeros(shape) for k in range(6)})
    return Problem(params, loss, gradient, rates=(0.08, 0.16, 0.32, 0.64, 1.28))


def trainer(problem, make_optimizer, steps=600, watch=lambda params, state: None, decay=True):
    """A function `(rate, seed) -> (loss, state, watched)` that compiles once."""

    @jax.jit
    def run(rate, seed=0):
        tx = make_optimizer(lambda step: rate * (1 - decay * step / steps))

        def step(carry, index):
            params, state = carry
            key = jax.random.fold_in(jax.random.key(seed), index)
            updates, state = tx.update(problem.gradient(params, key, index), state, params)
            params = optax.apply_updates(params, updates)
            return (params, state), watch(params, state)

        start = problem.params, tx.init(problem.params)
        (params, state), watched = jax.lax.scan(step, start, jnp.arange(steps))
        return problem.loss(params), state, watched

    return run


def best_run(problem, make_optimizer):
    return min(map(trainer(problem, make_optimizer), problem.rates), key=lambda run: float(run[0]))
