"""What may follow momentum: Muon's orthogonalisation, and Adafactor's parameter scaling."""

import jax
import jax.numpy as jnp

from dosa_optax._core import xla
from dosa_optax._core.numerics import narrow, widen
from dosa_optax._layout.matrix import Matrix

# Muon scaled to AdamW's usual RMS of 0.2 (Liu et al., arXiv 2502.16982) comes out at this, since
# its iteration ends below 1.
_RMS = 0.17
_LEAST_PARAMETER_SCALE = 1e-3
# Each is the odd quintic nearest to 1 on the range that the one before leaves, widened by 2% for
# rounding (Polar Express, arXiv 2505.16932). Together they take [0.015, 1] to [0.83, 1.17].
_QUINTICS = (7.7538, -21.573, 15.2781), (3.3682, -2.4323, 0.4733), (2.384, -1.6929, 0.3974)


def orthogonalised(matrix: Matrix, update: jax.Array, together: bool) -> jax.Array:
    """Each matrix's singular values, brought near one level by Newton-Schulz iteration.

    Unless the layers go `together`, they take turns, so that the temporaries are one layer's.
    """
    size = _RMS * max(matrix.rows, matrix.columns) ** 0.5

    def of_layers(x: jax.Array) -> jax.Array:
        # Its sum of squares would overflow in float16.
        flat = matrix.flat(widen(x) if x.dtype == jnp.float16 else x)
        return matrix.unflat(narrow(size * _newton_schulz(flat), x.dtype), x.shape)

    if together or -update.ndim in matrix.axes or len(update) == 1:
        return of_layers(update)

    def in_place(index: jax.Array, stack: jax.Array) -> jax.Array:
        new = of_layers(jax.lax.dynamic_slice_in_dim(stack, index, 1))
        return jax.lax.dynamic_update_slice_in_dim(stack, new, index, 0)

    return jax.lax.fori_loop(0, len(update), in_place, update)


def _newton_schulz(x: jax.Array) -> jax.Array:
    """Three iterations of three matrix products each, in the dtype of `x`. Muon takes five."""
    if x.shape[-2] > x.shape[-1]:
        return _newton_schulz(x.mT).mT
    x = (x / (_norm(x) + 1e-8)).astype(x.dtype)
    for index, (a, b, c) in enumerate(_QUINTICS):
        gram = x @ x.mT
        squared = gram @ gram
        # This bounds the largest singular value far more tightly than the norm of `x`, for free.
        s = 1.0 if index else (_norm(squared) + 1e-12) ** -0.25
        mixing = (b * s**3 * gram + c * s**5 * squared).astype(x.dtype)
        x = (a * s * x + mixing @ x).astype(x.dtype)
    return x


def _norm(x: jax.Array) -> jax.Array:
    return jnp.linalg.norm(x.astype(jnp.float32), axis=(-2, -1), keepdims=True)


def parameter_scaled(matrix: Matrix, update: jax.Array, param: jax.Array) -> jax.Array:
    """The update times the RMS of each layer's parameters."""
    mean_square = jnp.square(widen(param))
    if matrix.axes:
        mean_square = xla.total(mean_square, matrix.axes) / float(matrix.size)
    scale = jnp.sqrt(jnp.maximum(mean_square, _LEAST_PARAMETER_SCALE**2))
    return widen(update) * scale
