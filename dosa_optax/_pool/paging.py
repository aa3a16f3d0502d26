"""Stepping the moments of one tensor's promoted tiles, in their pages.

The gradient is only read. The dense pass then finds the new moments through `Holdings`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp

from dosa_optax._pool import tiers
from dosa_optax._pool.holdings import Holdings
from dosa_optax._pool.pages import Ledger, Pages, Pool, Queue
from dosa_optax._pool.probes import View
from dosa_optax._pool.sampling import sample
from dosa_optax._pool.tiers import MOMENTUM, Tier, V
from dosa_optax._pool.tiling import Tiling
from dosa_optax._step import hashing, rule, xla
from dosa_optax._step.direction import Direction, Source
from dosa_optax._step.layers import Layer, Tree
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.numerics import mix, ratio
from dosa_optax._step.scalars import Scalars

_TOO_LARGE_TO_KEEP = 2**28


class Table(NamedTuple):
    """What the pool's tensors read in one update. Only the first differs between them.

    Attributes:
      tier: `[tiles, 2]`: the bytes a value that each tile holds of each moment.
      decay: `[tiles, 2]`: of those moments.
      queue: the tiles at the first tier, then those at the second, and so on.
    """

    first_tile: jax.Array
    ledger: Ledger
    tier: jax.Array
    decay: jax.Array
    queue: Queue
    seed: jax.Array


class Progress(NamedTuple):
    """The pool, and the fields of `Direction` that a tile's `v` changes."""

    pool: Pool
    mean_square: jax.Array
    from_pool: jax.Array


@dataclasses.dataclass(frozen=True)
class Paging:
    """What is static about a tensor's pages.

    Attributes:
      sliceable: whether a tile's slice is known to be local to each device.
      probes: how many each layer has, and `seed` where they lie.
    """

    matrix: Matrix
    tiling: Tiling
    pages: Pages
    tiers: tuple[Tier, ...]
    sliceable: bool
    nesterov: bool
    probes: int
    seed: int

    def advance(
        self, layer: Layer, direction: Direction, scalars: Scalars, table: Table, pool: Pool
    ) -> tuple[Direction, tuple[jax.Array, ...], Pool]:
        """Steps all the `v` first, since the clip and the momentum follow it."""
        # Reverse mode cannot enter a loop of unknown length.
        still, scalars, table, pool = jax.lax.stop_gradient((direction, scalars, table, pool))
        probes = self.sample(layer, table, still.source)
        if still.source.grad.size > _TOO_LARGE_TO_KEEP:
            # XLA would put the probes off, to share a launch, and keep the gradient until then.
            probes, direction = jax.lax.optimization_barrier((probes, direction))
            still = jax.lax.stop_gradient(direction)
        whole, (own, table) = table.first_tile.astype(jnp.uint32), self._at(layer, table)
        progress = Progress(pool, still.mean_square, jnp.zeros_like(still.mean_square))
        for tier in own.tiers:
            source = xla.read_again(still.source, progress.mean_square)
            noise = hashing.Noise(table.seed, layer, hashing.salt(2 * whole + tier.moment))
            visit = _Visit(own, tier, source, scalars, table, noise)
            progress = xla.over_tiles(
                functools.partial(visit.one_by_one, progress),
                functools.partial(visit.all_at_once, progress),
                self.sliceable,
                wide=any(each.nbytes > 2 for each in self.tiers),
            )
        change = ratio(jnp.maximum(progress.mean_square, 0.0), still.mean_square)
        direction = dataclasses.replace(
            direction,
            energy=direction.energy * change,
            mean_square=direction.mean_square * change,
            promoted=own.holdings(None, table, progress.pool),
            from_pool=progress.from_pool,
        )
        return direction, probes, progress.pool

    def holdings(self, layer: Layer, table: Table, pool: Pool) -> Holdings:
        own, table = self._at(layer, table)
        arrays = table.ledger.pages, table.tier, table.decay, pool.peaks
        pages, tier, decay, peaks = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, table.first_tile, own.tiling.tiles), arrays
        )
        return Holdings(
            pool.words, pages, tier, decay, peaks, own.tiling, own.pages, own.tiers, own.nesterov
        )

    def sample(self, layer: Layer, table: Table, source: Source) -> tuple[jax.Array, ...]:
        """The gradient and the anchor's root at the probes."""
        if not self.probes:
            return ()
        shape, layers = self.matrix.shape, self.tiling.layers
        part = sample(shape, layers, self.probes, (self.seed, table.first_tile), source, layer)
        return part.clean, part.root

    def _at(self, layer: Layer, table: Table) -> tuple["Paging", Table]:
        tiling, first_tile = self.tiling.at(layer, table.first_tile)
        own = dataclasses.replace(self, matrix=self.matrix.at(layer), tiling=tiling)
        return own, table._replace(first_tile=first_tile)


