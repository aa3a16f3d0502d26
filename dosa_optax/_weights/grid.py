"""Reading one packed tensor, and adding an update to it."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from dosa_optax._state import placement
from dosa_optax._step import xla
from dosa_optax._step.layers import Operands, per_row
from dosa_optax._step.numerics import TINY, pad_axis
from dosa_optax._weights.tensor import GROUP, Packed, levels_of, with_levels

# A new scale leaves the largest weight this much room to grow.
_HEADROOM = 1.1
# A group that uses no more than this share of its levels gets a finer scale.
_TOO_COARSE = 1 / 2


def values(packed: Packed, dtype: DTypeLike | None = None) -> jax.Array:
    def read(_: object, packed: Packed, *__: None) -> jax.Array:
        product = functools.partial(_values, dtype=jnp.dtype(dtype or packed.dtype))
        return placement.call_on_any_mesh(product, packed, like=packed.codes)

    return per_row(read, Operands(packed), unpacks=True)


def added(packed: Packed, update: jax.Array, dither: ArrayLike) -> Packed:
    """`packed + update`. A `dither` that is uniform in [0, 1) rounds it without bias."""

    def add(_: object, own: tuple[Packed, jax.Array, jax.Array], *__: None) -> Packed:
        return placement.call_on_any_mesh(_added, *own, like=own[0])

    return per_row(add, Operands((packed, update, jnp.asarray(dither))))


@functools.partial(jax.jit, static_argnames="dtype")
def _values(packed: Packed, dtype: jnp.dtype) -> jax.Array:
    return (levels_of(packed) * _for_each_weight(packed.scales, packed)).astype(dtype)


@jax.jit
def _added(packed: Packed, update: jax.Array, dither: jax.Array) -> Packed:
    highest = 127 * 2 ** (packed.bits - 8)
    # Two passes read the update. XLA would store it in float32, ahead of its last cast.
    update = jax.lax.optimization_barrier(update)
    exact = _values(packed, jnp.dtype("float32")) + update.astype(jnp.float32)
    scales = _next_scales(packed.scales, _largest_in_groups(exact), highest)
    packed, update, scales = xla.read_again((packed, update, scales), scales)

    levels, old, new = levels_of(packed), *(x.astype(jnp.float32) for x in (packed.scales, scales))
    change, inverse = (_for_each_weight(x, packed) for x in (old - new, 1 / jnp.maximum(new, TINY)))
    # Counted from the old level, a zero update is exactly no move, whatever the dither.
    move = jnp.floor((update.astype(jnp.float32) + levels * change) * inverse + dither)
    levels = jnp.clip(levels + move, -highest, highest).astype(jnp.int16)
    if packed.low_bits is not None:
        # Both arrays are then rewritten in place, although each was needed for the other.
        levels = jax.lax.optimization_barrier(levels)
    return with_levels(packed, levels, scales)


def _next_scales(scales: jax.Array, largest: jax.Array, highest: int) -> jax.Array:
    """A new scale rounds the whole group again, so the old one stays for as long as it can.

    Both bounds are levels, which rounding cannot cross. So a zero update keeps every scale.
    """
    old = scales.astype(jnp.float32)
    suits = (largest <= highest * old) & (largest >= int(_TOO_COARSE * highest) * old)
    fitted = jax.lax.reduce_precision(largest * (_HEADROOM / highest), 8, 7)
    fitted = jnp.where(fitted < TINY, 0.0, fitted)
    return jnp.where(suits, scales, fitted.astype(scales.dtype))


def _largest_in_groups(x: jax.Array) -> jax.Array:
    groups = -(-x.shape[-1] // GROUP)
    # A CPU's maximum may pass over a NaN.
    padded = pad_axis(jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)), x.ndim - 1, groups * GROUP)
    return padded.reshape(*x.shape[:-1], groups, GROUP).max(-1)


def _for_each_weight(of_groups: jax.Array, packed: Packed) -> jax.Array:
    wide = jnp.broadcast_to(of_groups.astype(jnp.float32)[..., None], (*of_groups.shape, GROUP))
    return wide.reshape(*packed.shape[:-1], -1)[..., : packed.shape[-1]]
