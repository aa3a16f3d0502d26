"""The cheap second moments of section 3.3: factored, block-wise 8-bit and low-rank."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from dosa_optax._maths import hashing
from dosa_optax._maths.numerics import (
    LARGEST_GRADIENT,
    TINY,
    mix,
    ratio,
    saturate,
    sum_of_squares,
)

Arrays = tuple[jax.Array, ...]
# Selects or rearranges elements of a tensor, and may pad them with zeros.
View = Callable[[jax.Array], jax.Array]
Shapes = tuple[tuple[tuple[int, ...], DTypeLike], ...]


class Matrix(NamedTuple):
    """A tensor read as a matrix: axes before `split` are rows. A stack has one per slice."""

    shape: tuple[int, ...]
    stacked: bool
    split: int

    @classmethod
    def squarest(cls, shape: tuple[int, ...], stacked: bool) -> "Matrix":
        """The split with the smallest factors. It moves no data, whatever the rank."""
        splits = [cls(shape, stacked, at) for at in range(stacked, len(shape) + 1)]
        return min(splits, key=lambda matrix: matrix.rows + matrix.columns)

    @property
    def slices(self) -> int:
        return self.shape[0] if self.stacked else 1

    @property
    def rows(self) -> int:
        return math.prod(self.shape[self.stacked : self.split])

    @property
    def columns(self) -> int:
        return math.prod(self.shape[self.split :])

    @property
    def row_axes(self) -> tuple[int, ...]:
        return tuple(range(self.stacked, self.split))

    @property
    def column_axes(self) -> tuple[int, ...]:
        return tuple(range(self.split, len(self.shape)))

    def without(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """The shape left by a reduction over `axes` that keeps its dimensions."""
        return tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))


class Anchor(Protocol):
    """An estimate of `v` that starts from zeros and is bias-corrected by its caller's weight."""

    @property
    def name(self) -> str:
        """The `anchor` argument that selects this."""

    def shapes(self, matrix: Matrix) -> Shapes:
        """Shape and dtype of each stored array."""

    def update(
        self, matrix: Matrix, arrays: Arrays, grad: jax.Array, weight: jax.Array, seed: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        """Moves the estimate towards `grad**2` by `weight`.

        Also returns a small array that is finite only if the gradient was, which saves a pass.
        """

    def prepare(self, matrix: Matrix, arrays: Arrays) -> Arrays:
        """The small computations that `root` needs, done once for its several readers."""

    def root(self, prepared: Arrays, view: View) -> jax.Array:
        """`view(sqrt(v0))`. Only cheap operations precede `view`: XLA fuses no others into it."""


@dataclasses.dataclass(frozen=True)
class Factored:
    """Adafactor's estimate: row mean times column mean over the grand mean."""

    name = "factored"

    def shapes(self, matrix: Matrix) -> Shapes:
        return (
            (matrix.without(matrix.column_axes), jnp.float32),
            (matrix.without(matrix.row_axes), jnp.float32),
        )

    def update(
        self, matrix: Matrix, arrays: Arrays, grad: jax.Array, weight: jax.Array, seed: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        sums = [
            sum_of_squares(grad, matrix.column_axes, reader=1),
            sum_of_squares(grad, matrix.row_axes, reader=2),
        ]
        factors = tuple(
            mix(factor, jnp.minimum(total / count, LARGEST_GRADIENT**2), weight)
            for factor, total, count in zip(
                arrays, sums, (matrix.columns, matrix.rows), strict=True
            )
        )
        return factors, min(sums, key=jnp.size)

    def prepare(self, matrix: Matrix, arrays: Arrays) -> Arrays:
        """`sqrt(row)`, `sqrt(column / grand)` and `sqrt(grand)`."""
        row, column = arrays
        grand = jnp.mean(column, axis=matrix.column_axes, keepdims=True)
        return jnp.sqrt(row), jnp.sqrt(ratio(column, grand)), jnp.sqrt(grand)

    def root(self, prepared: Arrays, view: View) -> jax.Array:
        return view(prepared[0] * prepared[1])


@dataclasses.dataclass(frozen=True)
class EightBit:
    """One byte a value, counting steps of 2**(1/8) down from the largest value in its row.

    All rows share one logarithmic grid, so a new row maximum re-rounds nothing. Rounding is
    stochastic because `b2 = 0.999` moves a value by far less than one step.
    """

    name = "8bit"

    def shapes(self, matrix: Matrix) -> Shapes:
        return ((matrix.shape, jnp.uint8), (matrix.without(matrix.column_axes), jnp.int16))

    def update(
        self, matrix: Matrix, arrays: Arrays, grad: jax.Array, weight: jax.Array, seed: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        previous = self.root(arrays, lambda x: x) ** 2
        value = mix(previous, jnp.square(saturate(grad)), weight)
        position = 8 * jnp.log2(jnp.maximum(value, TINY))
        below = jnp.floor(position)
        chance = jnp.expm1((position - below) * (math.log(2) / 8)) / (2 ** (1 / 8) - 1)
        level = below + (hashing.uniform(matrix.shape, seed) < chance)
        top = jnp.max(level, axis=matrix.column_axes, keepdims=True)
        steps_down = jnp.minimum(top - level, 255)
        return (steps_down.astype(jnp.uint8), top.astype(jnp.int16)), top

    def prepare(self, matrix: Matrix, arrays: Arrays) -> Arrays:
        return arrays

    def root(self, prepared: Arrays, view: View) -> jax.Array:
        steps_down, top = (array.astype(jnp.int32) for array in prepared)
        # The offset makes a view's zero padding decode to zero.
        level = view(top - steps_down + 4096) - 4096
        return jnp.exp2(level.astype(jnp.float32) / 16)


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
        return (
            *Factored().shapes(matrix),
            ((matrix.slices, matrix.rows, rank), jnp.float32),
            ((matrix.slices, matrix.columns, rank), jnp.float32),
        )

    def update(
        self, matrix: Matrix, arrays: Arrays, grad: jax.Array, weight: jax.Array, seed: jax.Array
    ) -> tuple[Arrays, jax.Array]:
        left, right = arrays[2:]
        square = jnp.square(saturate(grad)).reshape(matrix.slices, matrix.rows, matrix.columns)
        # The jitter supplies directions while `right` is still zero or deficient in rank.
        jitter = 1e-6 * (hashing.uniform(right.shape, seed) - 0.5)
        basis = _orthonormal(_unit_peak(right) + jitter)
        new_left = _orthonormal(_unit_peak(mix(left @ (right.mT @ basis), square @ basis, weight)))
        new_right = mix(right @ (left.mT @ new_left), square.mT @ new_left, weight)
        factors, witness = Factored().update(matrix, arrays[:2], grad, weight, seed)
        return (*factors, new_left, new_right), witness

    def prepare(self, matrix: Matrix, arrays: Arrays) -> Arrays:
        row, column, left, right = arrays
        shaped = left.reshape(*row.shape, -1), right.reshape(*column.shape, -1)
        return *Factored().prepare(matrix, (row, column))[:2], *shaped

    def root(self, prepared: Arrays, view: View) -> jax.Array:
        left, right = prepared[2:]
        estimate = jnp.asarray(sum(left[..., k] * right[..., k] for k in range(left.shape[-1])))
        floor = 0.25 * Factored().root(prepared, view)
        return jnp.maximum(jnp.sqrt(jnp.maximum(view(estimate), 0.0)), floor)


def _unit_peak(x: jax.Array) -> jax.Array:
    return ratio(x, jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True))


def _orthonormal(x: jax.Array) -> jax.Array:
    return jnp.linalg.qr(x)[0]
