"""The decoder of Llama, Qwen and Mistral in plain JAX, with its layers scanned."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import dosa_optax as dosa
from examples import attention, rotary

Params = dict[str, Any]
"""Arrays by name, and under `"layers"` a dictionary of arrays that have the layers first."""
Layer = dict[str, jax.Array]
Array = jax.Array | np.ndarray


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
    rope_scaling: rotary.Scaling = rotary.UNSCALED
    biased: tuple[str, ...] = ()
    """The kernels that have a bias."""
    head_norms: bool = False
    """Each head's query and key are normalised."""
    windows: tuple[int | None, ...] = ()
    """How many tokens each layer sees, if any has a sliding window."""
    fused_attention: bool = False
    """Use cuDNN's kernel, unless a window hides something."""


def param_shapes(config: LlamaConfig, dtype: DTypeLike = jnp.bfloat16) -> Params:
    """Kernels are `[in, out]`."""
    width, hidden = config.width, config.hidden
    queries, keys = config.heads * config.head_width, config.key_heads * config.head_width
    layer: dict[str, tuple[int, ...]] = {"query": (width, queries), "out": (queries, width)}
    layer |= dict.fromkeys(("key", "value"), (width, keys))
    layer |= dict.fromkeys(("gate", "up"), (width, hidden)) | {"down": (hidden, width)}
    layer |= {f"{name}_bias": layer[name][1:] for name in config.biased}
    layer |= dict.fromkeys(("attention_norm", "mlp_norm"), (width,))
    if config.head_norms:
        layer |= dict.fromkeys(("query_norm", "key_norm"), (config.head_width,))
    shapes: Params = {"embed": (config.vocabulary, width), "norm": (width,)}
    shapes |= {} if config.tie_head else {"head": (width, config.vocabulary)}
    shapes["layers"] = {name: (config.depth, *shape) for name, shape in layer.items()}
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, dtype), shapes, is_leaf=lambda x: type(x) is tuple
    )


def stacked(params: Params) -> dict[str, bool]:
    """The mask for DOSA's `stacked=`."""
    return {name: name == "layers" for name in params}


def logits(config: LlamaConfig, params: Params, tokens: jax.Array) -> jax.Array:
    """Float32 next-token logits for tokens `[batch, length]`."""
    return (_features(config, params, tokens) @ _head(config, params)).astype(jnp.float32)


def next_token_loss(
    config: LlamaConfig, params: Params, windows: Array, where: Array | None = None
) -> jax.Array:
    """Mean cross-entropy, in nats, of each window's tokens after its first.

    `where`, if given, marks the tokens that count, and has the shape of `windows[:, 1:]`.
    """
    features = _features(config, params, windows[:, :-1])
    return dosa.chunked_cross_entropy(features, _head(config, params), windows[:, 1:], where=where)


def embed(table: jax.Array, tokens: Array) -> jax.Array:
    """`table[tokens]`, but a repeated token's gradient is summed in float32.

    Only the rows in use are widened, since the whole table would take gigabytes.
    """
    rows, places = jnp.unique(tokens, return_inverse=True, size=tokens.size)
    return table[rows].astype(jnp.float32)[places].astype(table.dtype)


def _head(config: LlamaConfig, params: Params) -> jax.Array:
    return params["embed"].T if config.tie_head else params["head"]


def _features(config: LlamaConfig, params: Params, tokens: Array) -> jax.Array:
    # The checkpoint keeps only each layer's input for the backward pass.
    @jax.checkpoint
    def layer(x: jax.Array, own: tuple[Layer, jax.Array]) -> tuple[jax.Array, None]:
        weights, window = own
        x += _attend(config, weights, _norm(config, x, weights["attention_norm"]), window)
        h = _norm(config, x, weights["mlp_norm"])
        gated = jax.nn.silu(_linear(weights, "gate", h)) * _linear(weights, "up", h)
        return x + _linear(weights, "down", gated), None

    length = tokens.shape[1]
    windows = np.array([each or length for each in config.windows or [None] * config.depth])
    x, _ = jax.lax.scan(layer, embed(params["embed"], tokens), (params["layers"], windows))
    return _norm(config, x, params["norm"])


def _attend(config: LlamaConfig, weights: Layer, x: jax.Array, window: jax.Array) -> jax.Array:
    batch, length, _ = x.shape

    def heads(name: str) -> jax.Array:
        return _linear(weights, name, x).reshape(batch, length, -1, config.head_width)

    def turned(name: str) -> jax.Array:
        y = (
            _norm(config, heads(name), weights[f"{name}_norm"])
            if config.head_norms
            else heads(name)
        )
        return rotary.rotate(y, config.rope_base, config.rope_scaling)

    inputs = turned("query"), turned("key"), heads("value")
    if config.fused_attention and all(each >= length for each in config.windows if each):
        attended = attention.fused(*inputs)
    else:
        attended = attention.in_blocks(*inputs, window)
    return _linear(weights, "out", attended.reshape(batch, length, -1))


def _linear(weights: Layer, name: str, x: jax.Array) -> jax.Array:
    y, bias = x @ weights[name], weights.get(f"{name}_bias")
    return y if bias is None else y + bias


def _norm(config: LlamaConfig, x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    inverse = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + config.norm_epsilon)
    return (wide * inverse).astype(x.dtype) * scale
