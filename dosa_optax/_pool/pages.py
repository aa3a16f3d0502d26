"""One fixed pool of equal pages, and the ledger that says which tile holds which."""

import collections
import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._core.numerics import Shape, pad_axis
from dosa_optax._layout.blueprint import Slot
from dosa_optax._layout.matrix import SMALL
from dosa_optax._layout.placement import held_to
from dosa_optax._layout.sharding import Spec
from dosa_optax._layout.striping import Striping
from dosa_optax._layout.tensors import Layout

_LANES = 128
# A page's size is counted in elements of a tile.
_FEWEST_TILES, _MOST_TILES = 64, 1024
_SMALLEST_PAGE, _USUAL_PAGE = 2**7, 2**18


class Ledger(NamedTuple):
    """For each tile: its page, counted from 1, or 0; and the updates that its `v` has seen."""

    pages: jax.Array
    age: jax.Array

    def reassigned(self, held: jax.Array, capacity: int) -> "Ledger":
        """With a page for each tile that is to be `held`, and no other. Kept pages stay put."""
        kept = self.pages * held
        is_taken = jnp.zeros(capacity + 1, bool).at[kept].set(True).at[0].set(True)
        free, is_new = jnp.argsort(is_taken, stable=True), held & (kept == 0)
        fresh = free[jnp.cumsum(is_new) - 1].astype(jnp.int32)
        return Ledger(jnp.where(is_new, fresh, kept), self.age * held)


def page_length(layout: Layout) -> int:
    """The values in each stripe of a page.

    A page is small enough to divide a budget finely, and large enough that a tile is real work. It
    holds a multiple of four of the rows that cover the most parameters.
    """
    parameters, stripes = layout.parameters, math.prod(layout.stripes)
    size = max(min(parameters // _FEWEST_TILES, _USUAL_PAGE), parameters // _MOST_TILES, SMALL)
    length = 2 ** (max(size // stripes, _SMALLEST_PAGE).bit_length() - 1)

    covered: collections.Counter[int] = collections.Counter()
    for tensor in layout.compressed:
        rank, matrix = len(tensor.shape), tensor.matrix
        shared_by = math.prod(tensor.striping.cut(axis % rank) for axis in matrix.column_axes)
        covered[4 * matrix.columns // shared_by] += tensor.size
    common = 1
    for rows, _ in sorted(covered.items(), key=lambda item: (-item[1], item[0])):
        if math.lcm(common, rows) <= length:
            common = math.lcm(common, rows)
    return length // common * common


def pool_slot(layout: Layout, pages: int, length: int, nbytes: int) -> Slot:
    """`[pages, ...]`, with an axis for each set of stripes; at least two, for a TPU to tile.

    It holds the bits of floats, which a CPU would widen to move them.
    """
    stripes, inner = _page_factors(layout.stripes, length)
    shape = (pages, *(a * b for a, b in zip(stripes, inner, strict=True)))
    return Slot(shape, f"uint{8 * nbytes}", ((), *layout.stripe_axes), divisible=1)


def encode(v: jax.Array, dtype: jnp.dtype, words: jax.Array) -> jax.Array:
    """The bits of `v` in float32, or in bfloat16 with `words` for noise to round by."""
    bits = jax.lax.bitcast_convert_type(v, jnp.uint32)
    return bits if dtype == jnp.uint32 else ((bits + (words >> 16)) >> 16).astype(dtype)


def decode(bits: jax.Array) -> jax.Array:
    wide = bits if bits.dtype == jnp.uint32 else bits.astype(jnp.uint32) << 16
    return jax.lax.bitcast_convert_type(wide, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Pages:
    """Moves one tensor's tiles, `[count, *tile_shape]`, to and from the pool.

    A stripe of a tile goes to the same stripe of its page, and so stays on its device. `spec`
    is the pool's and `tensor_spec` the tensor's, if XLA must be held to them.
    """

    tile_shape: Shape
    stripes: tuple[int, ...]
    sharded_axes: tuple[int | None, ...]
    page_length: int
    spec: Spec | None = None
    tensor_spec: Spec | None = None

    def like_tensor(self, tiles: jax.Array) -> jax.Array:
        """`[count, *tile_shape]`, from any shape with those elements."""
        spec = None if self.tensor_spec is None else ((), *self.tensor_spec)
        return held_to(tiles.reshape(-1, *self.tile_shape), spec)

    def read(self, pool: jax.Array, pages: jax.Array) -> jax.Array:
        """A tile without a page reads the first, which stays in the cache."""
        taken = pool.at[pages - 1].get(mode="clip", wrap_negative_indices=False)
        return self.like_tensor(self._from_pages(taken))

    def write(self, pool: jax.Array, pages: jax.Array, tiles: jax.Array) -> jax.Array:
        """Skips the tiles without a page."""
        contents = self._to_pages(tiles.reshape(-1, *self.tile_shape))
        places = pool.at[pages - 1]
        return places.set(contents, mode="drop", unique_indices=True, wrap_negative_indices=False)

    def write_one(self, pool: jax.Array, page: jax.Array, tile: jax.Array) -> jax.Array:
        contents = self._to_pages(tile.reshape(1, *self.tile_shape))
        return jax.lax.dynamic_update_slice_in_dim(pool, contents, page - 1, 0)

    def _striping(self, count: int) -> Striping:
        axes = tuple(None if axis is None else axis + 1 for axis in self.sharded_axes)
        return Striping((count, *self.tile_shape), self.stripes, axes, count)

    def _interleaving(self) -> tuple[list[int], list[int], list[int]]:
        """The order that takes `[*stripes, count, *inner]` to a page's axes."""
        stripes, inner = _page_factors(self.stripes, self.page_length)
        rank = len(stripes)
        return stripes, inner, [rank, *(a for k in range(rank) for a in (k, rank + 1 + k))]

    def _to_pages(self, tiles: jax.Array) -> jax.Array:
        (stripes, inner, order), count = self._interleaving(), len(tiles)
        flat = self._striping(count).to_stripes(tiles)
        # A TPU pads whole rows of a page far faster than it pads a flat array.
        run = math.gcd(flat.shape[-1], _LANES, self.page_length)
        runs = pad_axis(flat.reshape(*flat.shape[:-1], -1, run), -2, self.page_length // run)
        pages = runs.reshape(*stripes, count, *inner).transpose(order)
        pages = pages.reshape(count, *(a * b for a, b in zip(stripes, inner, strict=True)))
        return held_to(pages, self.spec)

    def _from_pages(self, pages: jax.Array) -> jax.Array:
        (stripes, inner, order), count = self._interleaving(), len(pages)
        sizes, striping = (*stripes, count, *inner), self._striping(count)
        split = held_to(pages, self.spec).reshape([sizes[axis] for axis in order])
        run = math.gcd(striping.length, _LANES, self.page_length)
        runs = jnp.moveaxis(split, range(len(order)), order).reshape(*self.stripes, count, -1, run)
        used = runs[..., : striping.length // run, :]
        return striping.from_stripes(used.reshape(*self.stripes, count, -1))


def _page_factors(stripes: tuple[int, ...], length: int) -> tuple[list[int], list[int]]:
    """The stripes along each axis of a page, and the length of each."""
    padded, lanes = [*stripes, 1, 1][: max(len(stripes), 2)], math.gcd(length, _LANES)
    return padded, [length // lanes, *[1] * (len(padded) - 2), lanes]
