"""One tensor's second moment, and the energy of the direction that it gives."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._stages.handoff import Source
from dosa_optax._step import hashing, rule, xla
from dosa_optax._step.anchors import Anchor, Arrays, Factored
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.numerics import Hyperparameters, clean, mix, newest_weight, ratio

_WINDOWS = 8
_SHORTEST_WINDOW = 256
_LEAST_SAMPLED_SHARE = 1e-4


class Step(NamedTuple):
    """`weight` is the newest gradient's in a bias-corrected average."""

    count: jax.Array  # type: ignore[assignment]
    weight: jax.Array
    hyper: Hyperparameters

    @classmethod
    def at(cls, count: jax.Array, hyper: Hyperparameters, forget_early: bool) -> "Step":
        weight = newest_weight(hyper.b2, count)
        return cls(count, jnp.maximum(weight, rule.early_weight(count) * forget_early), hyper)


@jax.jit
def exact(layer: Any, own: Any, b2: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
    """Adam's `v`, and how many elements were not finite."""
    nu, grad = own
    return mix(nu, jnp.square(clean(grad)), 1 - b2), xla.count_not_finite(grad)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def compressed(
    kind: Anchor,
    matrix: Matrix,
    sample: bool,
    layer: jax.Array | None,
    own: tuple[Arrays, jax.Array],
    shared: tuple[jax.Array, Step],
    _: None,
) -> tuple[Arrays, Source, jax.Array, jax.Array]:
    """The new anchor, its source, each line's mean square direction, and the count not finite."""
    matrix, (arrays, grad), (index, step) = matrix.at(layer), own, shared
    limit = kind.limit(matrix, arrays)
    if isinstance(kind, Factored):
        arrays, energy, not_finite = _factored(matrix, sample, arrays, grad, limit, step)
        return arrays, Source(grad, limit, kind.prepare(matrix, arrays), kind), energy, not_finite
    noise = hashing.Noise(hashing.derive_seed(index, step.count), layer)
    arrays = kind.update(matrix, arrays, jnp.square(clean(grad, limit)), step.weight, noise)
    source = Source(grad, limit, kind.prepare(matrix, arrays), kind)
    energy = xla.mean_of(jnp.square, source.direction(step.hyper), matrix.along)
    return arrays, source, energy, xla.count_not_finite(grad)


def _factored(
    matrix: Matrix, sample: bool, arrays: Arrays, grad: jax.Array, limit: jax.Array, step: Step
) -> tuple[Arrays, jax.Array, jax.Array]:
    """Two passes: across the lines, then along them for their factors and their energy at once.

    The energy sees epsilon on the lines' factor alone, so it errs high where `v` is below it.
    """
    length, lines = matrix.count(matrix.along), matrix.count(matrix.across)
    sampled = sample and lines >= _WINDOWS * _SHORTEST_WINDOW
    estimate = _sampled_mean(matrix, grad, limit, step.count) if sampled else None

    def measure(summing: xla.Summing) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        mean = summing(matrix.across, 1.0).squares / lines if estimate is None else estimate
        across = mix(arrays[1], mean, step.weight)
        sums = summing(matrix.along, ratio(1.0, Factored.profile(matrix, across)))
        return sums.squares, (across, sums.weighted, sums.not_finite)

    squares, (across, weighted, not_finite) = xla.with_clean_sums(measure, grad, limit)
    along = mix(arrays[0], squares / length, step.weight)
    gain = 1 / step.hyper.denominator(jnp.sqrt(along))
    return (along, across), weighted / length * gain * gain, not_finite.sum()


def _sampled_mean(matrix: Matrix, grad: jax.Array, limit: jax.Array, count: jax.Array) -> jax.Array:
    """The mean square across an eighth of the lines. The windows take turns."""
    axis = max(matrix.across, key=lambda axis: matrix.shape[axis])
    size, width = matrix.shape[axis], -(-matrix.shape[axis] // _WINDOWS)
    start = jnp.minimum((count - 1) % _WINDOWS * width, size - width)
    mean = xla.mean_in_window(
        lambda part: clean(part, limit) ** 2, grad, start, width, axis, matrix.across
    )
    # What is silent in this window may be loud in another, above all before each has been seen.
    unseen = jnp.maximum(1 - count / _WINDOWS, _LEAST_SAMPLED_SHARE).astype(jnp.float32)
    return mean + unseen * jnp.mean(mean, matrix.along, keepdims=True)
