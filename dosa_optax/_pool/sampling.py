"""One step's view of the candidates, at their probes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dosa_optax._pool import probes
from dosa_optax._pool.candidates import Candidates, Member
from dosa_optax._pool.rules import Rules
from dosa_optax._step import hashing


def sample(
    member: Member, first_tile: ArrayLike, count: int, seed: int, arrays: Any, layer: Any = None
) -> Any:
    """`[layers, count]` values from each of a tree of arrays that broadcast to this member."""
    numbers = np.uint32(seed), first_tile, layer
    return _sample(member.tensor.shape, member.tiling.layers, count, numbers, arrays)


def sample_all(candidates: Candidates, seed: int, arrays: dict[int, Any]) -> Any:
    """`[layers, probes]` values from each member's tree of arrays, given by tensor index."""
    pairs = zip(candidates.members, candidates.first_tiles, strict=False)
    parts = (
        sample(m, first, candidates.probes, seed, arrays[m.tensor.index]) for m, first in pairs
    )
    return jax.tree.map(lambda *layers: jnp.concatenate(layers), *parts)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sample(shape: tuple[int, ...], layers: int, count: int, numbers: Any, arrays: Any) -> Any:
    *seeds, layer = numbers
    return jax.tree.map(
        probes.view(shape, layers, count, hashing.derive_seed(*seeds), layer), arrays
    )


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Scales sums over `[layers, probes]` values up to the groups."""

    candidates: Candidates
    rules: Rules

    def fold_sums(self, *terms: jax.Array) -> jax.Array:
        weights = probes.weights(self.candidates.layer_shapes, self.candidates.probes)
        return self.candidates.fold_sums(terms, weights)
