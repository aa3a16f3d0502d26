"""The moments that the pool holds of one tensor, read as if they were dense arrays."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from dosa_optax._pool import tiers
from dosa_optax._pool.pages import Pages
from dosa_optax._pool.tiers import MOMENTUM, Tier, V
from dosa_optax._pool.tiling import Tiling
from dosa_optax._step import rule


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Holdings:
    """The pool's words, and this tensor's rows of the tables in `Ledger` and `Table`.

    A tile without a moment reads the first page, which stays in the cache, and is masked.
    """

    words: jax.Array
    pages: jax.Array
    tier: jax.Array
    decay: jax.Array | None
    peaks: jax.Array | None
    tiling: Tiling = dataclasses.field(metadata={"static": True})
    mover: Pages = dataclasses.field(metadata={"static": True})
    tiers: tuple[Tier, ...] = dataclasses.field(metadata={"static": True})
    nesterov: bool = dataclasses.field(default=False, metadata={"static": True})

    def has_v(self) -> jax.Array | None:
        return self._has(V)

    def has_momentum(self) -> jax.Array | None:
        return self._has(MOMENTUM)

    def v(self) -> jax.Array:
        return self.read(V)

    def averaged(self, clipped: jax.Array) -> jax.Array:
        momentum = self.read(MOMENTUM)
        if not self.nesterov or self.decay is None:
            return momentum
        return rule.average(momentum, clipped, self.tiling.spread(self.decay[:, MOMENTUM]))

    def read(self, moment: int, at_most: int = 4) -> jax.Array:
        """Of the tiles that hold it in at most so many bytes a value."""
        widths = [each for each in self._widths(moment) if each <= at_most]
        pages = self.pages[:, moment, : max(widths) // self.words.dtype.itemsize]
        return tiers.decode(
            [self._plane(column) for column in pages.T],
            self.tiling.spread(self.tier[:, moment]) if len(widths) > 1 else widths[0],
            self.tiling.spread(self.peaks) if self.peaks is not None and 1 in widths else None,
        )

    def _plane(self, pages: jax.Array) -> jax.Array:
        def by_tile() -> jax.Array:
            return self.tiling.assemble(*self.mover.read(self.words, pages[:, None]))

        if self.mover.stripes:
            return by_tile()
        flat = self.words.reshape(len(self.words), -1)
        # A CPU vectorises a gather of rows, and not one of tiles.
        by_row = functools.partial(self.tiling.assemble_rows, flat, jnp.maximum(pages - 1, 0))
        return jax.lax.platform_dependent(cpu=by_row, default=by_tile)

    def _has(self, moment: int) -> jax.Array | None:
        return self.tiling.spread(self.tier[:, moment] > 0) if self._widths(moment) else None

    def _widths(self, moment: int) -> list[int]:
        return [tier.nbytes for tier in self.tiers if tier.moment == moment]
