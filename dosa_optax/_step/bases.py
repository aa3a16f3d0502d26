"""Momentum inside a few directions, and the plain step outside them (our extension).

Most of what momentum does is to damp oscillation, which lives where the gradient is largest.
GaLore (arXiv 2403.03507) also keeps moments in a subspace, but takes no step outside it.

Which side of a matrix oscillates depends on the library's layout, so both sides have a basis.
Arrays here are `[layers, rows or columns, rank]`, and come in pairs: the rows', then the columns'.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._step import hashing, rule
from dosa_optax._step.numerics import TINY

Pair = tuple[jax.Array, jax.Array]

# How far a direction turns in one step, in radians at most.
_TURN = 0.1


class Subspace(NamedTuple):
    """For a momentum `M` and `bases = (U, V)`, `inside` is `(M V, M^T U)`."""

    bases: Pair
    inside: Pair

    def started(self) -> "Subspace":
        """Gives random bases, and no momentum, to the layers that were set to zeros."""
        (u, v), (mv, mu) = self
        used = jnp.any(u != 0, (1, 2), keepdims=True) & jnp.any(v != 0, (1, 2), keepdims=True)
        return Subspace(
            (jnp.where(used, u, _random(u)), jnp.where(used, v, _random(v))), (mv * used, mu * used)
        )

    def factors(self) -> Pair:
        """`(L, R)` with `M = L R^T`. What lies in both bases counts once."""
        (u, v), (mv, mu) = self
        left, right = mv - u @ (u.mT @ mv) / 2, mu - v @ (v.mT @ mu) / 2
        return jnp.concatenate([u, left], -1), jnp.concatenate([right, v], -1)


def sane(projected: Pair, old: Subspace, norm: jax.Array) -> Pair:
    """Projections of a raw gradient, less the lines that a NaN or an outlier took past `norm`.

    No projection of the clean direction can exceed its norm, give or take rounding.
    """
    return jax.tree.map(
        lambda p, m: jnp.where(jnp.abs(p) <= 1.25 * norm, p, m), projected, old.inside
    )


def advance(
    old: Subspace, projected: Pair, decay: jax.Array, nesterov: bool
) -> tuple[Pair, Subspace]:
    """The factors of what momentum adds to the direction `D`, given `(D V, D^T U)`.

    All the results mix the columns of `[basis, projection, momentum]`. So each side is read twice,
    for its Gram matrix and for the mixing, and the rest is done on small matrices.
    """
    columns = [
        jnp.concatenate(side, -1) for side in zip(*(old.bases, projected, old.inside), strict=True)
    ]
    rank = old.bases[0].shape[-1]
    # The weights that pick each of the three, for both sides and any number of layers.
    basis, projection, momentum = jnp.split(jnp.eye(3 * rank, dtype=jnp.float32)[None, None], 3, -1)
    with jax.default_matmul_precision("highest"):
        gram = jnp.stack([side.mT @ side for side in columns])
        added = decay ** (1 + nesterov) * (momentum - projection)
        added -= _product(basis, _product(gram[..., :rank, :], added)) / 2
        turned = _turned(gram, basis, projection)
        change_of_basis = _product(gram[..., :rank, :], turned)
        carried = _product(rule.average(momentum, projection, decay), change_of_basis[::-1])
        weights = jnp.concatenate([added, turned, carried], -1)
        mixed = [jnp.split(side @ w, 3, -1) for side, w in zip(columns, weights, strict=True)]
    (left, right), bases, inside = zip(*mixed, strict=True)
    u, v = old.bases
    return (jnp.concatenate([u, left], -1), jnp.concatenate([right, v], -1)), Subspace(
        bases, inside
    )


def fitted(momentum: jax.Array, empty: Subspace) -> Subspace:
    """The largest part of `[layers, rows, columns]` that fits, by subspace iteration."""
    u, v = empty.started().bases
    with jax.default_matmul_precision("highest"):
        for _ in range(4):
            u = jnp.linalg.qr(momentum @ v)[0]
            v = jnp.linalg.qr(momentum.mT @ u)[0]
        return Subspace((u, v), (momentum @ v, momentum.mT @ u))


def _turned(gram: jax.Array, basis: jax.Array, projection: jax.Array) -> jax.Array:
    """Oja's rule, with the other side's projection for a sample. It reads no gradient again."""
    rank = basis.shape[-1]
    pulled = _product(projection, gram[..., rank : 2 * rank, :rank])
    squares = jnp.sum(pulled * _product(gram, pulled), -2, keepdims=True)
    moved = basis + _TURN * pulled * jax.lax.rsqrt(jnp.abs(squares) + TINY)
    # So small a turn leaves the Gram matrix well conditioned, as Cholesky's QR needs.
    overlaps = _product(moved.mT, _product(gram, moved)) + 1e-5 * basis[..., :rank, :]
    lower = jnp.linalg.cholesky(overlaps)
    return jax.lax.linalg.triangular_solve(lower, moved, lower=True, transpose_a=True)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b` of small matrices. Unlike a matrix product, it fuses with its neighbours."""
    return jnp.sum(a[..., None] * b[..., None, :, :], -2)


def _random(like: jax.Array) -> jax.Array:
    _, length, rank = like.shape
    words = hashing.hash_grid((length, rank), hashing.derive_seed(length))
    return (2 * hashing.uniform((words,))[None] - 1) * (3 / length) ** 0.5
