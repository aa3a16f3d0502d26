"""Causal attention that never holds the scores of a long sequence whole.

Queries, keys and values are `[batch, length, heads, width]`. `reach` is `[batch or 1, length]`: how
many of the tokens before it each token sees. That serves packed rows and sliding windows alike.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
QUERY_BLOCK = 256
FUSED_MULTIPLE = 64
_products = functools.partial(jnp.einsum, "bqkgw,btkw->bkgqt")


def has_fused_kernel(device: jax.Device, dtype: DTypeLike, head_width: int) -> bool:
    """cuDNN's needs an NVIDIA card from Ampere on, 16-bit inputs and a head that suits it."""
    return (
        "cuda" in device.client.platform_version
        and float(device.compute_capability) >= 8
        and jnp.dtype(dtype).itemsize == 2
        and head_width in range(8, 129, 8)
    )


def fused(query: jax.Array, key: jax.Array, value: jax.Array, reach: jax.Array) -> jax.Array:
    """cuDNN refuses some lengths. No token sees the padding, which comes last."""
    length = query.shape[1]
    given = query, key, value, reach
    query, key, value, reach = (_padded(each, -length % FUSED_MULTIPLE) for each in given)
    places = jnp.arange(reach.shape[1])
    mask = _visible(places, reach, places)[:, None]
    attended = jax.nn.dot_product_attention(
        query, key, value, mask=mask, is_causal=True, implementation="cudnn"
    )
    return attended[:, :length]


def in_blocks(query: jax.Array, key: jax.Array, value: jax.Array, reach: jax.Array) -> jax.Array:
    length = query.shape[1]
    count = -(-length // QUERY_BLOCK)
    size = -(-length // count)
    # Widened outside the loop, so that the blocks' gradients are summed in float32.
    wide = key.astype(jnp.float32), value.astype(jnp.float32)

    @jax.checkpoint
    def attend(queries: jax.Array, reach: jax.Array, own: jax.Array) -> jax.Array:
        key, value = (each.astype(query.dtype) for each in wide)
        return _attended(queries, key, value, _visible(own, reach, jnp.arange(length)))

    def blocks(x: jax.Array) -> jax.Array:
        padded = _padded(x, count * size - length)
        return padded.reshape(len(x), count, size, *x.shape[2:]).swapaxes(0, 1)

    # The last place repeats to fill the last block.
    own = jnp.minimum(jnp.arange(count * size), length - 1).reshape(count, size)
    attended = jax.lax.map(lambda block: attend(*block), (blocks(query), blocks(reach), own))
    return attended.swapaxes(0, 1).reshape(len(query), -1, *query.shape[2:])[:, :length]


def _visible(queries: jax.Array, reach: jax.Array, keys: jax.Array) -> jax.Array:
    """`[batch, queries, keys]`, from their places in the row."""
    behind = queries[None, :, None] - keys[None, None]
    return (behind >= 0) & (behind <= reach[:, :, None])


def _attended(query: jax.Array, key: jax.Array, value: jax.Array, visible: jax.Array) -> jax.Array:
    """`jax.nn.dot_product_attention`, which on bfloat16 does not compile for a T4."""
    grouped = query.reshape(*query.shape[:2], key.shape[2], -1, query.shape[3])
    scores = _scores(grouped, key)
    scores = jnp.where(visible[:, None, None], scores * query.shape[3] ** -0.5, -jnp.inf)
    weights = jax.nn.softmax(scores).astype(value.dtype)
    return jnp.einsum("bkgqt,btkw->bqkgw", weights, value).reshape(query.shape)


@jax.custom_jvp
def _scores(grouped: jax.Array, key: jax.Array) -> jax.Array:
    return _products(grouped, key, preferred_element_type=jnp.float32)


@_scores.defjvp
def _narrow_derivative(inputs: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """It keeps the backward pass's products in the inputs' dtype."""
    return _scores(*inputs), jax.jvp(_products, inputs, tangents)[1].astype(jnp.float32)


def _padded(x: jax.Array, tokens: int) -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, tokens), *[(0, 0)] * (x.ndim - 2)])
