"""Which axes of each tensor count its matrices, and which are a matrix's rows and columns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dosa_optax._options import KernelAxes, Mask, Stacked
from dosa_optax._state.specs import moved_first
from dosa_optax._state.trees import Leaf, named_leaves, resolve_mask
from dosa_optax._step.layers import Tree
from dosa_optax._step.matrix import Matrix

Sides = tuple[tuple[int, ...], ...]


class Reading(NamedTuple):
    """`matrix` describes the tensor once its axes `leading` have been moved to the front."""

    matrix: Matrix
    leading: tuple[int, ...]


def read_axes(stacked: Mask, kernel_axes: KernelAxes, params: Tree) -> list[Reading]:
    given = stacked if isinstance(stacked, Stacked) else Stacked(stacked)
    marks, kernels = resolve_mask("stacked", given.mask, params), _kernels(kernel_axes, params)
    return [
        _reading(leaf, given.axes if marked else (), kernels.get(index))
        for index, (leaf, marked) in enumerate(zip(named_leaves(params), marks, strict=True))
    ]


def _reading(leaf: Leaf, stack: tuple[int, ...], sides: Sides | None) -> Reading:
    shape = tuple(int(size) for size in getattr(leaf.value, "shape", ()))
    if stack:
        # A scalar under a mask of whole layers is no stack.
        stack = _within("Stacked.axis", stack, leaf.name, shape or (1,))[: len(shape)]
    others = [axis for axis in range(len(shape)) if axis not in stack]
    if sides is None:
        order = (*stack, *others)
        matrix = Matrix.squarest(moved_first(shape, stack), _as_count(stack))
    else:
        _within("kernel_axes", (*stack, *sides[0], *sides[1]), leaf.name, shape)
        # A matrix and its transpose step alike, so the sides stay in the order that they have.
        rows, columns = sorted(sorted(axis % len(shape) for axis in side) for side in sides)
        stack += tuple(axis for axis in others if axis not in rows + columns)
        order = (*stack, *rows, *columns)
        matrix = Matrix(moved_first(shape, order), _as_count(stack), len(stack) + len(rows))
    moved = next(k for k in range(len(order) + 1) if list(order[k:]) == sorted(order[k:]))
    return Reading(matrix, order[:moved])


def _as_count(stack: tuple[int, ...]) -> int:
    # Saved fingerprints spell none and one as booleans.
    return len(stack) if len(stack) > 1 else bool(stack)


def _within(
    option: str, axes: tuple[int, ...], name: str, shape: tuple[int, ...]
) -> tuple[int, ...]:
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
    return tuple(axis % rank for axis in axes)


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
        sides = _sides(pattern, pair)
        for index in np.flatnonzero(resolve_mask("kernel_axes", pattern, params)):
            found.setdefault(int(index), sides)
    return found


def _sides(pattern: str, pair: object) -> Sides:
    given = pair if isinstance(pair, Sequence) else ()
    sides = tuple(tuple(side) if isinstance(side, Sequence) else (side,) for side in given)
    if len(sides) != 2 or not all(side and all(type(a) is int for a in side) for side in sides):
        raise TypeError(
            f"`kernel_axes` must give {pattern!r} a pair (input axes, output axes), each an "
            f"integer or a tuple of them; got {pair!r}."
        )
    return sides
