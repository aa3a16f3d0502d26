"""How the saved formats cut a tensor into stripes, tiles and pages.

This repeats some of today's code on purpose: that may change, and what was saved does not.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]
Axes = tuple[int, ...]


def in_own_axes(x: np.ndarray, order: Axes) -> np.ndarray:
    """From an array whose first axes are the parameter's axes in `order`."""
    return np.moveaxis(x, range(len(order)), order)


def without(shape: Shape, axes: Axes) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


class Stripes(NamedTuple):
    """For each mesh axis, its stripes and the tensor's axis that they follow, if any."""

    counts: tuple[int, ...]
    axes: tuple[int | None, ...]
    layers: int = 1

    def cuts(self, shape: Shape) -> Shape:
        """The stripes along each axis of the tensor. Padding supplies what does not divide it."""
        counts = dict(zip(self.axes, self.counts, strict=True))
        return tuple(math.gcd(size, counts.get(axis, 1)) for axis, size in enumerate(shape))

    def length(self, shape: Shape) -> int:
        """Of one layer in one stripe."""
        return -(-math.prod(shape) // (math.prod(self.counts) * self.layers))

    def joined(self, flat: np.ndarray, shape: Shape) -> np.ndarray:
        """The tensor, from `[*counts, layers, length or more]`."""
        cuts, rank, flat = self.cuts(shape), len(self.counts), flat[..., : self.length(shape)]
        followed = [1 if axis is None else cuts[axis] for axis in self.axes]
        pairs = ((cut, count // cut) for cut, count in zip(followed, self.counts, strict=True))
        x = flat.reshape(*itertools.chain(*pairs), self.layers, -1)
        x = x.transpose(*range(0, 2 * rank + 1, 2), *range(1, 2 * rank + 2, 2))
        local = [size // cut for size, cut in zip(shape, cuts, strict=True)]
        x = x.reshape(*followed, self.layers, -1)[..., : math.prod(local) // self.layers]
        # Each cut goes in front of its axis, and one that follows no axis has a length of one.
        places = [axis or 0 for axis in self.axes] + [axis + 0.5 for axis in range(len(shape))]
        return x.reshape(*followed, *local).transpose(np.argsort(places)).reshape(shape)


class Tiles(NamedTuple):
    """A tile has one index of the first axes, `extent` of the next, and all of the rest.

    `cuts` are the stripes along those first axes, and a tile has a part of each. The last tile
    along its axis starts early rather than overhang.
    """

    shape: Shape
    cuts: Shape
    extent: int

    @property
    def local(self) -> Shape:
        return tuple(size // cut for size, cut in zip(self.shape, self.cuts, strict=False))

    @property
    def grid(self) -> Shape:
        return (*self.local[:-1], -(-self.local[-1] // self.extent))

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.grid)

    @property
    def tile_shape(self) -> Shape:
        return (*self.cuts[:-1], self.cuts[-1] * self.extent, *self.shape[len(self.cuts) :])

    def assembled(self, tile: Callable[[int], np.ndarray], dtype: type) -> np.ndarray:
        """The tensor, given each tile by its number, or one value for all of it."""
        rest, every = self.shape[len(self.cuts) :], slice(None)
        split = itertools.chain(*zip(self.cuts, self.local, strict=True))
        whole: np.ndarray = np.empty((*split, *rest), dtype)
        for number, (*outer, last) in enumerate(np.ndindex(self.grid)):
            values = np.broadcast_to(tile(number), self.tile_shape)
            values = values.reshape(*self.cuts, self.extent, *rest)
            start, before = last * self.extent, [part for k in outer for part in (every, k)]
            shared = max(start + self.extent - self.local[-1], 0)
            owned = values[(*[every] * len(self.cuts), slice(shared, None))]
            whole[(*before, every, slice(start, start + self.extent))] = owned
        return whole.reshape(self.shape)


def page_shape(counts: tuple[int, ...], length: int) -> Shape:
    """Of a page with `length` values in each stripe, from format 2 on."""
    return tuple(map(math.prod, _page_axes(counts, length)))


def tile_on(page: np.ndarray, stripes: Stripes, shape: Shape) -> np.ndarray:
    """The tile of this shape that a page holds."""
    pairs = _page_axes(stripes.counts, page.size // math.prod(stripes.counts))
    split, rank = page.reshape(*itertools.chain(*pairs)), 2 * len(pairs)
    flat = split.transpose(*range(0, rank, 2), *range(1, rank, 2)).reshape(*stripes.counts, 1, -1)
    return stripes.joined(flat, shape)


def _page_axes(counts: tuple[int, ...], length: int) -> list[tuple[int, int]]:
    """For each axis of a page, its stripes and their length."""
    padded, lanes = [*counts, 1, 1][: max(len(counts), 2)], math.gcd(length, 128)
    return list(zip(padded, [length // lanes, *[1] * (len(padded) - 2), lanes], strict=True))