@dataclasses.dataclass(frozen=True)
class _Visit:
    """One tier of one tensor, in two forms that give the same result."""

    paging: Paging
    tier: Tier
    source: Source
    scalars: Scalars
    table: Table
    noise: hashing.Noise

    def all_at_once(self, progress: Progress) -> Progress:
        """Steps every element as if it were held, and writes only the tiles that are."""
        paging, tiling, moment = self.paging, self.paging.tiling, self.tier.moment
        (words, peaks), mean_square, _ = progress
        first, held = self.table.first_tile, paging.holdings(None, self.table, progress.pool)

        def of_tiles(x: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, first, tiling.tiles)

        at_tier = held.tier[:, moment] == self.tier.nbytes
        before = dataclasses.replace(held, tier=of_tiles(self.table.ledger.written))
        values, squares = self._stepped(
            lambda x: x,
            lambda x: tiling.spread(of_tiles(x)),
            before.read(moment, at_most=self.tier.nbytes),
            held.v if held.has_v() is not None else None,
            mean_square,
        )
        sums = [
            jnp.sum(jnp.where(tiling.spread(at_tier), x, 0.0), -1, keepdims=True) for x in squares
        ]
        peak = jnp.max(jnp.abs(tiling.cut_up(values)).reshape(tiling.tiles, -1), axis=1)
        if self._keeps_peak(peaks):
            new = jnp.where(at_tier, peak, of_tiles(peaks))
            peaks = jax.lax.dynamic_update_slice_in_dim(peaks, new, first, 0)
        planes = self._planes(values, tiling.spread(peak), self.noise(values.shape), words)
        words, (planes, sums) = xla.before_overwriting(words, lambda: (planes, sums), first)
        pages = held.pages[:, moment, : len(planes)] * at_tier[:, None]
        words = paging.pages.write(words, pages, list(map(tiling.cut_up, planes)), skipping=True)
        return Progress(Pool(words, peaks), *self._added(progress, sums, lambda x: x))

    def one_by_one(self, progress: Progress) -> Progress:
        """A trip for each tile that is held, so that the cost follows the pages."""
        table, tiling = self.table, self.paging.tiling
        first = self.paging.tiers.index(self.tier) * len(table.tier) + table.first_tile

        def trip(place: jax.Array, progress: Progress) -> Progress:
            step = functools.partial(
                self._of_tile, _at(table.queue.members, place) - first, progress
            )
            words, (pages, planes, peaks, means) = xla.before_overwriting(
                progress.pool.words, step, place
            )
            words = self.paging.pages.write(words, pages, planes, skipping=False)
            return Progress(Pool(words, peaks), *means)

        start, end = (_at(table.queue.ahead, first + offset) for offset in (0, tiling.tiles))
        # The compilers' benchmark finds the loop and its trips by this name.
        with jax.named_scope(f"pages_{self.tier.name}_{tiling.tiles}"):
            return jax.lax.fori_loop(start, end, trip, progress)

    def _of_tile(self, index: jax.Array, progress: Progress) -> Tree:
        """The tile's pages, the planes to write there, the new peaks, and `_added`."""
        paging, table, moment = self.paging, self.table, self.tier.moment
        (words, peaks), mean_square, _ = progress
        number, owned = table.first_tile + index, paging.tiling.owned(index[None])
        pages = _at(table.ledger.pages, number[None])

        def take(x: jax.Array) -> jax.Array:
            tile = paging.tiling.tile(index, x)
            return paging.pages.like_tensor(tile) if x.shape == paging.matrix.shape else tile

        def read(moment: int, planes: int, nbytes: jax.Array) -> jax.Array:
            peak = _at(peaks, number) if moment == MOMENTUM and peaks is not None else None
            found = paging.pages.read(words, pages[:, moment, :planes])
            return tiers.decode(found, _at(nbytes, number)[moment], peak)

        planes, has_v = self.tier.nbytes // words.dtype.itemsize, paging.tiers[0].moment == V
        values, squares = self._stepped(
            take,
            lambda x: _at(x, number),
            read(moment, planes, table.ledger.written),
            (lambda: read(V, pages.shape[-1], table.tier)) if has_v else None,
            mean_square,
        )
        means = self._added(
            progress, [jnp.sum(x * owned, -1, keepdims=True) for x in squares], take
        )
        peak = jnp.max(jnp.abs(values * owned))
        if self._keeps_peak(peaks):
            peaks = peaks.at[number].set(peak)
        # The rows' part of the noise and the columns' are sliced apart, so that none is stored.
        axes, split = hashing.noise(paging.matrix.shape, *self.noise), paging.matrix.split
        rows, columns = (
            functools.reduce(jnp.add, axes[:split]),
            functools.reduce(jnp.add, axes[split:]),
        )
        noise = hashing.uniform((take(rows), take(columns)))
        return (
            pages[:, moment, :planes],
            self._planes(values, peak, noise, words),
            peaks,
            means,
        )

    def _stepped(
        self,
        of_tensor: View,
        of_table: View,
        old: jax.Array,
        read_v: Callable[[], jax.Array] | None,
        mean_square: jax.Array,
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The new moment of some elements. For `v`, also their terms of `Progress`'s two means."""
        table, moment, (_, hyper, *_) = self.table, self.tier.moment, self.scalars
        part = jax.tree.map(of_tensor, self.source)
        grad, direction = part.clean, part.direction(hyper)
        is_old, decay = of_table(table.ledger.age[:, moment] > 0), of_table(table.decay[:, moment])
        if moment == V:
            v = mix(jnp.where(is_old, old, part.root**2), grad * grad, 1 - decay)
            square = part.under(v, hyper) ** 2
            return v, [square - direction**2, square]
        if read_v:
            exact = part.under(read_v(), hyper)
            direction = jnp.where(of_table(table.tier[:, V] > 0), exact, direction)
        if (threshold := self.scalars.threshold) is not None:
            direction *= of_tensor(rule.clipping_factor(jnp.maximum(mean_square, 0.0), threshold))
        return rule.average(jnp.where(is_old, old, 0.0), direction, decay), []

    def _planes(
        self, values: jax.Array, peak: jax.Array, noise: jax.Array, words: jax.Array
    ) -> list[jax.Array]:
        encoded = tiers.encode(values, self.tier.nbytes, peak, noise)
        return tiers.to_planes(encoded, self.tier.nbytes // words.dtype.itemsize, words.dtype)

    def _keeps_peak(self, peaks: jax.Array | None) -> TypeGuard[jax.Array]:
        return peaks is not None and self.tier.moment == MOMENTUM

    def _added(self, progress: Progress, row_sums: list[jax.Array], of_tensor: View) -> Tree:
        """`progress`'s means with these in them. Unlike a scatter, it adds in a fixed order."""
        matrix = self.paging.matrix
        shape, size = matrix.without(matrix.axes), float(matrix.rows * matrix.columns)
        owners = of_tensor(jnp.arange(matrix.matrices, dtype=jnp.int32).reshape(shape))
        owns = owners[None] == jnp.arange(matrix.matrices).reshape(-1, *[1] * owners.ndim)
        means = list(progress[1:])
        for k, sums in enumerate(row_sums):
            totals = jnp.sum(jnp.where(owns, sums[None], 0.0), range(1, owns.ndim))
            means[k] += totals.reshape(shape) / size
        return means


def _at(values: jax.Array, indices: jax.Array) -> jax.Array:
    return values.at[indices].get(mode="clip", wrap_negative_indices=False)
