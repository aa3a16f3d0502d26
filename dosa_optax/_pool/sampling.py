"""One step's view of the candidates, at their probes."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._pool import probes
from dosa_optax._pool.candidates import Candidates
from dosa_optax._pool.rules import Rules
from dosa_optax._step import hashing
from dosa_optax._step.layers import Layer, Tree


def sample(
    shape: tuple[int, ...],
    layers: int,
    count: int,
    seeds: tuple[int, ArrayLike],
    arrays: Tree,
    layer: Layer = None,
) -> Tree:
    """`[layers, count]` values from each of a tree of arrays that broadcast to `shape`.

    `seeds` are the rules' and the number of the tensor's first tile.
    """
    view = probes.view(shape, layers, count, hashing.derive_seed(*seeds), layer)
    return jax.tree.map(view, arrays)


def sample_all(candidates: Candidates, seed: int, arrays: dict[int, Tree]) -> Tree:
    """`[layers, probes]` values from each member's tree of arrays, given by tensor index."""
    parts = (
        sample(t.shape, tiling.layers, candidates.probes, (int(seed), first), arrays[t.index])
        for (t, _, tiling), first in zip(candidates.members, candidates.first_tiles, strict=False)
    )
    return jax.tree.map(lambda *layers: jnp.concatenate(layers), *parts)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Scales sums over `[layers, probes]` values up to the groups."""

    candidates: Candidates
    rules: Rules

    def fold_sums(self, *terms: jax.Array) -> jax.Array:
        weights = probes.weights(self.candidates.layer_shapes, self.candidates.probes)
        return self.candidates.fold_sums(terms, weights)
