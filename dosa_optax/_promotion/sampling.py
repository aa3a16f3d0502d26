"""One step's view of the candidates, at their probes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dosa_optax._maths import hashing
from dosa_optax._maths.anchors import View
from dosa_optax._maths.numerics import opaque
from dosa_optax._promotion.candidates import Candidates
from dosa_optax._promotion.rules import Rules
from dosa_optax._storage import probes
from dosa_optax._storage.layout import Tensor


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Reads `[*stripes, blocks, probes]` values. `weights` scale their sums up to the blocks."""

    candidates: Candidates
    rules: Rules
    offsets: jax.Array
    weights: jax.Array
    header: jax.Array

    @classmethod
    def of(cls, state: Any) -> "Sampler":
        """The sampler for a state of `lcb_select`."""
        candidates, rules = state.blueprint.candidates, state.blueprint.rules
        seed = hashing.derive_seed(rules.seed)
        offsets, weights = probes.positions(candidates.lengths, candidates.probes, seed)
        return cls(candidates, rules, offsets, weights, state.header)

    def __call__(self, read: Callable[[Tensor, View], jax.Array]) -> jax.Array:
        parts = []
        for tensor in self.candidates.free:
            start = opaque(self.candidates.starts[tensor.index], self.header)
            offsets = jax.lax.dynamic_slice_in_dim(self.offsets, start, tensor.tiling.blocks)
            parts.append(read(tensor, functools.partial(probes.sample, tensor.tiling, offsets)))
        return jnp.concatenate(parts, axis=-2)

    def fold_sums(self, *terms: jax.Array) -> jax.Array:
        return self.candidates.fold_sums(terms, self.weights)
