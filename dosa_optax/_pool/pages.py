"""One fixed pool of equal pages, and the ledger that says which tile holds which."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._pool import tiers
from dosa_optax._pool.tiers import Tier
from dosa_optax._state.blueprint import Slot
from dosa_optax._state.layout import Layout
from dosa_optax._state.placement import held_to
from dosa_optax._state.specs import Spec
from dosa_optax._state.striping import Striping
from dosa_optax._step import sums
from dosa_optax._step.numerics import lift, pad_axis

_LANES = 128


class Ledger(NamedTuple):
    """What each tile holds. The second axis is the moment: `v`, then momentum.

    Attributes:
      pages: `[tiles, 2, planes]`: the page of each plane, counted from 1; 0 for none.
      age: `[tiles, 2]`: the updates that the moment has seen.
      written: `[tiles, 2]`: the bytes a value in which it was last stored; 0 if it is new.
      peak: `[tiles]`: the largest momentum, which scales int8. None without that tier.
    """

    pages: jax.Array
    age: jax.Array
    written: jax.Array
    peak: jax.Array | None

    @property
    def planes(self) -> jax.Array:
        """`[tiles, 2]`: the pages held."""
        return jnp.sum(self.pages > 0, axis=-1, dtype=jnp.int32)

    def without(self, moment: int) -> "Ledger":
        """With that moment's pages freed."""
        pages, age, written = (
            x * (jax.lax.broadcasted_iota(jnp.int8, x.shape, 1) != moment) for x in self[:3]
        )
        return Ledger(pages, age, written, self.peak)


class Pool(NamedTuple):
    """What tensors write in turn: the pages, and `Ledger.peak`."""

    words: jax.Array
    peaks: jax.Array | None


class Queue(NamedTuple):
    """The marked indices in order, and for each index and the end, how many lie before it."""

    members: jax.Array
    ahead: jax.Array

    @classmethod
    def of(cls, marked: jax.Array) -> "Queue":
        ahead = sums.sums_before(marked)
        indices = jnp.arange(len(marked), dtype=jnp.int32)
        places = jnp.where(marked, ahead[:-1], len(marked))
        return cls(jnp.zeros_like(indices).at[places].set(indices, mode="drop"), ahead)


def plane_bytes(offered: tuple[Tier, ...]) -> int:
    """The widest plane that every tier is made of."""
    return min(tier.nbytes for tier in offered)


def pool_slot(layout: Layout, pages: int, offered: tuple[Tier, ...]) -> Slot:
    """`[pages, ...]`, with an axis for each set of stripes; at least two, for a TPU to tile."""
    stripes, inner = _page_factors(layout.stripes, layout.page_length)
    shape = (pages, *(a * b for a, b in zip(stripes, inner, strict=True)))
    return Slot(shape, f"uint{8 * plane_bytes(offered)}", ((), *layout.stripe_axes), divisible=1)


def ledger_slots(tiles: int, offered: tuple[Tier, ...]) -> Ledger:
    planes = max(tier.nbytes for tier in offered) // plane_bytes(offered)
    peak = Slot((tiles,)) if tiers.TIERS["int8"] in offered else None
    per_moment = (Slot((tiles, 2), dtype) for dtype in (jnp.int32, jnp.int8))
    return Ledger._make([Slot((tiles, 2, planes), jnp.int32), *per_moment, peak])


def reassign(ledger: Ledger, planes: jax.Array, capacity: int) -> Ledger:
    """Frees and assigns pages so that each tile holds `planes`. Kept pages stay put."""
    wanted = jnp.arange(ledger.pages.shape[-1])[None, None] < planes[..., None]
    kept = ledger.pages * wanted
    free = jnp.ones(capacity + 1, bool).at[kept].set(False).at[0].set(False)
    new = wanted & (kept == 0)
    fresh = Queue.of(free).members[Queue.of(new.ravel()).ahead[:-1]].reshape(new.shape)
    # A wider format reads its old pages once more. A narrower one has lost some, and restarts.
    survives = planes >= ledger.planes
    return ledger._replace(
        pages=jnp.where(new, fresh, kept),
        age=ledger.age * survives,
        written=ledger.written * survives,
    )


@dataclasses.dataclass(frozen=True)
class Pages:
    """Moves one tensor's tiles, `[count, *tile_shape]`, to and from the pool.

    A stripe of a tile goes to the same stripe of its page, and so stays on its device. `spec`
    is the pool's and `tensor_spec` the tensor's, if XLA must be held to them.
    """

    tile_shape: tuple[int, ...]
    stripes: tuple[int, ...]
    sharded_axes: tuple[int | None, ...]
    page_length: int
    spec: Spec | None = None
    tensor_spec: Spec | None = None

    def like_tensor(self, tiles: jax.Array) -> jax.Array:
        return held_to(tiles, None if self.tensor_spec is None else ((), *self.tensor_spec))

    def read(self, pool: jax.Array, pages: jax.Array) -> list[jax.Array]:
        """The planes on `[count, planes]` pages."""
        taken = (
            pool.at[column - 1].get(mode="clip", wrap_negative_indices=False) for column in pages.T
        )
        return [self.like_tensor(self._from_pages(each)) for each in taken]

    def write(
        self, pool: jax.Array, pages: jax.Array, planes: list[jax.Array], skipping: bool
    ) -> jax.Array:
        """With `skipping` it takes any number of tiles and skips page 0; without, just one."""
        for column, plane in zip(pages.T, map(self._to_pages, planes), strict=True):
            if skipping:
                target = pool.at[column - 1]
                pool = target.set(
                    plane, mode="drop", unique_indices=True, wrap_negative_indices=False
                )
            else:
                pool = jax.lax.dynamic_update_slice_in_dim(pool, plane, column[0] - 1, 0)
        return pool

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


def per_tile(values: jax.Array, rank: int) -> jax.Array:
    """`[count]` values in a shape that broadcasts to tiles of this rank."""
    return lift(values, rank).T


def _page_factors(stripes: tuple[int, ...], length: int) -> tuple[list[int], list[int]]:
    """The stripes along each axis of a page, and the length of each."""
    padded, lanes = [*stripes, 1, 1][: max(len(stripes), 2)], math.gcd(length, _LANES)
    return padded, [length // lanes, *[1] * (len(padded) - 2), lanes]
