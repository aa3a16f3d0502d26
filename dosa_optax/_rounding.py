"""Stochastic rounding, so that 16-bit weights need no float32 master copy (our extension)."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from dosa_optax._maths import hashing


def apply_updates(params: optax.Params, updates: optax.Updates, key: jax.Array) -> optax.Params:
    """`optax.apply_updates`, rounding 16-bit parameters up or down at random, without bias.

    Rounded to nearest, an update below half a unit in the last place is lost: a bfloat16 weight
    of 1.0 ignores steps of 0.001. Wider parameters are updated as Optax does it.

    Args:
      params: the parameters.
      updates: a tree like `params`; None leaves a parameter as it is.
      key: a PRNG key. Pass a new one at every step, and the same one on every replica.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> weights, step = jnp.ones(100_000, jnp.bfloat16), jnp.full(100_000, -1e-3)
      >>> moved = dosa.apply_updates(weights, step, jax.random.key(0))
      >>> round(float(moved.mean(dtype=jnp.float32)), 4)
      0.999
    """
    seed = jax.random.bits(key, dtype=jnp.uint32)
    indices = itertools.count()

    def apply(param: Any, update: Any) -> Any:
        if param is None or update is None:
            return param
        if jnp.result_type(param) not in (jnp.bfloat16, jnp.float16):
            return optax.apply_updates(param, update)
        exact = param.astype(jnp.float32) + jnp.asarray(update, jnp.float32)
        noise = hashing.noise(exact.shape, hashing.derive_seed(seed, next(indices)))
        return _round_at_random(exact, hashing.uniform(noise), param.dtype)

    return jax.tree.map(apply, params, updates, is_leaf=lambda leaf: leaf is None)


def _round_at_random(exact: jax.Array, noise: jax.Array, dtype: Any) -> jax.Array:
    info = jnp.finfo(dtype)
    exponent_bits = jax.lax.bitcast_convert_type(exact, jnp.uint32) >> 23 << 24 >> 1
    power_of_two = jax.lax.bitcast_convert_type(exponent_bits, jnp.float32)
    smallest = max(float(info.smallest_subnormal), float(jnp.finfo(jnp.float32).tiny))
    spacing = jnp.maximum(power_of_two * float(info.eps), smallest)
    below = jnp.floor(exact / spacing)
    rounded = (below + (noise < exact / spacing - below)) * spacing
    return jnp.where(jnp.isfinite(exact), rounded, exact).astype(dtype)
