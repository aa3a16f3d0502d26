"""The decoder of Llama, Qwen and Mistral in plain JAX, with its layers scanned."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import dosa_optax as dosa
from dosa_optax.finetune.model import attention, rotary

Params = dict[str, Any]
"""Arrays by name, and under `"layers"` a dictionary of arrays that have the layers first."""
Layer = dict[str, jax.Array]
Array = jax.Array | np.ndarray
UNLABELLED = -100


class Rows(NamedTuple):
    """Examples end to end. All three arrays are `[rows, length]`."""

    tokens: Array
    labels: Array
    """The token to predict at each place, or `UNLABELLED`."""
    positions: Array
    """They start again at zero with each example, which sees no other."""

    def label_count(self) -> Array:
        return (self.labels >= 0).sum()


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
    """Use cuDNN's kernel."""
    longest: int = 2048
    """The most tokens in a sequence that the model was made for."""
    row_sharding: jax.NamedSharding | None = None
    """Keeps each device on its own rows, so that XLA gathers weights and not activations."""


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


def logits(config: LlamaConfig, params: Params, rows: Rows, places: Array) -> jax.Array:
    """Float32 next-token logits at some places of each row."""
    features = _features(config, params, rows)[:, places]
    return jnp.matmul(features, _head(config, params), preferred_element_type=jnp.float32)


def loss(config: LlamaConfig, params: Params, rows: Rows) -> jax.Array:
    """The mean cross-entropy of the labels, in nats."""
    features, head = _features(config, params, rows), _head(config, params)
    return dosa.chunked_cross_entropy(features, head, rows.labels, where=rows.labels >= 0)


def next_token_loss(config: LlamaConfig, params: Params, windows: Array) -> jax.Array:
    """`loss` on rows of one example each, in which every token after the first counts."""
    positions = np.arange(windows.shape[1] - 1)[None]
    return loss(config, params, Rows(windows[:, :-1], windows[:, 1:], positions))


def embed(table: jax.Array, tokens: Array) -> jax.Array:
    """`table[tokens]`, but a repeated token's gradient is summed in float32.

    Only the rows in use are widened, since the whole table would take gigabytes.
    """
    rows, places = jnp.unique(tokens, return_inverse=True, size=tokens.size)
    return table[rows].astype(jnp.float32)[places].astype(table.dtype)


def _head(config: LlamaConfig, params: Params) -> jax.Array:
    return params["embed"].T if config.tie_head else params["head"]


def _features(config: LlamaConfig, params: Params, rows: Rows) -> jax.Array:
    def placed(x: jax.Array) -> jax.Array:
        sharding = config.row_sharding
        return x if sharding is None else jax.lax.with_sharding_constraint(x, sharding)

    # The checkpoint keeps only each layer's input for the backward pass.
    @jax.checkpoint
    def layer(x: jax.Array, own: tuple[Layer, jax.Array]) -> tuple[jax.Array, None]:
        weights, window = own
        h = _norm(config, placed(x), weights["attention_norm"])
        x = placed(x + _attend(config, weights, h, positions, window))
        h = _norm(config, x, weights["mlp_norm"])
        gated = placed(jax.nn.silu(_linear(weights, "gate", h)) * _linear(weights, "up", h))
        return placed(x + _linear(weights, "down", gated)), None

    positions, length = jnp.asarray(rows.positions), rows.tokens.shape[1]
    windows = np.array([each or length for each in config.windows or [None] * config.depth])
    x = placed(embed(params["embed"], rows.tokens))
    return _norm(config, jax.lax.scan(layer, x, (params["layers"], windows))[0], params["norm"])


def _attend(
    config: LlamaConfig, weights: Layer, x: jax.Array, positions: jax.Array, window: jax.Array
) -> jax.Array:
    batch, length, _ = x.shape

    def heads(name: str) -> jax.Array:
        return _linear(weights, name, x).reshape(batch, length, -1, config.head_width)

    def turned(name: str) -> jax.Array:
        y = heads(name)
        if config.head_norms:
            y = _norm(config, y, weights[f"{name}_norm"])
        return rotary.rotate(y, positions, config.rope_base, config.rope_scaling)

    attend = attention.fused if config.fused_attention else attention.in_blocks
    reach = jnp.minimum(positions, window - 1)
    attended = attend(turned("query"), turned("key"), heads("value"), reach)
    return _linear(weights, "out", attended.reshape(batch, length, -1))


def _linear(weights: Layer, name: str, x: jax.Array) -> jax.Array:
    # With a batch axis, JAX 0.11 takes five times as long over a layer in bfloat16 on a CPU.
    y = (x.reshape(-1, x.shape[-1]) @ weights[name]).reshape(*x.shape[:-1], -1)
    bias = weights.get(f"{name}_bias")
    return y if bias is None else y + bias


def _norm(config: LlamaConfig, x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    inverse = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + config.norm_epsilon)
    return (wide * inverse).astype(x.dtype) * scale
