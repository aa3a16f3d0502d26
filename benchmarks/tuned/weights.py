"""The ways to hold a model's weights while it trains."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

import dosa_optax as dosa
from benchmarks.tuned.workloads import Tree


class Holder(Protocol):
    def split(self, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        """What trains, and what is frozen."""

    def join(self, trained: Tree, frozen: Tree) -> Tree:
        """The model's parameters, given what trains unpacked."""


class Whole(NamedTuple):
    """All of them train, in float32, in bfloat16, or packed from that."""

    bits: int = 32

    def split(self, params: Tree, key: jax.Array) -> tuple[Tree, None]:
        params = params if self.bits == 32 else optax.tree.cast(params, jnp.bfloat16)
        return dosa.pack(params, self.bits) if self.bits < 16 else params, None

    def join(self, trained: Tree, frozen: None) -> Tree:
        # The workload chooses the dtype of its products, so that only the weights differ.
        return optax.tree.cast(trained, jnp.float32)


class LoRA(NamedTuple):
    """Float32 adapters (Hu et al., arXiv 2106.09685) on each stack of kernels of an 8-bit model."""

    rank: int

    def split(self, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        def adapter(index: int, layers: int, rows: int, columns: int) -> tuple[jax.Array, ...]:
            down = jax.random.normal(jax.random.fold_in(key, index), (layers, rows, self.rank))
            return down * rows**-0.5, jnp.zeros((layers, self.rank, columns))

        kernels = [(name, x) for name, x in params["layers"].items() if x.ndim == 3]
        adapters = {name: adapter(k, *x.shape) for k, (name, x) in enumerate(kernels)}
        return adapters, Whole(8).split(params, key)[0]

    def join(self, trained: Tree, frozen: Tree) -> Tree:
        params = dosa.unpack(frozen)
        adapted = {name: params["layers"][name] + a @ b for name, (a, b) in trained.items()}
        return params | {"layers": params["layers"] | adapted}
