"""Small models with few tensors, nearly all of them matrices. Each ends in a layer named `head`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.gpt import Block, GPTConfig


def _dense_stack(x: jax.Array, hidden: tuple[int, ...], outputs: int) -> jax.Array:
    x = x.reshape(len(x), -1)
    for index, features in enumerate(hidden):
        x = nn.gelu(nn.Dense(features, name=f"hidden_{index}")(x))
    return nn.Dense(outputs, name="head")(x)


class MLP(nn.Module):
    hidden: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return _dense_stack(x, self.hidden, self.outputs)


class ViT(nn.Module):
    """A vision transformer on square NHWC images, with mean pooling."""

    classes: int
    patch: int = 8
    width: int = 64
    depth: int = 2

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        batch, side = len(images), images.shape[1] // self.patch
        patches = images.reshape(batch, side, self.patch, side, -1).swapaxes(2, 3)
        x = nn.Dense(self.width, use_bias=False, name="patches")(
            patches.reshape(batch, side**2, -1)
        )
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        config = GPTConfig(width=self.width, heads=2, use_bias=False)
        for index in range(self.depth):
            x = Block(config, causal=False, name=f"block_{index}")(x)
        pooled = nn.LayerNorm(use_bias=False, name="final_norm")(x).mean(axis=1)
        return nn.Dense(self.classes, use_bias=False, name="head")(pooled)


class NGram(nn.Module):
    """Predicts a token from the embeddings of a fixed number before it."""

    vocabulary: int
    embedding_width: int = 32
    hidden: tuple[int, ...] = (128, 128)

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.embedding_width, name="tokens")(tokens)
        return _dense_stack(x, self.hidden, self.vocabulary)


class NeuralField(nn.Module):
    """Maps positions to colours, through fixed sinusoids of `frequencies` `[2, count]`."""

    frequencies: np.ndarray
    hidden: tuple[int, ...]

    @nn.compact
    def __call__(self, positions: jax.Array) -> jax.Array:
        phases = positions @ self.frequencies
        return _dense_stack(jnp.hstack([jnp.sin(phases), jnp.cos(phases)]), self.hidden, 3)
