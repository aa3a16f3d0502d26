"""GPT-2's architecture in Flax, at any size."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

_INIT = nn.initializers.normal(0.02)


@dataclasses.dataclass(frozen=True)
class GPTConfig:
    """The defaults describe GPT-2 small."""

    vocabulary: int = 50257
    context: int = 1024
    width: int = 768
    depth: int = 12
    heads: int = 12
    tie_head: bool = True
    use_bias: bool = True
    norm_epsilon: float = 1e-5
    mlp_width: int | None = None
    """None is four times the width."""
    dtype: DTypeLike | None = None
    """That of the matrix products. None is the parameters'."""

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"width must be a multiple of {self.heads} heads, got {self.width}.")


DISTILGPT2 = GPTConfig(depth=6)
GPT2 = GPTConfig()
GPT2_MEDIUM = GPTConfig(width=1024, depth=24, heads=16)


def _dense(config: GPTConfig, features: int, name: str) -> nn.Dense:
    return nn.Dense(
        features, use_bias=config.use_bias, dtype=config.dtype, kernel_init=_INIT, name=name
    )


def _norm(config: GPTConfig, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(config.norm_epsilon, use_bias=config.use_bias, name=name)


class Block(nn.Module):
    """Pre-norm self-attention and MLP, on `[batch, length, width]`."""

    config: GPTConfig
    causal: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        qkv = _dense(config, 3 * config.width, "qkv")(_norm(config, "attention_norm")(x))
        query, key, value = jnp.unstack(qkv.reshape(*x.shape[:2], 3, config.heads, -1), axis=2)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=self.causal)
        x += _dense(config, config.width, "attention_out")(attended.reshape(x.shape))
        mlp_in = _dense(config, config.mlp_width or 4 * config.width, "mlp_in")
        hidden = nn.gelu(mlp_in(_norm(config, "mlp_norm")(x)))
        return x + _dense(config, config.width, "mlp_out")(hidden)


class GPT(nn.Module):
    """Maps tokens `[batch, length]` to next-token logits. It has no dropout."""

    config: GPTConfig

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        config = self.config
        embedding = nn.Embed(config.vocabulary, config.width, embedding_init=_INIT, name="tokens")
        positions = self.param("positions", _INIT, (config.context, config.width))
        x = embedding(tokens) + positions[: tokens.shape[1]]
        for index in range(config.depth):
            x = Block(config, name=f"block_{index}")(x)
        x = _norm(config, "final_norm")(x)
        if config.tie_head:
            return embedding.attend(x)
        return _dense(dataclasses.replace(config, use_bias=False), config.vocabulary, "head")(x)


def init_params(config: GPTConfig, key: jax.Array) -> Any:
    return GPT(config).lazy_init(key, jax.ShapeDtypeStruct((1, 1), jnp.int32))["params"]


def param_shapes(config: GPTConfig) -> Any:
    """The parameters as `ShapeDtypeStruct`s, with nothing allocated or downloaded."""
    return jax.eval_shape(lambda: init_params(config, jax.random.key(0)))


def next_token_loss(config: GPTConfig, params: Any, windows: jax.Array) -> jax.Array:
    """Mean cross-entropy, in nats, of each window's tokens after its first."""
    logits = jnp.asarray(GPT(config).apply({"params": params}, windows[:, :-1]), jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()
