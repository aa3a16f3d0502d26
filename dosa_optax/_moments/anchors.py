"""The cheap second moments of section 3.3: factored, block-wise 8-bit and low-rank."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from dosa_optax._core import xla
from dosa_optax._core.checks import rank_of, require_static
from dosa_optax._core.noise import Noise
from dosa_optax._core.numerics import LARGEST_GRADIENT, TINY, Shape, clean, mix, ratio
from dosa_optax._layout.matrix import Matrix, without
from dosa_optax._moments.direction import Direction, Sizes
from dosa_optax._moments.scalars import Scalars

Arrays = tuple[jax.Array, ...]
Shapes = tuple[tuple[Shape, DTypeLike], ...]

_LARGEST_RANK = 256
# An element is an outlier if its square is this many times its matrix's usual sum of squares.
_OUTLIER = 16
# A gradient is idle where its mean square is below this share of its matrix's usual one.
_IDLE = 1e-4


class Advanced(NamedTuple):
    """An anchor after a gradient, and how many of the gradient's elements were not finite."""

    arrays: Arrays
    direction: Direction
    not_finite: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Anchored:
    """An anchor's estimate. Its arrays keep the tensor's axes, so a view of each gives any part."""

    arrays: Arrays
    kind: "Anchor" = dataclasses.field(metadata={"static": True})

    def root(self) -> jax.Array:
        return self.kind.root(self.arrays)


@dataclasses.dataclass(frozen=True)
class Anchor:
    """An estimate of `v` that starts from zeros, and is bias-corrected by the weight of each step.

    This one is the exact `v`, for tensors that are pinned to it.
    """

    matrix: Matrix

    @property
    def name(self) -> str:
        return "dense"

    def shapes(self, shape: Shape) -> Shapes:
        """Shape and dtype of each stored array."""
        return ((shape, jnp.float32),)

    def limit(self, arrays: Arrays) -> jax.Array:
        """The largest gradient element that may enter each matrix's estimate."""
        return jnp.full(without(arrays[0].shape, self.matrix.axes), LARGEST_GRADIENT, jnp.float32)

    def moved(self, arrays: Arrays, square: jax.Array, weight: jax.Array, noise: Noise) -> Arrays:
        """The estimate, moved towards `square` by `weight`."""
        return (mix(arrays[0], square, weight),)

    def estimate(self, arrays: Arrays) -> Anchored:
        return Anchored(arrays, self)

    def root(self, arrays: Arrays) -> jax.Array:
        """`sqrt(v)`, element by element from the arrays of `estimate`."""
        return jnp.sqrt(arrays[0])

    def advance(self, arrays: Arrays, grad: jax.Array, scalars: Scalars, noise: Noise) -> Advanced:
        matrix, limit = self.matrix, self.limit(arrays)
        arrays = self.moved(arrays, clean(grad, limit) ** 2, scalars.weight, noise)
        newest, not_finite = xla.sums_of_squares(grad, limit, matrix.across)
        density = _density(jnp.mean(newest > 0, matrix.along, jnp.float32, keepdims=True))
        direction = Direction(grad, self.estimate(arrays), Sizes(limit, limit, limit, density))
        return Advanced(arrays, direction.measured(matrix, scalars.hyper), not_finite.sum())


@dataclasses.dataclass(frozen=True)
class Factored(Anchor):
    """Adafactor's `v = r c / mean(c)`: `r` is each line's mean, and `c` the mean across them."""

    @property
    def name(self) -> str:
        return "factored"

    def shapes(self, shape: Shape) -> Shapes:
        sides = self.matrix.along, self.matrix.across
        return tuple((without(shape, axes), jnp.float32) for axes in sides)

    def advance(self, arrays: Arrays, grad: jax.Array, scalars: Scalars, noise: Noise) -> Advanced:
        """One pass goes across the lines for `c`, and one along them for `r` and their energy."""
        (r, c), matrix, hyper = arrays, self.matrix, scalars.hyper
        usual = self._mean(c)
        limit = self._limit(usual)

        column_sums, not_finite = xla.sums_of_squares(grad, limit, matrix.across)
        c = mix(c, column_sums / matrix.lines, scalars.weight)
        # The direction's size is reckoned with epsilon on each factor, which spares it a pass.
        floored = jnp.maximum(c, jnp.maximum(hyper.denominator(jnp.float32(0)) ** 2, TINY))
        busy = (column_sums > _IDLE * matrix.lines * usual).astype(jnp.float32)
        totals = xla.sums((c, floored, busy, not_finite), matrix.along)
        mean, floored_mean, busy = (each / matrix.line_length for each in totals[:3])
        weights = xla.computed_once(1 / floored)

        line_sums, weighted_sums = xla.sums_of_squares(grad, limit, matrix.along, weights)
        r = mix(r, line_sums / matrix.line_length, scalars.weight)
        relative = weighted_sums * (floored_mean / matrix.line_length)
        energy = relative / hyper.denominator(jnp.sqrt(r)) ** 2

        mean_square = jnp.mean(energy, matrix.across, keepdims=True)
        sizes = Sizes(limit, energy, mean_square, _density(busy))
        return Advanced((r, c), Direction(grad, self._roots(r, c, mean), sizes), totals[3])

    def estimate(self, arrays: Arrays) -> Anchored:
        r, c, *others = arrays
        return Anchored((*self._roots(r, c, self._mean(c)).arrays, *others), self)

    def _roots(self, r: jax.Array, c: jax.Array, mean: jax.Array) -> Anchored:
        roots = jnp.sqrt(jnp.where(mean > TINY, ratio(r, mean), 1.0)), jnp.sqrt(c)
        return Anchored(xla.computed_once(roots), self)

    def root(self, arrays: Arrays) -> jax.Array:
        return arrays[0] * arrays[1]

    def moved(self, arrays: Arrays, square: jax.Array, weight: jax.Array, noise: Noise) -> Arrays:
        means = (
            jnp.mean(square, a, keepdims=True) for a in (self.matrix.along, self.matrix.across)
        )
        return tuple(mix(old, mean, weight) for old, mean in zip(arrays, means, strict=True))

    def limit(self, arrays: Arrays) -> jax.Array:
        return self._limit(self._mean(arrays[1]))

    def _limit(self, usual: jax.Array) -> jax.Array:
        """Our extension: one outlier would swamp `mean(c)`, and so every other estimate."""
        limit = jnp.sqrt(usual) * math.sqrt(_OUTLIER * self.matrix.size)
        return jnp.where(usual > 0, jnp.minimum(limit, LARGEST_GRADIENT), LARGEST_GRADIENT)

    def _mean(self, c: jax.Array) -> jax.Array:
        return jnp.mean(c, self.matrix.along, keepdims=True)


