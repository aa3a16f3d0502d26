"""One tensor's anchor after a gradient, and what that tells of the direction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._step import hashing, sums, xla
from dosa_optax._step.anchors import Anchor, Arrays, Factored
from dosa_optax._step.direction import Direction, Source
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.numerics import TINY, clean, mix
from dosa_optax._step.scalars import WINDOWS, Scalars

_SHORTEST_WINDOW = 256
# A gradient is idle where its mean square is below this share of its layer's usual one.
_IDLE = 1e-4


class _Profile(NamedTuple):
    """How `v` varies along a line: its root, one over that, its sum, and the places not idle."""

    root: jax.Array
    gain: jax.Array
    total: jax.Array
    busy: jax.Array


def advance_factored(
    matrix: Matrix, has_dense: bool, arrays: Arrays, grad: jax.Array, scalars: Scalars
) -> tuple[Arrays, Direction, jax.Array]:
    """The new factors, the direction, and the count of elements that are not finite.

    One pass goes across the lines, and one along them, for their factors and their energy at once.
    Beside dense momentum the first reads only some lines, and epsilon goes on each factor apart.
    """
    length, lines = matrix.count(matrix.along), matrix.count(matrix.across)
    (old_along, old_across), hyper, weight = arrays, scalars.hyper, scalars.weight

    def line_sum(x: jax.Array) -> jax.Array:
        return jnp.sum(x, matrix.along, keepdims=True, dtype=jnp.float32)

    usual = line_sum(scalars.batched(old_across)) / length
    limit, window = Factored.limit_at(matrix, scalars.batched(usual)), None
    if has_dense and lines >= WINDOWS * _SHORTEST_WINDOW:
        window = _mean_in_window(matrix, grad, limit, scalars.window)

    def measure(summing: sums.Summing) -> tuple[jax.Array, tuple[jax.Array, jax.Array, _Profile]]:
        if window is None:
            newest = summing(matrix.across, 1.0).squares / lines
            across = shape = mix(old_across, newest, weight)
        else:
            # What is silent in this window may be loud in another, above all before each is seen.
            newest, across = window, mix(old_across, window + scalars.unseen * usual, weight)
            shape = jnp.where(usual > 0, across, 1.0)
        least = jnp.maximum(hyper.denominator(jnp.float32(0)) ** 2, TINY) if has_dense else TINY
        shape, busy = jnp.maximum(shape, least), line_sum(newest > _IDLE * usual)
        profile = _Profile(jnp.sqrt(shape), jax.lax.rsqrt(shape), line_sum(shape), busy)
        profile = xla.computed_once(profile)
        squares, marked = summing(matrix.along, profile.gain**2)
        return squares, (marked, across, profile)

    squares, (marked, across, profile) = sums.with_clean_sums(measure, grad, limit)
    along, grand = mix(old_along, squares / length, weight), profile.total / length
    gain = 1 / hyper.denominator(jnp.sqrt(along))
    energy = jnp.where(marked < 0, squares, marked * grand) / length * gain * gain
    total, bad = sums.together((energy, sums.Sums(squares, marked).not_finite), matrix.across)

    roots = jnp.sqrt(along) * jax.lax.rsqrt(grand), profile.root
    gains = (jnp.sqrt(grand) * gain, profile.gain) if has_dense else None
    direction = Direction(
        Source(grad, limit, roots, gains, Factored()),
        energy,
        total / lines,
        _density(profile.busy / length),
        saturated=jnp.any(squares >= limit**2, matrix.across, keepdims=True),
    )
    return (along, across), direction, bad


def advance_any(
    matrix: Matrix,
    kind: Anchor,
    arrays: Arrays,
    grad: jax.Array,
    scalars: Scalars,
    noise: hashing.Noise,
) -> tuple[Arrays, Direction, jax.Array]:
    """The same for an anchor that needs every square."""
    limit = kind.limit(matrix, arrays)
    arrays = kind.update(matrix, arrays, jnp.square(clean(grad, limit)), scalars.weight, noise)
    source = Source(grad, limit, kind.prepare(matrix, arrays), None, kind)
    energy = sums.mean_of(jnp.square, source.direction(scalars.hyper), matrix.along)
    busy = sums.mean_of(lambda x: jnp.abs(clean(x)), grad, matrix.across) > 0
    density = _density(jnp.mean(busy, matrix.along, keepdims=True, dtype=jnp.float32))
    mean_square = jnp.mean(energy, matrix.across, keepdims=True)
    direction = Direction(source, energy, mean_square, density, jnp.zeros_like(density, bool))
    return arrays, direction, sums.count_not_finite(grad)


def _density(busy: jax.Array) -> jax.Array:
    """Lines that are all idle tell nothing of the others."""
    return jnp.where(busy > 0, busy, 1.0)


def _mean_in_window(
    matrix: Matrix, grad: jax.Array, limit: jax.Array, window: jax.Array
) -> jax.Array:
    """The mean square across an eighth of the lines. The windows take turns."""
    axis = max(matrix.across, key=lambda axis: matrix.shape[axis])
    size, width = matrix.shape[axis], -(-matrix.shape[axis] // WINDOWS)
    start = jnp.minimum(window * width, size - width)
    return sums.mean_in_window(
        lambda part: clean(part, limit) ** 2, grad, start, width, axis, matrix.across
    )
