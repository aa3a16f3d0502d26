"""Reading a tensor of any rank as a matrix, or as many, without moving its data."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._core.checks import require_integer
from dosa_optax._core.numerics import Axes, Shape
from dosa_optax._core.trees import Leaf, Mask, Tree, named_leaves, resolve_mask

# From patterns of names to a kernel's input axes and output axes.
KernelAxes = Mapping[str, Sequence[int | Sequence[int]]] | None
Sides = tuple[Axes, Axes]

# A matrix of at most this many elements keeps AdamW's state.
SMALL = 1024
# A line's statistics are stored, so a line must be long enough to make them cheap.
_SHORTEST_LINE = 64
# An axis this long can be a side by itself. A first axis more often counts layers.
_LONG_AXIS, _LONG_FIRST_AXIS, _THINNEST_SIDE = 32, 64, 4
# Neighbouring axes that share one of these lengths are a convolution's window.
_WINDOWS = 3, 5, 7


@dataclasses.dataclass(frozen=True)
class Stacked:
    """For `stacked=`, when the layers lie along another axis than the first, or along several.

    Attributes:
      mask: the tensors that are stacks.
      axis: the axis that counts their layers. Their state has it first. With a tuple, such as
        `(0, 1)` for layers and experts, each index of them all is a matrix. Name the scanned one
        first.
    """

    mask: Mask
    axis: int | tuple[int, ...] = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        for axis in self.axes or [self.axis]:
            require_integer("Stacked.axis", axis, -64, 64)

    @property
    def axes(self) -> Axes:
        return tuple(self.axis) if isinstance(self.axis, tuple | list) else (self.axis,)


class Matrix(NamedTuple):
    """The axes of one matrix's rows and columns, and their lengths. Other axes count matrices.

    Axes count from the end, so this describes a layer of a stack, the stack, and a group of equal
    stacks alike. A *line* is a row or a column, whichever there are more of: in an embedding and
    in an output layer alike, the weights of one token.
    """

    row_axes: Axes
    column_axes: Axes
    rows: int
    columns: int

    @classmethod
    def of(cls, shape: Shape, sides: Sides) -> "Matrix":
        """A matrix and its transpose step alike, so the side that comes first is the rows."""
        rows, columns = sorted(tuple(sorted(a % len(shape) - len(shape) for a in s)) for s in sides)
        return cls(rows, columns, _count(shape, rows), _count(shape, columns))

    @property
    def axes(self) -> Axes:
        return self.row_axes + self.column_axes

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def lines_are_rows(self) -> bool:
        tall, thin = self.rows >= self.columns, min(self.rows, self.columns) < _SHORTEST_LINE
        return tall != thin

    @property
    def along(self) -> Axes:
        """The axes that a line runs along."""
        return self.column_axes if self.lines_are_rows else self.row_axes

    @property
    def across(self) -> Axes:
        """The axes that count the lines."""
        return self.row_axes if self.lines_are_rows else self.column_axes

    @property
    def lines(self) -> int:
        return self.rows if self.lines_are_rows else self.columns

    @property
    def line_length(self) -> int:
        return self.columns if self.lines_are_rows else self.rows

    def stack_axes(self, rank: int) -> Axes:
        """The axes that count matrices, in an array of this rank."""
        return tuple(axis for axis in range(-rank, 0) if axis not in self.axes)

    def flat(self, x: jax.Array) -> jax.Array:
        """`[matrices, rows, columns]`, with a length of one for a side that `x` lacks."""
        stack = self.stack_axes(x.ndim)
        sizes = [_count(x.shape, axes) for axes in (stack, self.row_axes, self.column_axes)]
        return jnp.transpose(x, stack + self.axes).reshape(sizes)

    def unflat(self, x: jax.Array, shape: Shape) -> jax.Array:
        order = self.stack_axes(len(shape)) + self.axes
        return jnp.transpose(x.reshape([shape[axis] for axis in order]), np.argsort(order).tolist())

    def flat_side(self, x: jax.Array) -> jax.Array:
        """`[matrices, rows or columns, k]`, from `k` values for each row or for each column."""
        flat = jax.vmap(self.flat, -1, -1)(x)
        return flat.reshape(len(flat), -1, x.shape[-1])

    def unflat_side(self, x: jax.Array, shape: Shape) -> jax.Array:
        """The inverse of `flat_side`. `shape` lacks the last axis."""
        return jax.vmap(lambda each: self.unflat(each, shape), -1, -1)(x)

    def side_shapes(self, shape: Shape) -> tuple[Shape, Shape]:
        """Of a value for each row, and of one for each column."""
        return without(shape, self.column_axes), without(shape, self.row_axes)


def without(shape: Shape, axes: Axes) -> Shape:
    """The shape left by a reduction over `axes`, counted from the end, that keeps its rank."""
    return tuple(1 if axis in axes else shape[axis] for axis in range(-len(shape), 0))


class Marks(NamedTuple):
    """What the user said of a tensor: the axes that `stacked` names, and `kernel_axes`' sides."""

    stack: Axes
    sides: Sides | None


def read_marks(stacked: Mask, kernel_axes: KernelAxes, params: Tree) -> list[Marks]:
    given = stacked if isinstance(stacked, Stacked) else Stacked(stacked)
    masks, kernels = resolve_mask("stacked", given.mask, params), _kernels(kernel_axes, params)
    return [
        _checked(leaf, given.axes if marked else (), kernels.get(index))
        for index, (leaf, marked) in enumerate(zip(named_leaves(params), masks, strict=True))
    ]