@dataclasses.dataclass(frozen=True)
class EightBit(Anchor):
    """One byte a value, counting steps of 2**(1/8) down from the largest value in its row.

    All rows share one logarithmic grid, so a new row maximum re-rounds nothing. Rounding is
    stochastic because `b2 = 0.999` moves a value by far less than one step.
    """

    @property
    def name(self) -> str:
        return "8bit"

    def shapes(self, shape: Shape) -> Shapes:
        return ((shape, jnp.uint8), (without(shape, self.matrix.column_axes), jnp.int16))

    def moved(self, arrays: Arrays, square: jax.Array, weight: jax.Array, noise: Noise) -> Arrays:
        value = mix(self.root(arrays) ** 2, square, weight)
        position = 8 * jnp.log2(jnp.maximum(value, TINY))
        below = jnp.floor(position)
        chance = jnp.expm1((position - below) * (math.log(2) / 8)) / (2 ** (1 / 8) - 1)
        level = below + (noise(value.shape) < chance)
        top = jnp.max(level, axis=self.matrix.column_axes, keepdims=True)
        return jnp.minimum(top - level, 255).astype(jnp.uint8), top.astype(jnp.int16)

    def root(self, arrays: Arrays) -> jax.Array:
        steps_down, top = (array.astype(jnp.float32) for array in arrays)
        return jnp.exp2((top - steps_down) / 16)


@dataclasses.dataclass(frozen=True)
class LowRank(Factored):
    """A rank-`rank` estimate, kept by one step of subspace iteration per update.

    A least-squares fit can go negative, so the factored estimate is kept as a floor.
    """

    rank: int

    advance = Anchor.advance

    @property
    def name(self) -> str:
        return f"rank{self.rank}"

    def shapes(self, shape: Shape) -> Shapes:
        rank = min(self.rank, self.matrix.rows, self.matrix.columns)
        sides = self.matrix.side_shapes(shape)
        return *super().shapes(shape), *(((*side, rank), jnp.float32) for side in sides)

    def moved(self, arrays: Arrays, square: jax.Array, weight: jax.Array, noise: Noise) -> Arrays:
        matrix, sides = self.matrix, arrays[2:]
        (left, right), sample = map(matrix.flat_side, sides), matrix.flat(square)
        # The jitter supplies directions while `right` is still zero or deficient in rank.
        jitter = Noise(noise.keys, jnp.uint32(0))(right.shape[1:])[None]
        with jax.default_matmul_precision("highest"):
            basis = _orthonormal(_unit_peak(right) + 1e-6 * (jitter - 0.5))
            pulled = mix(left @ (right.mT @ basis), sample @ basis, weight)
            new_left = _orthonormal(_unit_peak(pulled))
            new_right = mix(right @ (left.mT @ new_left), sample.mT @ new_left, weight)
        new = map(matrix.unflat_side, (new_left, new_right), matrix.side_shapes(square.shape))
        return *super().moved(arrays[:2], square, weight, noise), *new

    def root(self, arrays: Arrays) -> jax.Array:
        left, right = arrays[2:]
        estimate = sum(left[..., k] * right[..., k] for k in range(left.shape[-1]))
        return jnp.maximum(jnp.sqrt(jnp.maximum(estimate, 0.0)), 0.25 * super().root(arrays))


def require_anchor(name: object) -> None:
    require_static("anchor", name)
    if name not in ("factored", "8bit") and not 0 < rank_of(name) <= _LARGEST_RANK:
        raise ValueError(
            f"`anchor` must be 'factored', '8bit', or a rank from 'rank1' to "
            f"'rank{_LARGEST_RANK}'; got {name!r}."
        )


def anchor_named(name: str, matrix: Matrix) -> Anchor:
    if rank_of(name):
        return LowRank(matrix, rank_of(name))
    return {"dense": Anchor, "factored": Factored, "8bit": EightBit}[name](matrix)


def _density(busy: jax.Array) -> jax.Array:
    """Lines that are all idle tell nothing of the others."""
    return jnp.where(busy > 0, busy, 1.0)


def _unit_peak(x: jax.Array) -> jax.Array:
    return ratio(x, jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True))


def _orthonormal(x: jax.Array) -> jax.Array:
    return jnp.linalg.qr(x)[0]
