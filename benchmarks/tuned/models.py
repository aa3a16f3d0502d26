"""Models whose gradients are sparse, which is where a factored second moment should be worst."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.quality.models import MLP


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
