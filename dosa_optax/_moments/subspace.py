"""Momentum inside a few directions, and the plain step outside them (our extension).

Most of what momentum does is to damp oscillation, which lives where the gradient is largest.
GaLore (arXiv 2403.03507) also keeps moments in a subspace, but takes no step outside it.

Which side of a matrix oscillates depends on the library's layout, so both sides have a basis.
Thin arrays are `[matrices, rows or columns, rank]`, in pairs: the rows', then the columns'.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from dosa_optax._core import xla
from dosa_optax._core.checks import rank_of
from dosa_optax._core.noise import Noise, derive_seed, hash_grid, uniform
from dosa_optax._core.numerics import TINY, Axes, Shape, narrow, widen
from dosa_optax._moments.direction import Direction
from dosa_optax._moments.momentum import Momentum, Stored
from dosa_optax._moments.scalars import Scalars

Pair = tuple[jax.Array, jax.Array]

# How far a direction turns in one step, in radians at most.
_TURN = 0.1


class Subspace(NamedTuple):
    """For a momentum `M` and `bases = (U, V)`, `inside` is `(M V, M^T U)`."""

    bases: Pair
    inside: Pair

    def started(self) -> "Subspace":
        """Gives random bases, and no momentum, to the matrices that were set to zeros."""
        (u, v), (mv, mu) = self
        used = jnp.any(u != 0, (1, 2), keepdims=True) & jnp.any(v != 0, (1, 2), keepdims=True)
        bases = jnp.where(used, u, _random(u)), jnp.where(used, v, _random(v))
        return Subspace(bases, (mv * used, mu * used))

    def factors(self) -> Pair:
        """`(L, R)` with `M = L R^T`. What lies in both bases counts once."""
        (u, v), (mv, mu) = self
        left, right = mv - u @ (u.mT @ mv) / 2, mu - v @ (v.mT @ mu) / 2
        return jnp.concatenate([u, left], -1), jnp.concatenate([right, v], -1)


@dataclasses.dataclass(frozen=True)
class SubspaceMomentum(Momentum):
    """Each side's stored array keeps that side's axes, and ends in its basis, then its momentum."""

    @property
    def rank(self) -> int:
        return rank_of(self.name)

    @property
    def bits(self) -> float:
        return 16 * 2 * self.rank * (self.matrix.rows + self.matrix.columns) / self.matrix.size

    def shapes(self, shape: Shape) -> list[tuple[Shape, DTypeLike]]:
        return [((*side, 2 * self.rank), "bfloat16") for side in self.matrix.side_shapes(shape)]

    def average(
        self, old: Stored, direction: Direction, scalars: Scalars, noise: Noise, nesterov: bool
    ) -> tuple[jax.Array, Stored]:
        # A product cannot compute its operand as it goes, so that is stored.
        d = direction.clip(scalars) * direction.elements(scalars.hyper)
        d = xla.finished(narrow(d, direction.grad.dtype), scalars.step)
        before = self._unpacked(old).started()
        projected = self._projected(d, before.bases)
        factors, after = _advance(before, projected, scalars.decay, nesterov)
        left, right = self._in_tensor_axes(factors, d.shape)
        step = widen(d) + xla.thin_product(left, right, d.dtype)
        return step, self._packed(after, d.shape)

    def read(self, stored: Stored, shape: Shape) -> jax.Array:
        left, right = self._unpacked(stored).factors()
        return self.matrix.unflat(jnp.matmul(left, right.mT, precision="highest"), shape)

    def holding(self, values: jax.Array, noise: Noise) -> Stored:
        """The largest part of `values` that fits, by subspace iteration."""
        momentum = self.matrix.flat(values)
        v = _random(jnp.zeros((1, self.matrix.columns, self.rank)))
        with jax.default_matmul_precision("highest"):
            for _ in range(4):
                u = jnp.linalg.qr(momentum @ v)[0]
                v = jnp.linalg.qr(momentum.mT @ u)[0]
            return self._packed(Subspace((u, v), (momentum @ v, momentum.mT @ u)), values.shape)

    def _unpacked(self, stored: Stored) -> Subspace:
        sides = (self.matrix.flat_side(jnp.asarray(side, jnp.float32)) for side in stored)
        return Subspace(*zip(*(jnp.split(side, 2, axis=-1) for side in sides), strict=True))

    def _packed(self, kept: Subspace, shape: Shape) -> Stored:
        sides = (jnp.concatenate(each, -1).astype(jnp.bfloat16) for each in zip(*kept, strict=True))
        return Stored(*self._in_tensor_axes(sides, shape))

    def _projected(self, x: jax.Array, bases: Pair) -> Pair:
        """`(X V, X^T U)`. No axes are joined, which could cross devices."""
        matrix, (u, v) = self.matrix, self._in_tensor_axes(bases, x.shape)
        axes, rank_axis = list(range(x.ndim)), x.ndim

        def onto(basis: jax.Array, summed: Axes, others: Axes) -> jax.Array:
            summed, others = (tuple(axis % x.ndim for axis in each) for each in (summed, others))
            thin = [axis for axis in axes if axis not in others] + [rank_axis]
            kept = [axis for axis in axes if axis not in summed] + [rank_axis]
            weights = jnp.squeeze(basis, others).astype(x.dtype)
            product = jnp.einsum(x, axes, weights, thin, kept, preferred_element_type=jnp.float32)
            return matrix.flat_side(jnp.expand_dims(product, summed))

        rows, columns = matrix.row_axes, matrix.column_axes
        return onto(v, columns, rows), onto(u, rows, columns)

    def _in_tensor_axes(self, pair: Iterable[jax.Array], shape: Shape) -> list[jax.Array]:
        return list(map(self.matrix.unflat_side, pair, self.matrix.side_shapes(shape)))


def _advance(
    old: Subspace, projected: Pair, decay: jax.Array, nesterov: bool
) -> tuple[Pair, Subspace]:
    """The factors of what momentum adds to the direction `D`, given `(D V, D^T U)`.

    All the results mix the columns of `[basis, projection, momentum]`. So each side is read twice,
    for its Gram matrix and for the mixing, and the rest is done on small matrices.
    """
    sides = zip(old.bases, projected, old.inside, strict=True)
    columns, rank = [jnp.concatenate(side, -1) for side in sides], old.bases[0].shape[-1]
    # The weights that pick each of the three, for both sides and any number of matrices.
    basis, projection, momentum = jnp.split(jnp.eye(3 * rank, dtype=jnp.float32)[None, None], 3, -1)
    with jax.default_matmul_precision("highest"):
        gram = jnp.stack([side.mT @ side for side in columns])
        added = (decay**2 if nesterov else decay) * (momentum - projection)
        added -= _small_product(basis, _small_product(gram[..., :rank, :], added)) / 2
        turned = _turned(gram, basis, projection)
        change_of_basis = _small_product(gram[..., :rank, :], turned)
        averaged = decay * momentum + (1 - decay) * projection
        carried = _small_product(averaged, change_of_basis[::-1])
        weights = jnp.concatenate([added, turned, carried], -1)
        mixed = [jnp.split(side @ w, 3, -1) for side, w in zip(columns, weights, strict=True)]
    (left, right), bases, inside = zip(*mixed, strict=True)
    u, v = old.bases
    factors = jnp.concatenate([u, left], -1), jnp.concatenate([right, v], -1)
    return factors, Subspace(bases, inside)


def _turned(gram: jax.Array, basis: jax.Array, projection: jax.Array) -> jax.Array:
    """Oja's rule, with the other side's projection for a sample. It reads no gradient again."""
    rank = basis.shape[-1]
    pulled = _small_product(projection, gram[..., rank : 2 * rank, :rank])
    squares = jnp.sum(pulled * _small_product(gram, pulled), -2, keepdims=True)
    moved = basis + _TURN * pulled * jax.lax.rsqrt(jnp.abs(squares) + TINY)
    # So small a turn leaves the Gram matrix well conditioned, as Cholesky's QR needs.
    overlaps = _small_product(moved.mT, _small_product(gram, moved)) + 1e-5 * basis[..., :rank, :]
    lower = jnp.linalg.cholesky(overlaps)
    return jax.lax.linalg.triangular_solve(lower, moved, lower=True, transpose_a=True)


def _small_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`. Unlike a matrix product, it fuses with its neighbours."""
    return jnp.sum(a[..., None] * b[..., None, :, :], -2)


def _random(like: jax.Array) -> jax.Array:
    _, length, rank = like.shape
    rows, columns = jnp.indices((length, rank), jnp.uint32, sparse=True)
    words = hash_grid(rows, columns, derive_seed(length))
    return (2 * uniform(words)[None] - 1) * (3 / length) ** 0.5
