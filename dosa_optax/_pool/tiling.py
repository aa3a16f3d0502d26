"""Cutting a tensor into tiles in its own axes."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp

from dosa_optax._core.numerics import Shape
from dosa_optax._layout.tensors import Tensor


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A tile has one index of each axis before `axis`, `extent` of that one, and all of the rest.

    On a sharded axis it has that much of *every* stripe, so each device patches its own shard.
    The last tile along `axis` starts early rather than overhang, and owns only what is new.

    Attributes:
      cuts: the stripes along each axis up to `axis`.
      layered: the tensor is a stack, each of whose layers has tiles of its own.
    """

    shape: Shape
    cuts: tuple[int, ...]
    extent: int
    layered: bool

    @classmethod
    def fitting(cls, tensor: Tensor, elements: int) -> "Tiling":
        """The largest tiles of at most `elements`."""
        shape = tensor.shape
        cuts = [tensor.striping.cut(axis) for axis in range(len(shape))]
        local = [size // cut for size, cut in zip(shape, cuts, strict=True)]
        room = elements // math.prod(cuts)
        axis = next(a for a in range(len(shape)) if math.prod(local[a + 1 :]) <= room)
        inner = math.prod(local[axis + 1 :])
        extent = min(room // inner, local[axis])
        # Whole fours of rows leave fewer overlaps, and are worth an eighth of a page.
        if 8 * (extent - extent % 4) * inner >= 7 * room:
            extent -= extent % 4
        layered = tensor.is_stack and cuts[0] == 1 and (axis > 0 or extent == 1)
        return cls(shape, tuple(cuts[: axis + 1]), extent, layered)

    def over(self, shape: Shape) -> "Tiling":
        """The same tiles, in one layer of the tensor or in a group of equal tensors."""
        cuts = (1,) * (len(shape) - len(self.shape)) + self.cuts
        return dataclasses.replace(self, shape=shape, cuts=cuts)

    @property
    def layers(self) -> int:
        return self.shape[0] if self.layered else 1

    @property
    def axis(self) -> int:
        return len(self.cuts) - 1

    @functools.cached_property
    def local(self) -> Shape:
        """One stripe's length along each axis up to `axis`."""
        return tuple(size // cut for size, cut in zip(self.shape, self.cuts, strict=False))

    @functools.cached_property
    def grid(self) -> Shape:
        return (*self.local[:-1], -(-self.local[-1] // self.extent))

    @property
    def tiles(self) -> int:
        return math.prod(self.grid)

    @property
    def tile_shape(self) -> Shape:
        return (*self.cuts[:-1], self.cuts[-1] * self.extent, *self.shape[self.axis + 1 :])

    @property
    def overlap(self) -> int:
        """How much the last tile along `axis` shares with the one before it."""
        return -self.local[-1] % self.extent

    def tile(self, index: jax.Array, x: jax.Array) -> jax.Array:
        """One tile, or the part of it that a broadcast array has."""
        x = self._split(x)
        *outer, last = jnp.unravel_index(index, self.grid)
        start = jnp.minimum(last * self.extent, self.local[-1] - self.extent)
        corner, sizes = [jnp.int32(0)] * x.ndim, list(x.shape)
        ends = list(itertools.accumulate(1 + (cut > 1) for cut in self.cuts))
        for end, place in zip(ends, (*outer, start), strict=True):
            corner[end - 1], sizes[end - 1] = place, 1
        sizes[ends[-1] - 1] = min(self.extent, x.shape[ends[-1] - 1])
        joined = (math.prod(sizes[a:b]) for a, b in itertools.pairwise((0, *ends)))
        return jax.lax.dynamic_slice(x, corner, sizes).reshape(*joined, *sizes[ends[-1] :])

    def owned(self, index: jax.Array) -> jax.Array | bool:
        """Which elements of a tile belong to no earlier one."""
        if not self.overlap:
            return True
        is_last = (index + 1) % self.grid[-1] == 0
        place = jnp.arange(self.cuts[-1] * self.extent) % self.extent
        after = len(self.shape) - self.axis - 1
        return (place >= self.overlap * is_last).reshape(*[1] * self.axis, -1, *[1] * after)

    def cut_up(self, x: jax.Array) -> jax.Array:
        """All the tiles of a tensor, as `[tiles, *tile_shape]`."""
        axis, rest = self.axis, self.shape[self.axis + 1 :]
        rows = x.reshape(*itertools.chain(*zip(self.cuts, self.local, strict=True)), *rest)
        place = jnp.arange(self.local[-1] + self.overlap, dtype=jnp.int32)
        tiles = self._rows(rows, place - self.overlap * (place >= len(place) - self.extent))
        if max(self.cuts) > 1:
            tiles = tiles.reshape(*rows.shape[: 2 * axis + 1], self.grid[-1], self.extent, *rest)
            tiles = jnp.moveaxis(tiles, range(1, 2 * axis + 2, 2), range(axis + 1))
        return tiles.reshape(self.tiles, *self.tile_shape)

    def assemble(self, tiles: jax.Array) -> jax.Array:
        """The inverse of `cut_up`."""
        axis, last, rest = self.axis, self.local[-1], self.shape[self.axis + 1 :]
        if max(self.cuts) > 1:
            tiles = tiles.reshape(*self.grid, *self.cuts, self.extent, *rest)
            tiles = jnp.moveaxis(tiles, range(axis + 1), range(1, 2 * axis + 2, 2))
        pairs = list(itertools.chain(*zip(self.cuts, self.local, strict=True)))
        rows = tiles.reshape(*pairs[:-1], last + self.overlap, *rest)
        return self._rows(rows, self._places()).reshape(self.shape)

    def _places(self) -> jax.Array:
        """Where each index of `axis` lies, in its tiles put end to end."""
        last = self.local[-1]
        place = jnp.arange(last, dtype=jnp.int32)
        return place + self.overlap * (place >= last - last % self.extent)

    def _rows(self, x: jax.Array, places: jax.Array) -> jax.Array:
        index = (*[slice(None)] * (2 * self.axis + 1), places)
        return x.at[index].get(mode="promise_in_bounds") if self.overlap else x

    def spread(self, per_tile: jax.Array) -> jax.Array:
        """Gives each element its tile's value, in a shape that broadcasts to the tensor's."""
        repeated = jnp.repeat(per_tile.reshape(self.grid), self.extent, axis=-1)
        values = jnp.tile(repeated[..., : self.local[-1]], self.cuts)
        return values.reshape(values.shape + (1,) * (len(self.shape) - values.ndim))

    def _split(self, x: jax.Array) -> jax.Array:
        """Makes each sharded axis up to `axis` two: the stripe, and the place within it."""
        groups = [
            (size,) if cut == 1 else (1, 1) if size == 1 else (cut, size // cut)
            for size, cut in zip(x.shape, self.cuts, strict=False)
        ]
        return x.reshape(*itertools.chain(*groups), *x.shape[len(groups) :])
