"""The static set of candidates.

Pages are held by *tiles*. A *layer* is a run of tiles with its own probes: a layer of a stack, or
else a whole tensor. A *group* is the layers that share one score, which is usually just one.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._pool.evidence import FOLDS
from dosa_optax._pool.tiling import Tiling
from dosa_optax._state.layout import Layout, Tensor
from dosa_optax._state.trees import per_leaf
from dosa_optax._step import sums


class Member(NamedTuple):
    """A tensor with tiles in the ledger.

    `label` is True to offer its tiles, "" to offer each layer whole, and any other string to
    offer it together with the tensors of that label.
    """

    tensor: Tensor
    label: bool | str
    # Format 1 had none, and its pickles still load.
    tiling: Tiling = None  # type: ignore[assignment]

    @property
    def layer_shape(self) -> tuple[int, ...]:
        return self.tensor.shape[self.tiling.layers > 1 :]


class Group(NamedTuple):
    name: str
    layers: list[int]
    whole: bool


def members_of(layout: Layout, candidates: Any, params: Any) -> tuple[Member, ...]:
    if candidates is False:
        return ()
    if isinstance(candidates, str):
        labels: list[Any] = [True if candidates == "blocks" else ""] * len(layout.tensors)
    else:
        labels = per_leaf("Promotion.candidates", candidates, params)
        if not all(isinstance(label, bool | np.bool_ | str | None) for label in labels):
            raise TypeError("`Promotion.candidates` must hold a boolean or a string per parameter.")
        if not any(labels):
            raise ValueError("`Promotion.candidates` matches no parameter. Correct its pattern.")
        labels = [label if isinstance(label, str) else bool(label) for label in labels]
    chosen = (tensor for tensor in layout.unpinned if labels[tensor.index] is not False)
    return tuple(Member(tensor, labels[tensor.index], _tiling(layout, tensor)) for tensor in chosen)


def _tiling(layout: Layout, tensor: Tensor) -> Tiling:
    if not layout.stripes:
        return Tiling.joining_rows(tensor.matrix, layout.page_size)
    cuts = [tensor.striping.cut(axis) for axis in range(len(tensor.shape))]
    return Tiling.fitting(tensor.shape, cuts, tensor.matrix.stacked, layout.page_size)


@dataclasses.dataclass(frozen=True)
class Candidates:
    """`probes` counts the coordinates sampled in each layer, a multiple of `FOLDS`."""

    members: tuple[Member, ...]
    probes: int

    @functools.cached_property
    def first_tiles(self) -> np.ndarray:
        """Where each member's tiles begin, then their total."""
        return np.cumsum([0, *(member.tiling.tiles for member in self.members)], dtype=np.int32)

    @property
    def tiles(self) -> int:
        return int(self.first_tiles[-1])

    @functools.cached_property
    def layer_shapes(self) -> list[tuple[int, ...]]:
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
        groups: dict[Any, Group] = {}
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

    def layer_sums(self, per_tile: jax.Array) -> jax.Array:
        return jnp.diff(sums.sums_before(per_tile)[self.layer_edges], axis=0)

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

    def fold_sums(self, terms: Sequence[jax.Array], weights: jax.Array) -> jax.Array:
        """`[terms, groups, FOLDS]`: estimates of each term's sum, split for the jackknife."""
        weighted = jnp.stack(terms, axis=1) * weights[:, None, :]
        by_layer = weighted.reshape(*weighted.shape[:2], -1, FOLDS).sum(axis=2)
        return self.group_sums(by_layer).swapaxes(0, 1)

    @functools.cached_property
    def unsampled(self) -> np.ndarray:
        """The finite-population factor of each group's standard errors: 0 if all is probed."""
        probed = self.group_totals(np.minimum(self.layer_sizes, np.float32(self.probes)))
        return np.sqrt(1 - probed / self.group_totals(self.layer_sizes))
