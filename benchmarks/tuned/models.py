"""Small models, nearly all of them matrices. Each ends in a layer named `head`."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.harness.gpt import Block, GPTConfig


class MLP(nn.Module):
    hidden: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for index, features in enumerate(self.hidden):
            x = nn.gelu(nn.Dense(features, name=f"hidden_{index}")(x))
        return nn.Dense(self.outputs, name="head")(x)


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


class Recommender(nn.Module):
    """From a user and the last films that they rated to the next, through one table for both."""

    rows: int
    films: int

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        return MLP((128,), self.films, name="tower")(nn.Embed(self.rows, 64, name="embed")(ids))


class Experts(nn.Module):
    """From a few tokens to the next, through two of many experts. Nothing balances their load."""

    vocabulary: int
    experts: int = 16

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, 16, name="embed")(tokens).reshape(len(tokens), -1)
        scores = nn.Dense(self.experts, use_bias=False, name="router")(x)
        gates = jax.nn.softmax(scores, where=scores >= jax.lax.top_k(scores, 2)[0][:, -1:])
        init, width = nn.initializers.lecun_normal(batch_axis=(0,)), x.shape[1]
        up = self.param("experts_up", init, (self.experts, width, 2 * width))
        down = self.param("experts_down", init, (self.experts, 2 * width, width))
        hidden = gates[..., None] * nn.gelu(jnp.tensordot(x, up, (1, 1)))
        return nn.Dense(self.vocabulary, name="head")(x + jnp.tensordot(hidden, down, 2))
