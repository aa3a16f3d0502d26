"""The cheap second moments of section 3.3: factored, block-wise 8-bit and low-rank."""

import dataclasses
import math
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from dosa_optax._step.hashing import Noise
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.numerics import LARGEST_GRADIENT, TINY, mix, ratio

Arrays = tuple[jax.Array, ...]
Shapes = tuple[tuple[tuple[int, ...], DTypeLike], ...]

# An element is an outlier if its square is this many times its layer's usual sum of squares.
_OUTLIER = 16


class Anchor(Protocol):
    """An estimate of `v` that starts from zeros and is bias-corrected by its caller's weight."""

    @property
    def name(self) -> str:
        """The `anchor` argument that selects this."""

    def shapes(self, matrix: Matrix) -> Shapes:
        """Shape and dtype of each stored array. They keep the tensor's axes, in order."""

    def limit(self, matrix: Matrix, arrays: Arrays) -> jax.Array:
        """The largest gradient element that may enter each layer's estimate."""

    def update(
        self, matrix: Matrix, arrays: Arrays, square: jax.Array, weight: jax.Array, noise: Noise
    ) -> Arrays:
        """Moves the estimate towards `square` by `weight`."""

    def prepare(self, matrix: Matrix, arrays: Arrays) -> Arrays:
        """The small computations that `root` needs, done once for its several readers."""

    def root(self, prepared: Arrays) -> jax.Array:
        """`sqrt(v0)`. It is element-wise, so it serves any part of the tensor."""


@dataclasses.dataclass(frozen=True)
class Factored:
    """Adafactor's estimate: row mean times column mean over the grand mean.

    It stores the mean of each line, then the mean across the lines.
    """

    name = "factored"

    def shapes(self, matrix: Matrix) -> Shapes:
        return tuple((matrix.without(axes), jnp.float32) for axes in (matrix.along, matrix.across))

    def limit(self, matrix: Matrix, arrays: Arrays) -> jax.Array:
        return self.limit_at(matrix, jnp.mean(arrays[1], matrix.along, keepdims=True))

    @staticmethod
    def limit_at(matrix: Matrix, usual: jax.Array) -> jax.Array:
        """Our extension: one outlier would swamp the grand mean, and so every other estimate."""
        limit = jnp.sqrt(usual) * math.sqrt(_OUTLIER * matrix.rows * matrix.columns)
        return jnp.where(usual > 0, jnp.minimum(limit, LARGEST_GRADIENT), LARGEST_GRADIENT)

    def update(
        self, matrix: Matrix, arrays: Arrays, square: jax.Array, weight: jax.Array, noise: Noise
    ) -> Arrays:
        means = (jnp.mean(square, axes, keepdims=True) for axes in (matrix.along, matrix.across))
        return tuple(mix(old, mean, weight) for old, mean in zip(arrays, means, strict=True))

    def prepare(self, matrix: Matrix, arrays: Arrays) -> Arrays:
        grand = jnp.mean(arrays[1], matrix.along, keepdims=True)
        return jnp.sqrt(arrays[0]), jnp.sqrt(jnp.where(grand > TINY, ratio(arrays[1], grand), 1.0))

    def root(self, prepared: Arrays) -> jax.Array:
        return prepared[0] * prepared[1]


@dataclasses.dataclass(frozen=True)
class Dense:
    """The exact `v`, for tensors that are pinned to it."""

    name = "dense"

    def shapes(self, matrix: Matrix) -> Shapes:
        return ((matrix.shape, jnp.float32),)

    def limit(self, matrix: Matrix, arrays: Arrays) -> jax.Array:
        return jnp.full(matrix.without(matrix.axes), LARGEST_GRADIENT, jnp.float32)

    def update(
        self, matrix: Matrix, arrays: Arrays, square: jax.Array, weight: jax.Array, noise: Noise
    ) -> Arrays:
        return (mix(arrays[0], square, weight),)

    def prepare(self, matrix: Matrix, arrays: Arrays) -> Arrays:
        return arrays

    def root(self, prepared: Arrays) -> jax.Array:
        return jnp.sqrt(prepared[0])


