"""The static set of candidates.

Pages are held by *tiles*. A *layer* is a run of tiles with its own probes: a layer of a stack, or
else a whole tensor. A *group* is the layers that share one score, which is usually just one.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._core.noise import derive_seed
from dosa_optax._core.numerics import Shape
from dosa_optax._core.trees import Mask, Tree, per_leaf
from dosa_optax._layout.tensors import Layout, Tensor
from dosa_optax._pool import probes
from dosa_optax._pool.evidence import FOLDS
from dosa_optax._pool.probes import Places
from dosa_optax._pool.tiling import Tiling


class Member(NamedTuple):
    """A tensor with tiles in the ledger.

    `label` is True to offer its tiles, "" to offer each layer whole, and any other string to
    offer it together with the tensors of that label.
    """

    tensor: Tensor
    label: bool | str
    tiling: Tiling

    @property
    def layer_shape(self) -> Shape:
        return self.tensor.shape[1:] if self.tiling.layered else self.tensor.shape


class Group(NamedTuple):
    name: str
    layers: list[int]
    whole: bool


def members_of(layout: Layout, candidates: Mask, params: Tree, tile: int) -> tuple[Member, ...]:
    """`tile` is the most elements that one may have."""
    if isinstance(candidates, str):
        labels: list[bool | str] = [True if candidates == "blocks" else ""] * len(layout.tensors)
    else:
        labels = per_leaf("Promotion.candidates", candidates, params)
        if not all(isinstance(label, bool | np.bool_ | str | None) for label in labels):
            raise TypeError("`Promotion.candidates` must hold a boolean or a string per parameter.")
        if not any(labels):
            raise ValueError("`Promotion.candidates` matches no parameter. Correct its pattern.")
        labels = [label if isinstance(label, str) else bool(label) for label in labels]
    chosen = (tensor for tensor in layout.unpinned if labels[tensor.index] is not False)
    return tuple(Member(t, labels[t.index], Tiling.fitting(t, tile)) for t in chosen)


@dataclasses.dataclass(frozen=True)
class Candidates:
    """`probes` counts the coordinates sampled in each layer, a multiple of `FOLDS`."""

    members: tuple[Member, ...]
    probes: int
    seed: int

    @functools.cached_property
    def first_tiles(self) -> np.ndarray:
        """Where each member's tiles begin, then their total."""
        return np.cumsum([0, *(member.tiling.tiles for member in self.members)], dtype=np.int32)

    @property
    def tiles(self) -> int:
        return int(self.first_tiles[-1])

    @functools.cached_property
    def layer_shapes(self) -> list[Shape]:
        return [m.layer_shape for m in self.members for _ in range(m.tiling.layers)]

    @functools.cached_property
    def layer_sizes(self) -> np.ndarray:
        """As floats: their sums pass 2**31."""
        return np.array([math.prod(shape) for shape in self.layer_shapes], np.float32)

    @functools.cached_property
    def layer_tiles(self) -> np.ndarray:
        tilings = [member.tiling for member in self.members]
        counts = np.array([tiling.tiles // tiling.layers for tiling in tilings], np.int32)
        return np.repeat(counts, [tiling.layers for tiling in tilings])

    @functools.cached_property
    def layer_edges(self) -> np.ndarray:
        """Where each layer's tiles begin, then their total."""
        return np.cumsum([0, *self.layer_tiles], dtype=np.int32)

    @functools.cached_property
    def groups(self) -> list[Group]:
        groups: dict[str | int, Group] = {}
        layers = [(m, k) for m in self.members for k in range(m.tiling.layers)]
        for layer, ((tensor, label, tiling), place) in enumerate(layers):
            if isinstance(label, str) and label:
                groups.setdefault(label, Group(label, [], True)).layers.append(layer)
            else:
                name = tensor.name + (f"[{place}]" if tiling.layers > 1 else "")
                groups[layer] = Group(name, [layer], not label)
        return list(groups.values())

    @functools.cached_property
    def group_of_layer(self) -> np.ndarray:
        owners = np.zeros(len(self.layer_shapes), np.int32)
        for owner, group in enumerate(self.groups):
            owners[group.layers] = owner
        return owners

    def group_totals(self, per_layer: np.ndarray) -> np.ndarray:
        return np.bincount(self.group_of_layer, per_layer).astype(per_layer.dtype)

    @functools.cached_property
    def layer_of_tile(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.layer_tiles), dtype=np.int32), self.layer_tiles)

    @functools.cached_property
    def places(self) -> dict[int, Places]:
        """Where the probes lie, by tensor index."""
        return {
            tensor.index: probes.places(
                tensor.shape, tiling.layered, self.probes, derive_seed(self.seed, int(first))
            )
            for (tensor, _, tiling), first in zip(self.members, self.first_tiles, strict=False)
        }

    def by_member(self, per_tile: jax.Array) -> dict[int, jax.Array]:
        """By tensor index, a member's values in the shape of its grid of tiles."""
        parts = zip(self.members, jnp.split(per_tile, self.first_tiles[1:-1]), strict=True)
        return {member.tensor.index: part.reshape(member.tiling.grid) for member, part in parts}

    def sample(self, arrays: dict[int, jax.Array]) -> jax.Array:
        """`[layers, probes]` values, from an array for each member that broadcasts to it."""
        return self.joined({k: probes.take(each, arrays[k]) for k, each in self.places.items()})

    def joined(self, samples: dict[int, jax.Array]) -> jax.Array:
        return jnp.concatenate([samples[k].reshape(-1, self.probes) for k in self.places])

    def layer_sums(self, marked: jax.Array) -> jax.Array:
        return jnp.diff(marked_before(marked)[self.layer_edges])

    def layer_shares(self, per_tile: jax.Array) -> jax.Array:
        """The share of each layer's tiles that are marked."""
        return self.layer_sums(per_tile) / self.layer_tiles.astype(np.float32)

    def group_sums(self, per_layer: jax.Array) -> jax.Array:
        """Sums the leading axis by group. A gather, unlike a scatter, adds in a fixed order."""
        if len(self.groups) == len(per_layer):
            return per_layer
        table = np.full((len(self.groups), max(len(g.layers) for g in self.groups)), 2**31 - 1)
        for row, group in zip(table, self.groups, strict=True):
            row[: len(group.layers)] = group.layers
        taken = per_layer.at[table.astype(np.int32)].get(mode="fill", fill_value=0)
        return taken.sum(axis=1, dtype=per_layer.dtype)

    def fold_sums(self, *terms: jax.Array) -> jax.Array:
        """`[terms, groups, FOLDS]`: from the probes, each term's sum, split for the jackknife."""
        weights = probes.weights(self.layer_shapes, self.probes)
        weighted = jnp.stack(terms, axis=1) * weights[:, None, :]
        by_layer = weighted.reshape(*weighted.shape[:2], -1, FOLDS).sum(axis=2)
        return self.group_sums(by_layer).swapaxes(0, 1)

    @functools.cached_property
    def unsampled(self) -> np.ndarray:
        """The finite-population factor of each group's standard errors: 0 if all is probed."""
        probed = self.group_totals(np.minimum(self.layer_sizes, np.float32(self.probes)))
        return np.sqrt(1 - probed / self.group_totals(self.layer_sizes))


def marked_before(marked: jax.Array) -> jax.Array:
    """How many are marked before each entry, then the total."""
    return jnp.cumulative_sum(marked.astype(jnp.int32), dtype=jnp.int32, include_initial=True)
