"""Reading a tensor of any rank as a matrix, or as a stack of them, without moving its data."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

# A line's statistics are stored, so a line must be long enough to make them cheap.
_SHORTEST_LINE = 64


class Matrix(NamedTuple):
    """The first `stacked` axes count matrices. Then come rows up to `split`, and then columns.

    The very first of a stack's axes counts its *layers*, and any others its experts or heads.

    A *line* is a row or a column, whichever there are more of: in an embedding and in an output
    layer alike, the weights of one token.
    """

    shape: tuple[int, ...]
    stacked: int
    split: int

    @classmethod
    def squarest(cls, shape: tuple[int, ...], stacked: int) -> "Matrix":
        """The split with the smallest factors."""
        splits = [cls(shape, stacked, at) for at in range(stacked, len(shape) + 1)]
        return min(splits, key=lambda matrix: matrix.rows + matrix.columns)

    @property
    def layers(self) -> int:
        return self.shape[0] if self.stacked else 1

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[: self.stacked])

    def at(self, layer: jax.Array | None) -> "Matrix":
        """The stack of that one layer, or for None the whole."""
        return self if layer is None else self._replace(shape=(1, *self.shape[1:]))

    @property
    def rows(self) -> int:
        return self.count(self.row_axes)

    @property
    def columns(self) -> int:
        return self.count(self.column_axes)

    @property
    def row_axes(self) -> tuple[int, ...]:
        return tuple(range(self.stacked, self.split))

    @property
    def column_axes(self) -> tuple[int, ...]:
        return tuple(range(self.split, len(self.shape)))

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes of one matrix."""
        return self.row_axes + self.column_axes

    @property
    def lines_are_rows(self) -> bool:
        tall, thin = self.rows >= self.columns, min(self.rows, self.columns) < _SHORTEST_LINE
        return tall != thin

    @property
    def along(self) -> tuple[int, ...]:
        """The axes that a line runs along."""
        return self.column_axes if self.lines_are_rows else self.row_axes

    @property
    def across(self) -> tuple[int, ...]:
        """The axes that count the lines."""
        return self.row_axes if self.lines_are_rows else self.column_axes

    def count(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def without(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        """The shape left by a reduction over `axes` that keeps its dimensions."""
        return tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))

    def joined(self, x: jax.Array) -> jax.Array:
        """Makes one axis of the row axes, in any array that broadcasts to the tensor."""
        before, rows, after = (
            x.shape[: self.stacked],
            self.shape[self.stacked : self.split],
            x.shape[self.split :],
        )
        if math.prod(x.shape[self.stacked : self.split]) > 1:
            x = jnp.broadcast_to(x, (*before, *rows, *after))
        return x.reshape(*before, -1, *after)
