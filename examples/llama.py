"""Llama's architecture in plain JAX, with its layers scanned."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class LlamaConfig:
    vocabulary: int
    width: int
    hidden: int
    depth: int
    heads: int
    key_heads: int
    head_width: int
    tie_head: bool = False
    norm_epsilon: float = 1e-5
    rope_base: float = 10_000.0


def param_shapes(config: LlamaConfig, dtype: DTypeLike = jnp.bfloat16) -> dict[str, Any]:
    """Kernels are `[in, out]`, and those under `"layers"` have the layers first."""
    width, hidden = config.width, config.hidden
    queries, keys = config.heads * config.head_width, config.key_heads * config.head_width
    layer = {"query": (width, queries), "key": (width, keys), "value": (width, keys)}
    layer |= {"out": (queries, width), "down": (hidden, width)}
    layer |= dict.fromkeys(("gate", "up"), (width, hidden))
    shapes: dict[str, Any] = {"embed": (config.vocabulary, width), "norm": (width,)}
    shapes |= {} if config.tie_head else {"head": (width, config.vocabulary)}
    norms = dict.fromkeys(("attention_norm", "mlp_norm"), (width,))
    shapes["layers"] = {name: (config.depth, *shape) for name, shape in {**layer, **norms}.items()}
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, dtype), shapes, is_leaf=lambda x: type(x) is tuple
    )


def stacked(params: dict[str, Any]) -> dict[str, bool]:
    """The mask for DOSA's `stacked=`."""
    return {name: name == "layers" for name in params}


def logits(config: LlamaConfig, params: Any, tokens: jax.Array) -> jax.Array:
    """Float32 next-token logits for tokens `[batch, length]`."""

    def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        inverse = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + config.norm_epsilon)
        return (wide * inverse).astype(x.dtype) * scale

    # The checkpoint keeps only each layer's input for the backward pass.
    @jax.checkpoint
    def layer(x: jax.Array, weights: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        h = norm(x, weights["attention_norm"])
        query, key, value = (
            (h @ weights[name]).reshape(*tokens.shape, -1, config.head_width)
            for name in ("query", "key", "value")
        )
        query, key = (_rotated(each, config.rope_base) for each in (query, key))
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += attended.reshape(*tokens.shape, -1) @ weights["out"]
        h = norm(x, weights["mlp_norm"])
        return x + (jax.nn.silu(h @ weights["gate"]) * (h @ weights["up"])) @ weights["down"], None

    x = norm(jax.lax.scan(layer, params["embed"][tokens], params["layers"])[0], params["norm"])
    head = params["embed"].T if config.tie_head else params["head"]
    return (x @ head).astype(jnp.float32)


def next_token_loss(config: LlamaConfig, params: Any, windows: jax.Array) -> jax.Array:
    """Mean cross-entropy, in nats, of each window's tokens after its first."""
    predicted = logits(config, params, windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(predicted, windows[:, 1:]).mean()


def _rotated(x: jax.Array, base: float) -> jax.Array:
    """Rotary positions on `[batch, length, heads, width]`, pairing each half with the other."""
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), base ** (-jnp.arange(half) / half))[None, :, None]
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x.dtype)