def read_sides(shapes: list[Shape], marks: list[Marks]) -> list[Sides]:
    """Each tensor's rows and columns. A vector has no rows.

    Nothing in its own shape tells a stack of biases from a matrix. But it shares its first or
    second axis with a far larger stack of matrices, and to mistake a matrix for one costs little.
    """
    sides = [
        each.sides or _sides(shape, [a for a in range(len(shape)) if a not in each.stack])
        for shape, each in zip(shapes, marks, strict=True)
    ]
    largest: dict[tuple[int, int], int] = {}
    for shape, (rows, columns), each in zip(shapes, sides, marks, strict=True):
        for axis, length in enumerate(shape[:2]):
            if axis not in rows + columns + each.stack:
                largest[axis, length] = max(largest.get((axis, length), 0), math.prod(shape))
    for index, (shape, each) in enumerate(zip(shapes, marks, strict=True)):
        if len(shape) == 2 and not any(each):
            for axis, length in enumerate(shape):
                if largest.get((axis, length), 0) >= _LONG_AXIS * math.prod(shape) > 0:
                    sides[index] = (), (1 - axis,)
    return sides


def _sides(shape: Shape, axes: list[int]) -> Sides:
    """As in Adafactor, two long axes are the sides, and the others count matrices.

    So layers and experts get factors of their own with nothing marked. Where only one axis is
    long, short ones make up the other side, from the last on, as attention's heads do.
    """
    if len(axes) < 2:
        return (), tuple(axes)
    window = [a for a in axes if _is_in_window(shape, axes, a)]
    if 0 < len(window) < len(axes):
        rest = [a for a in axes if a not in window]
        # A convolution's inputs follow its window, or in PyTorch's order come just before it.
        inputs = next((a for a in rest if a > window[-1]), rest[-1])
        first, second = _sides(shape, rest)
        if first and inputs in second:
            first, second = second, first
        return (*first, *window), second
    *others, longest = sorted(axes, key=lambda axis: shape[axis])
    long = [a for a in others if shape[a] >= (_LONG_FIRST_AXIS if a == axes[0] else _LONG_AXIS)]
    side = long[-1:]
    for axis in sorted(set(others) - set(side), reverse=True):
        if _count(shape, side) < (_THINNEST_SIDE if axis == axes[0] else _LONG_AXIS):
            side.append(axis)
    return (longest,), tuple(side)


def _is_in_window(shape: Shape, axes: list[int], axis: int) -> bool:
    """Orthogonalising each position of a window by itself trains clearly worse."""
    neighbours = [shape[a] for a in (axis - 1, axis + 1) if a in axes]
    return shape[axis] in _WINDOWS and shape[axis] in neighbours


def _count(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def _checked(leaf: Leaf, stack: Axes, sides: Sides | None) -> Marks:
    shape = tuple(getattr(leaf.value, "shape", ()))
    if stack:
        # A scalar under a mask of whole layers is no stack.
        stack = _within("Stacked.axis", stack, leaf.name, shape or (1,))[: len(shape)]
    if sides is None:
        return Marks(stack, None)
    _within("kernel_axes", (*stack, *sides[0], *sides[1]), leaf.name, shape)
    inputs, outputs = (tuple(axis % len(shape) for axis in side) for side in sides)
    return Marks(stack, (inputs, outputs))


def _within(option: str, axes: Axes, name: str, shape: Shape) -> Axes:
    rank = len(shape)
    if any(not -rank <= axis < rank for axis in axes):
        raise ValueError(
            f"`{option}` is {axes[0] if len(axes) == 1 else axes}, but {name!r} has shape "
            f"{shape}. Leave it out of the mask."
        )
    if len({axis % rank for axis in axes}) < len(axes):
        raise ValueError(
            f"`{option}` uses an axis of {name!r} twice, in {axes}. An axis counts layers, inputs "
            "or outputs, and only one of them."
        )
    return tuple(int(axis) % rank for axis in axes)


def _kernels(kernel_axes: KernelAxes, params: Tree) -> dict[int, Sides]:
    """By tensor index. The first pattern that matches decides."""
    if kernel_axes is None:
        return {}
    if not isinstance(kernel_axes, Mapping) or not all(isinstance(k, str) for k in kernel_axes):
        raise TypeError(
            "`kernel_axes` must map patterns of names to (input axes, output axes), such as "
            f"{{'*/query/kernel': (-3, (-2, -1))}}; got {kernel_axes!r}."
        )
    found: dict[int, Sides] = {}
    for pattern, pair in kernel_axes.items():
        sides = _as_sides(pattern, pair)
        for index in np.flatnonzero(resolve_mask("kernel_axes", pattern, params)):
            found.setdefault(int(index), sides)
    return found


def _as_sides(pattern: str, pair: object) -> Sides:
    given = pair if isinstance(pair, Sequence) else ()
    sides = tuple(tuple(side) if isinstance(side, Sequence) else (side,) for side in given)
    if len(sides) != 2 or not all(side and all(type(a) is int for a in side) for side in sides):
        raise TypeError(
            f"`kernel_axes` must give {pattern!r} a pair (input axes, output axes), each an "
            f"integer or a tuple of them; got {pair!r}."
        )
    return sides
