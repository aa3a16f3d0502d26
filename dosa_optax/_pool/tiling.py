"""Cutting a tensor into tiles in its own axes, and reaching a few tiles at a time."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from dosa_optax._state.specs import Spec
from dosa_optax._step.matrix import Matrix


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A tile has one index of each axis before `axis`, `extent` of that one, and all of the rest.

    On a sharded axis it has that much of *every* stripe, so each device patches its own shard.
    The last tile along `axis` starts early rather than overhang, and owns only what is new.

    Attributes:
      shape: the tensor's shape, in which the axes `joined` count as one.
      cuts: the stripes along each axis up to `axis`.
      layers: the layers of a stack that have tiles of their own; otherwise 1.
      joined: the lengths of some neighbouring axes, from `joined_at` on.
    """

    shape: tuple[int, ...]
    cuts: tuple[int, ...]
    extent: int
    layers: int
    joined: tuple[int, ...] = ()
    joined_at: int = 0

    @classmethod
    def joining_rows(cls, matrix: Matrix, elements: int) -> "Tiling":
        """For an unsharded tensor. Small kernels would waste most of a tile on each position."""
        shape, stacked, rows = (
            matrix.shape,
            matrix.stacked,
            matrix.shape[matrix.stacked : matrix.split],
        )
        plain = cls.fitting(shape, [1] * len(shape), stacked, elements)
        view = (*shape[:stacked], matrix.rows, *shape[matrix.split :])
        joined = cls.fitting(view, [1] * len(view), stacked, elements)
        if 16 * joined.tiles >= 15 * plain.tiles or stacked != (joined.layers > 1):
            return plain
        return dataclasses.replace(joined, joined=rows, joined_at=int(stacked))

    @classmethod
    def fitting(
        cls, shape: tuple[int, ...], cuts: Sequence[int], stacked: bool, elements: int
    ) -> "Tiling":
        """The largest tiles of at most `elements`. `cuts` has an entry for every axis."""
        local = [size // cut for size, cut in zip(shape, cuts, strict=True)]
        room = elements // math.prod(cuts)
        axis = next(a for a in range(len(shape)) if math.prod(local[a + 1 :]) <= room)
        inner = math.prod(local[axis + 1 :])
        extent = min(room // inner, local[axis])
        # Format 1 counted rows in fours, and its blocks carry over whole where tiles equal them.
        if 8 * (extent - extent % 4) * inner >= 7 * room:
            extent -= extent % 4
        layered = stacked and cuts[0] == 1 and (axis > 0 or extent == 1)
        return cls(shape, tuple(cuts[: axis + 1]), extent, shape[0] if layered else 1)

    def at(self, layer: jax.Array | None, first_tile: jax.Array) -> tuple["Tiling", jax.Array]:
        """The tiling of one layer and the number of its first tile, or for None the whole's."""
        if layer is None:
            return self, first_tile
        one = dataclasses.replace(self, shape=(1, *self.shape[1:]), layers=1)
        return one, first_tile + (layer * one.tiles).astype(jnp.int32)

    @property
    def axis(self) -> int:
        return len(self.cuts) - 1

    @functools.cached_property
    def local(self) -> tuple[int, ...]:
        """One stripe's length along each axis up to `axis`."""
        return tuple(size // cut for size, cut in zip(self.shape, self.cuts, strict=False))

    @functools.cached_property
    def grid(self) -> tuple[int, ...]:
        return (*self.local[:-1], -(-self.local[-1] // self.extent))

    @property
    def tiles(self) -> int:
        return math.prod(self.grid)

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return (*self.cuts[:-1], self.cuts[-1] * self.extent, *self.shape[self.axis + 1 :])

    def spread(self, per_tile: jax.Array) -> jax.Array:
        """Gives each element its tile's value, in a shape that broadcasts to the tensor's."""
        repeated = jnp.repeat(per_tile.reshape(self.grid), self.extent, axis=-1)
        values = jnp.tile(repeated[..., : self.local[-1]], self.cuts)
        shape, at = values.shape + (1,) * (len(self.shape) - values.ndim), self.joined_at
        return values.reshape(*shape[:at], *self.joined, *shape[at + bool(self.joined) :])

    def split(self, x: jax.Array) -> jax.Array:
        """Makes each sharded axis up to `axis` two: the stripe, and the place within it."""
        if self.joined:
            x = jax.lax.collapse(x, self.joined_at, self.joined_at + len(self.joined))
        groups = [
            (size,) if cut == 1 else (1, 1) if size == 1 else (cut, size // cut)
            for size, cut in zip(x.shape, self.cuts, strict=False)
        ]
        return x.reshape(*itertools.chain(*groups), *x.shape[len(groups) :])

    def split_spec(self, spec: Spec) -> Spec:
        """A sharded tensor's spec, after `split`."""
        groups = [(axes, *[()] * (cut > 1)) for axes, cut in zip(spec, self.cuts, strict=False)]
        return *itertools.chain(*groups), *spec[len(groups) :]


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Some tiles of one tensor, as arrays `[len(indices), *tile_shape]`.

    It reads any array that broadcasts to the tensor, after `Tiling.split`. One tile is a slice,
    which suits a TPU and a CPU. Several are gathered row by row, which takes fewer kernels on a
    GPU, and which XLA can partition however the tensor is sharded. An index past the last tile
    reads something arbitrary and writes nothing.
    """

    tiling: Tiling
    indices: jax.Array
    sliced: bool

    @property
    def _places(self) -> tuple[list[jax.Array], jax.Array, jax.Array]:
        """The indices before `axis`; then `[tiles, extent]` indices along it, and which are new."""
        tiling = self.tiling
        *outer, last = jnp.unravel_index(self.indices, tiling.grid)
        nominal = last[:, None] * tiling.extent
        start = jnp.minimum(nominal, tiling.local[-1] - tiling.extent)
        rows = start + jnp.arange(tiling.extent, dtype=jnp.int32)[None]
        return outer, rows, (rows >= nominal) & (self.indices < tiling.tiles)[:, None]

    @property
    def owned(self) -> jax.Array:
        """Which elements belong to these tiles, in a shape that broadcasts to theirs."""
        tiling = self.tiling
        owned = jnp.tile(self._places[2], (1, tiling.cuts[-1]))
        after = len(tiling.shape) - len(tiling.cuts)
        return owned.reshape(len(owned), *[1] * tiling.axis, -1, *[1] * after)

    def take(self, x: jax.Array) -> jax.Array:
        sizes, along = self._window(x), self._along
        if self.sliced:
            sizes[along] = min(self.tiling.extent, x.shape[along])
            taken = jax.lax.dynamic_slice(x, self._corner(x), sizes)[None]
        else:
            numbers = jax.lax.GatherDimensionNumbers(self._kept(x), (along,), self._indexed)
            taken = jax.lax.gather(x, self._index_vectors(x), numbers, sizes, mode="clip")
        spans = itertools.pairwise((1, *(axis + 2 for axis in self._indexed)))
        joined = (math.prod(taken.shape[start:end]) for start, end in spans)
        return taken.reshape(len(taken), *joined, *taken.shape[along + 2 :])

    def merged(self, values: jax.Array, before: jax.Array) -> jax.Array:
        """What to `put`: a slice also writes elements that it does not own, so they are kept."""
        overlaps = self.sliced and self.tiling.local[-1] % self.tiling.extent
        return jnp.where(self.owned, values, before) if overlaps else values

    def put(self, x: jax.Array, values: jax.Array) -> jax.Array:
        """Writes into a whole split tensor."""
        sizes, along = self._window(x), self._along
        sizes[along] = self.tiling.extent
        if self.sliced:
            return jax.lax.dynamic_update_slice(x, values.reshape(sizes), self._corner(x))
        owned = self._places[2][..., None]
        vectors = jnp.where(owned, self._index_vectors(x), jnp.iinfo(jnp.int32).max // 2)
        numbers = jax.lax.ScatterDimensionNumbers(self._kept(x), (along,), self._indexed)
        values = values.reshape(len(values), *sizes)
        return jax.lax.scatter(x, vectors, values, numbers, unique_indices=True, mode="drop")

    @property
    def _along(self) -> int:
        return self._indexed[-1]

    @property
    def _indexed(self) -> tuple[int, ...]:
        """The axes of a split tensor that give a place within a stripe."""
        ends = itertools.accumulate(1 + (cut > 1) for cut in self.tiling.cuts)
        return tuple(end - 1 for end in ends)

    def _window(self, x: jax.Array) -> list[int]:
        return [1 if axis in self._indexed else size for axis, size in enumerate(x.shape)]

    def _kept(self, x: jax.Array) -> tuple[int, ...]:
        return tuple(axis + 1 for axis in range(x.ndim) if axis != self._along)

    def _corner(self, x: jax.Array) -> list[jax.Array]:
        outer, rows, _ = self._places
        corner = [jnp.int32(0)] * x.ndim
        for axis, index in zip(self._indexed, (*outer, rows[:, 0]), strict=True):
            corner[axis] = index[0]
        return corner

    def _index_vectors(self, x: jax.Array) -> jax.Array:
        outer, rows, _ = self._places
        rows = rows[:, : x.shape[self._along]]
        return jnp.stack(jnp.broadcast_arrays(*(index[:, None] for index in outer), rows), -1)
