"""The pool's two parts of a tensor's update: stepping its tiles' `v`, and then reading them.

The gradient is only read, so XLA never has to copy it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._core import xla
from dosa_optax._core.noise import Noise
from dosa_optax._core.numerics import Shape, mix, ratio, straight_through
from dosa_optax._layout.matrix import Matrix
from dosa_optax._moments.direction import Direction, Estimate
from dosa_optax._moments.scalars import Hyperparameters, Scalars
from dosa_optax._moments.sweep import Part, Passed
from dosa_optax._pool import probes
from dosa_optax._pool.pages import Pages, decode, encode
from dosa_optax._pool.tiling import Tiling

# Some elements of any array that broadcasts to the tensor.
View = Callable[[jax.Array], jax.Array]

_TOO_LARGE_TO_KEEP = 2**28


class Table(NamedTuple):
    """In the shape of a tensor's grid of tiles: their pages, and the newest gradient's weight.

    The weight is negative for a tile whose page is new, and whose `v` starts from the anchor.
    """

    pages: jax.Array
    weights: jax.Array


@dataclasses.dataclass(frozen=True)
class Paging(Part):
    """Where a tensor's tiles lie."""

    tiling: Tiling
    pages: Pages

    @property
    def uses_shared(self) -> bool:
        return True

    @property
    def why_whole(self) -> str | None:
        return None if self.tiling.layered else "its layers share tiles of the pool"

    def v(self, pool: jax.Array, pages: jax.Array, shape: Shape) -> jax.Array:
        """In the tensor's shape. It means nothing for the tiles without a page."""
        return decode(self.tiling.over(shape).assemble(self.pages.read(pool, pages.ravel())))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Promoted:
    """An estimate that is exact where a tile has a page."""

    others: Estimate
    pool: jax.Array
    pages: jax.Array
    paging: Paging = dataclasses.field(metadata={"static": True})
    shape: Shape = dataclasses.field(metadata={"static": True})

    def root(self) -> jax.Array:
        held = self.paging.tiling.over(self.shape).spread(self.pages > 0)
        exact = jnp.sqrt(self.paging.v(self.pool, self.pages, self.shape))
        # The pool's integers carry no derivative, so its tiles take the anchor's.
        others = self.others.root()
        return straight_through(jnp.where(held, exact, others), others)


@dataclasses.dataclass(frozen=True)
class ReadPages(Paging):
    """Gives the direction its promoted tiles."""

    def with_shared(
        self, direction: Direction, pages: jax.Array, scalars: Scalars, _: Noise, pool: jax.Array
    ) -> tuple[Passed, jax.Array]:
        assert direction.estimate is not None
        promoted = Promoted(direction.estimate, pool, pages, self, direction.grad.shape)
        return Passed(dataclasses.replace(direction, estimate=promoted)), pool


