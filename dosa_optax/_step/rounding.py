"""Rounding float32 to 16 bits at random, without bias."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dosa_optax._step.hashing import Noise

SIXTEEN_BITS = jnp.bfloat16, jnp.float16


def at_random(exact: jax.Array, dtype: DTypeLike, noise: Noise) -> jax.Array:
    """In float32, one of the two values of `dtype` that lie around each element."""
    words, bits = noise.words(exact.shape), jax.lax.bitcast_convert_type(exact, jnp.uint32)
    if dtype == jnp.bfloat16:
        # A carry out of the lower half rounds up, as often as that half is large.
        rounded = jax.lax.bitcast_convert_type((bits + (words >> 16)) >> 16 << 16, jnp.float32)
    else:
        # Below float16's smallest normal number its spacing no longer shrinks.
        exponent = jnp.clip(bits << 1 >> 24, np.uint32(127 - 14), np.uint32(127 + 16)) - 10
        spacing, inverse = (
            jax.lax.bitcast_convert_type(e << 23, jnp.float32) for e in (exponent, 254 - exponent)
        )
        dither = (words >> 20).astype(jnp.float32) / 2**12
        rounded = jnp.floor(exact * inverse + dither) * spacing
    return jnp.where(jnp.isfinite(exact), rounded, exact)
