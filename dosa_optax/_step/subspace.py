"""One tensor's subspace momentum: its two thin arrays, and their products with the tensor."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._step import bases as subspace
from dosa_optax._step import hashing, xla
from dosa_optax._step.bases import Pair, Subspace
from dosa_optax._step.dense import Stored
from dosa_optax._step.direction import Direction
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.numerics import lift, narrow, widen
from dosa_optax._step.scalars import Scalars


@dataclasses.dataclass(frozen=True)
class SubspaceMomentum:
    """Each side's array keeps that side's axes, and ends in its basis, then its momentum."""

    rank: int
    matrix: Matrix

    @property
    def bits(self) -> float:
        """For each element of the tensor."""
        rows, columns = self.matrix.rows, self.matrix.columns
        return 16 * 2 * self.rank * (rows + columns) / (rows * columns)

    def average(
        self,
        stored: Stored,
        direction: Direction,
        scalars: Scalars,
        noise: hashing.Noise,
        nesterov: bool,
    ) -> tuple[jax.Array, Stored]:
        """The step, and the new momentum. Nothing is rounded at random, so `noise` goes unused."""
        clip, elements = direction.clip(scalars), direction.elements(scalars)
        # With gains the products read the gradient itself, and the direction is never stored.
        # They would overflow float16.
        x = direction.source.grad
        gains = None if x.dtype == jnp.float16 else direction.gains
        if gains is None:
            x = xla.finished(narrow(elements, x.dtype), scalars.step)
            elements = widen(x)
        old, (line, across) = self.unpack(stored).started(), gains or (1.0, 1.0)
        sides = (line * clip, across) if self.matrix.lines_are_rows else (across, line * clip)
        projected = self.project(x, sides, old.bases)
        if gains is not None:
            size = float(self.matrix.rows * self.matrix.columns)
            norm = jnp.where(direction.saturated, -1, clip * jnp.sqrt(direction.mean_square * size))
            projected = subspace.sane(projected, old, norm.reshape(-1, 1, 1))
        factors, new = subspace.advance(old, projected, scalars.decay, nesterov)
        return clip * elements + direction.damped() * self.product(factors), self.pack(new)

    def unpack(self, stored: Stored) -> Subspace:
        def halves(side: jax.Array | None) -> list[jax.Array]:
            flat = jnp.asarray(side, jnp.float32).reshape(self.matrix.matrices, -1, 2 * self.rank)
            return jnp.split(flat, 2, axis=-1)

        return Subspace(*zip(*map(halves, stored), strict=True))

    def pack(self, kept: Subspace) -> Stored:
        sides = (jnp.concatenate(each, -1).astype(jnp.bfloat16) for each in zip(*kept, strict=True))
        return Stored(*self._in_tensor_axes(tuple(sides)))

    def read(self, stored: Stored) -> jax.Array:
        return self.product(self.unpack(stored).factors())

    def holding(self, empty: Stored, values: jax.Array) -> Stored:
        flat = values.reshape(self.matrix.matrices, self.matrix.rows, self.matrix.columns)
        return self.pack(subspace.fitted(flat, self.unpack(empty)))

    def project(self, x: jax.Array, gains: tuple[ArrayLike, ...], bases: Pair) -> Pair:
        """`(D V, D^T U)` for `D = x * row gains * column gains`, which is never stored."""
        matrix, layer = self.matrix, tuple(range(self.matrix.stacked))
        thin = self._in_tensor_axes(bases)
        gains = tuple(lift(jnp.asarray(gain), x.ndim)[..., None] for gain in gains)

        def onto(side: int, summed: tuple[int, ...], others: tuple[int, ...]) -> jax.Array:
            weights = jnp.squeeze(thin[1 - side] * gains[1 - side], others).astype(x.dtype)
            contracted = summed, tuple(range(len(layer), weights.ndim - 1))
            product = jax.lax.dot_general(
                x, weights, (contracted, (layer, layer)), preferred_element_type=jnp.float32
            )
            return (jnp.expand_dims(product, summed) * gains[side]).reshape(bases[side].shape)

        rows, columns = matrix.row_axes, matrix.column_axes
        return onto(0, columns, rows), onto(1, rows, columns)

    def product(self, factors: Pair) -> jax.Array:
        """`L R^T` as a sum of outer products. Unlike a matrix product, it fuses with its reader."""
        sides = [jnp.moveaxis(side, -1, 0) for side in self._in_tensor_axes(factors)]
        return functools.reduce(jnp.add, map(jnp.multiply, *xla.computed_once(sides)))

    @property
    def sides(self) -> list[tuple[int, ...]]:
        return [self.matrix.without(a) for a in (self.matrix.column_axes, self.matrix.row_axes)]

    def _in_tensor_axes(self, pair: tuple[jax.Array, ...]) -> list[jax.Array]:
        return [x.reshape(*side, -1) for x, side in zip(pair, self.sides, strict=True)]