@dataclasses.dataclass(frozen=True)
class AdvancePages(Paging):
    """Steps each promoted `v`, corrects the direction's size for them, and samples the probes.

    Attributes:
      sliceable: whether a tile's slice is known to be local to each device.
    """

    matrix: Matrix
    sliceable: bool

    def with_shared(
        self,
        direction: Direction,
        own: tuple[Table, probes.Places],
        scalars: Scalars,
        noise: Noise,
        pool: jax.Array,
    ) -> tuple[Passed, jax.Array]:
        (table, places), samples = own, None
        if places:
            # Reverse mode cannot enter the decision's loop, nor one over tiles.
            part = _viewed(functools.partial(probes.take, places), jax.lax.stop_gradient(direction))
            samples = part.clean_grad, _root(part)
            if direction.grad.size > _TOO_LARGE_TO_KEEP:
                # XLA would put the probes off, to share a launch, and keep the gradient until then.
                samples, direction = xla.computed_once((samples, direction))

        still = xla.read_again(direction, direction.sizes.mean_square)
        visit = jax.lax.stop_gradient((still, table, scalars.hyper, noise.other(2), pool))
        in_one_pass = functools.partial(self._in_one_pass, *visit)
        if self.sliceable:
            # On a GPU, a loop of unknown length would wait for the host at every trip.
            pool, added = xla.gpu_or_other(in_one_pass, lambda: self._one_by_one(*visit))
        else:
            pool, added = in_one_pass()

        sizes, before = direction.sizes, still.sizes.mean_square
        change = ratio(jnp.maximum(before + added / float(self.matrix.size), 0.0), before)
        change = jax.lax.stop_gradient(change)
        sizes = sizes._replace(energy=sizes.energy * change, mean_square=sizes.mean_square * change)
        return Passed(dataclasses.replace(direction, sizes=sizes), samples), pool

    def _in_one_pass(
        self,
        direction: Direction,
        table: Table,
        hyper: Hyperparameters,
        noise: Noise,
        pool: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Steps every element as if it were held, and writes only the tiles that are."""
        shape = direction.grad.shape
        tiling, old = self.tiling.over(shape), self.v(pool, table.pages, shape)
        v, added = _stepped(direction, old, tiling.spread(table.weights), hyper)
        added = jnp.where(tiling.spread(table.pages > 0), added, 0.0)
        added = jnp.sum(added, max(self.matrix.axes), keepdims=True)
        results = encode(v, pool.dtype, noise.words(shape)), added
        pool, results = xla.before_overwriting(pool, lambda: results, hyper.eps)
        bits, added = results
        pool = self.pages.write(pool, table.pages.ravel(), tiling.cut_up(bits))
        return pool, jnp.sum(added, self.matrix.axes, keepdims=True)

    def _one_by_one(
        self,
        direction: Direction,
        table: Table,
        hyper: Hyperparameters,
        noise: Noise,
        pool: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """A trip for each tile that is held, so that the cost follows the pages."""
        shape, sums_shape = direction.grad.shape, direction.sizes.mean_square.shape
        tiling, (pages, weights) = self.tiling.over(shape), map(jnp.ravel, table)
        tiles, matrices = (
            jnp.arange(n, dtype=jnp.int32) for n in (len(pages), math.prod(sums_shape))
        )

        def held_from(index: jax.Array | int) -> jax.Array:
            return jnp.min(jnp.where((pages > 0) & (tiles >= index), tiles, len(tiles)))

        def of_tile(index: jax.Array, pool: jax.Array) -> tuple[jax.Array, jax.Array]:
            def take(x: jax.Array) -> jax.Array:
                tile = tiling.tile(index, x)
                return (
                    self.pages.like_tensor(tile).reshape(tile.shape) if x.shape == shape else tile
                )

            old = decode(self.pages.read(pool, pages[index][None])).reshape(tiling.tile_shape)
            v, added = _stepped(_viewed(take, direction), old, weights[index], hyper)
            # Each axis's part of the noise is sliced apart, so that none is stored.
            words = functools.reduce(jnp.add, map(take, noise.terms(shape)))
            # Unlike a scatter, this adds in a fixed order.
            added = jnp.sum(added * tiling.owned(index), self.matrix.axes).reshape(1, -1)
            owns = take(matrices.reshape(sums_shape)).reshape(1, -1) == matrices[:, None]
            return encode(v, pool.dtype, words), jnp.sum(jnp.where(owns, added, 0.0), 1)

        def trip(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            index, old, total = carry
            old, results = xla.before_overwriting(old, lambda: of_tile(index, old), index)
            bits, added = results
            return (
                held_from(index + 1),
                self.pages.write_one(old, pages[index], bits),
                total + added,
            )

        start: tuple[jax.Array, ...] = held_from(0), pool, jnp.zeros(len(matrices), jnp.float32)
        # The compilers' benchmark finds the loop and its trips by this name.
        with jax.named_scope(f"pages_{len(tiles)}"):
            _, pool, total = jax.lax.while_loop(lambda c: c[0] < len(tiles), trip, start)
        return pool, total.reshape(sums_shape)


def _stepped(
    direction: Direction, old: jax.Array, weight: jax.Array, hyper: Hyperparameters
) -> tuple[jax.Array, jax.Array]:
    """The new `v`, and how much it adds to the square of each element of the direction."""
    square, root = direction.clean_grad**2, _root(direction)
    v = mix(jnp.where(weight < 0, root * root, old), square, jnp.abs(weight))
    exact, anchored = (hyper.denominator(each) ** 2 for each in (jnp.sqrt(v), root))
    return v, square / exact - square / anchored


def _viewed(view: View, direction: Direction) -> Direction:
    sizes = direction.sizes._replace(limit=view(direction.sizes.limit))
    return Direction(view(direction.grad), jax.tree.map(view, direction.estimate), sizes)


def _root(direction: Direction) -> jax.Array:
    assert direction.estimate is not None
    return direction.estimate.root()