@dataclasses.dataclass(frozen=True)
class EightBit(Dense):
    """One byte a value, counting steps of 2**(1/8) down from the largest value in its row.

    All rows share one logarithmic grid, so a new row maximum re-rounds nothing. Rounding is
    stochastic because `b2 = 0.999` moves a value by far less than one step.
    """

    name = "8bit"

    def shapes(self, matrix: Matrix) -> Shapes:
        return ((matrix.shape, jnp.uint8), (matrix.without(matrix.column_axes), jnp.int16))

    def update(
        self, matrix: Matrix, arrays: Arrays, square: jax.Array, weight: jax.Array, noise: Noise
    ) -> Arrays:
        value = mix(self.root(arrays) ** 2, square, weight)
        position = 8 * jnp.log2(jnp.maximum(value, TINY))
        below = jnp.floor(position)
        chance = jnp.expm1((position - below) * (math.log(2) / 8)) / (2 ** (1 / 8) - 1)
        level = below + (noise(matrix.shape) < chance)
        top = jnp.max(level, axis=matrix.column_axes, keepdims=True)
        return jnp.minimum(top - level, 255).astype(jnp.uint8), top.astype(jnp.int16)

    def root(self, prepared: Arrays) -> jax.Array:
        steps_down, top = (array.astype(jnp.float32) for array in prepared)
        return jnp.exp2((top - steps_down) / 16)


@dataclasses.dataclass(frozen=True)
class LowRank:
    """A rank-`rank` estimate, kept by one step of subspace iteration per update.

    A least-squares fit can go negative, so the factored estimate is kept as a floor.
    """

    rank: int

    @property
    def name(self) -> str:
        return f"rank{self.rank}"

    def shapes(self, matrix: Matrix) -> Shapes:
        rank = min(self.rank, matrix.rows, matrix.columns)
        sides = (matrix.without(axes) for axes in (matrix.column_axes, matrix.row_axes))
        return *Factored().shapes(matrix), *(((*side, rank), jnp.float32) for side in sides)

    def limit(self, matrix: Matrix, arrays: Arrays) -> jax.Array:
        return Factored().limit(matrix, arrays)

    def update(
        self, matrix: Matrix, arrays: Arrays, square: jax.Array, weight: jax.Array, noise: Noise
    ) -> Arrays:
        left, right = (side.reshape(matrix.matrices, -1, side.shape[-1]) for side in arrays[2:])
        sample = square.reshape(matrix.matrices, matrix.rows, matrix.columns)
        # The jitter supplies directions while `right` is still zero or deficient in rank.
        jitter = 1e-6 * (noise(right.shape) - 0.5)
        with jax.default_matmul_precision("highest"):
            basis = _orthonormal(_unit_peak(right) + jitter)
            pulled = mix(left @ (right.mT @ basis), sample @ basis, weight)
            new_left = _orthonormal(_unit_peak(pulled))
            new_right = mix(right @ (left.mT @ new_left), sample.mT @ new_left, weight)
        factors = Factored().update(matrix, arrays[:2], square, weight, noise)
        return *factors, new_left.reshape(arrays[2].shape), new_right.reshape(arrays[3].shape)

    def prepare(self, matrix: Matrix, arrays: Arrays) -> Arrays:
        return *Factored().prepare(matrix, arrays), *arrays[2:]

    def root(self, prepared: Arrays) -> jax.Array:
        left, right = prepared[2:]
        estimate = sum(left[..., k] * right[..., k] for k in range(left.shape[-1]))
        return jnp.maximum(jnp.sqrt(jnp.maximum(estimate, 0.0)), 0.25 * Factored().root(prepared))


def _unit_peak(x: jax.Array) -> jax.Array:
    return ratio(x, jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True))


def _orthonormal(x: jax.Array) -> jax.Array:
    return jnp.linalg.qr(x)[0]
