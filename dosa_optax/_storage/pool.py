"""One fixed pool of equal pages, its page table, and reading moments back from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._maths import words
from dosa_optax._maths.numerics import lift
from dosa_optax._maths.words import QUARTERS
from dosa_optax._storage.blueprint import Slot, striped
from dosa_optax._storage.layout import Layout

UNOWNED = -1


class Ledger(NamedTuple):
    """What each block holds.

    Attributes:
      pages: `[blocks, 2, 4]`: the pages of `v`, then of momentum, or `UNOWNED`. Exact `v` has
        four; momentum has one for each byte of its format.
      age: `[blocks, 2]`: updates that each moment has seen.
      peak: `[*stripes, blocks]`: the largest momentum, which scales int8.
      energy: `[blocks]`: the squared norm of the block's last update, for clipping. With
        sketches in use it is kept up only for blocks that hold pages.
    """

    pages: jax.Array
    age: jax.Array
    peak: jax.Array
    energy: jax.Array

    @property
    def held(self) -> jax.Array:
        """`[blocks, 2]` page counts, which are also bytes per parameter."""
        return jnp.sum(self.pages != UNOWNED, axis=-1, dtype=jnp.int32)

    def window(self, start: int | jax.Array, count: int) -> "Ledger":
        """The entries of `count` blocks."""
        return Ledger(
            *(
                jax.lax.dynamic_slice_in_dim(field, start, count, axis)
                for field, axis in zip(self, (0, 0, -1, 0), strict=True)
            )
        )


class Moments(NamedTuple):
    """Pooled moments, element by element. One exists where its age is positive."""

    v_age: jax.Array
    v: jax.Array
    momentum_age: jax.Array
    momentum: jax.Array


def pool_slot(layout: Layout, pages: int) -> Slot:
    return striped(layout, pages, layout.page_words, dtype=jnp.uint32)


def ledger_slots(layout: Layout, pinned: np.ndarray) -> Ledger:
    """The ledger at the start, when only the `[blocks, 2]` pinned page counts are held."""
    blocks = len(pinned)
    wanted = np.arange(QUARTERS) < pinned[..., None]
    pages = np.where(wanted, np.cumsum(wanted).reshape(wanted.shape) - 1, UNOWNED)
    slots = (
        Slot(pages.shape, jnp.int32, fill=pages.astype(np.int32)),
        Slot((blocks, 2), jnp.int32),
        striped(layout, blocks),
        Slot((blocks,)),
    )
    return Ledger._make(slots)


def reassign(ledger: Ledger, wanted_counts: jax.Array, capacity: int) -> Ledger:
    """Frees and assigns pages so that each block holds `wanted_counts`. Kept pages stay put."""
    wanted = jnp.arange(QUARTERS)[None, None] < wanted_counts[..., None]
    kept = wanted & (ledger.pages != UNOWNED)
    in_use = jnp.zeros(capacity, bool).at[jnp.where(kept, ledger.pages, capacity)]
    free_first = jnp.argsort(in_use.set(True, mode="drop"), stable=True).astype(jnp.int32)
    place_in_queue = jnp.cumsum(wanted & ~kept).reshape(wanted.shape) - 1
    fresh = jnp.where(wanted, free_first[place_in_queue], UNOWNED)
    # A wider format reads its old pages once more. A narrower one has lost some, and restarts.
    survives = wanted_counts >= ledger.held
    return ledger._replace(pages=jnp.where(kept, ledger.pages, fresh), age=ledger.age * survives)


def read_v(pool: jax.Array, ledger: Ledger, span: int) -> jax.Array:
    """`[*stripes, blocks, 4, span]`; arbitrary for blocks without `v`."""
    return words.as_floats(_gather(pool, ledger.pages[:, 0], span))


def read_momentum(pool: jax.Array, ledger: Ledger, span: int) -> jax.Array:
    """`[*stripes, blocks, 4, span]`; arbitrary for blocks without momentum."""
    size = ledger.held[:, 1]
    pages = jnp.take_along_axis(ledger.pages[:, 1], words.page_of_quarter(size), axis=1)
    return words.unpack(_gather(pool, pages, span), size, ledger.peak)


def read(pool: jax.Array, ledger: Ledger, span: int) -> Moments:
    """The moments of a window of the ledger. XLA fuses this into whatever reads them."""
    v = read_v(pool, ledger, span)
    age_v, age_momentum = (spread(ledger.age[:, moment], v.shape) for moment in (0, 1))
    return Moments(age_v, v, age_momentum, read_momentum(pool, ledger, span))


def spread(per_block: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Gives every element of `[*stripes, blocks, 4, span]` the value of its block."""
    return jnp.broadcast_to(lift(per_block[:, None, None], len(shape)), shape)


def write(pool: jax.Array, pages: jax.Array, contents: jax.Array) -> jax.Array:
    """Stores `[*stripes, *pages.shape, page_words]`, skipping unowned pages."""
    pages = jnp.where(pages == UNOWNED, pool.shape[-2], pages)
    return pool.at[..., pages, :].set(contents, mode="drop")


def _gather(pool: jax.Array, pages: jax.Array, span: int) -> jax.Array:
    rank = pool.ndim - 2
    dimensions = jax.lax.GatherDimensionNumbers(
        offset_dims=(*range(rank), rank + pages.ndim),
        collapsed_slice_dims=(rank,),
        start_index_map=(rank,),
    )
    sizes = (*pool.shape[:rank], 1, span)
    indices = jnp.maximum(pages, 0)[..., None]
    return jax.lax.gather(pool, indices, dimensions, sizes, mode="promise_in_bounds")
