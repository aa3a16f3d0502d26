"""The static set of candidates.

Pages are held by *blocks*. A *unit* is what one promotion serves: a block, or all the blocks of
a whole-tensor candidate. A *group* is a set of blocks whose probes are pooled into one score.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._maths.evidence import FOLDS
from dosa_optax._options import MOMENTUM_SIZES
from dosa_optax._storage.layout import Layout, Tensor
from dosa_optax._storage.trees import per_leaf

_PROBES_PER_GROUP = 512


class Member(NamedTuple):
    """A tensor with blocks in the ledger.

    `label` is True to offer its blocks, "" to offer each slice whole, another string to offer
    it together with the tensors of that label, and None if it is pinned.
    """

    tensor: Tensor
    label: bool | str | None

    @property
    def pinned(self) -> tuple[int, int]:
        """The pages of `v` and of momentum that each of its blocks holds for good."""
        pins = self.tensor.pins
        return 4 * ("v" in pins), sum(MOMENTUM_SIZES.get(pin, 0) for pin in pins)


class Group(NamedTuple):
    name: str
    blocks: list[int]
    whole: bool


def members_of(layout: Layout, candidates: Any, params: Any) -> tuple[Member, ...]:
    """Candidates first, then pinned tensors: probes cover a prefix of the ledger."""
    if isinstance(candidates, str):
        labels: list[Any] = [True if candidates == "blocks" else ""] * len(layout.tensors)
    else:
        labels = per_leaf("Promotion.candidates", candidates, params)
        if not all(isinstance(label, bool | np.bool_ | str | None) for label in labels):
            raise TypeError("`Promotion.candidates` must hold a boolean or a string per parameter.")
        if not any(labels):
            raise ValueError("`Promotion.candidates` matches no parameter. Correct its pattern.")
        labels = [label if isinstance(label, str) else bool(label) for label in labels]
    free = [t for t in layout.upgradable if not t.pins and labels[t.index] is not False]
    return (
        *(Member(tensor, labels[tensor.index]) for tensor in free),
        *(Member(tensor, None) for tensor in layout.upgradable if tensor.pins),
    )


@dataclasses.dataclass(frozen=True)
class Candidates:
    """`probes` counts the coordinates sampled in each stripe of a block."""

    members: tuple[Member, ...]
    probes: int

    @property
    def free(self) -> list[Tensor]:
        return [member.tensor for member in self.members if member.label is not None]

    @functools.cached_property
    def starts(self) -> dict[int, int]:
        """The first block of each member, by tensor index."""
        counts = [member.tensor.tiling.blocks for member in self.members]
        firsts = np.cumsum([0, *counts]).tolist()
        return {m.tensor.index: first for m, first in zip(self.members, firsts, strict=False)}

    @functools.cached_property
    def pinned(self) -> np.ndarray:
        """`[blocks, 2]` pinned page counts."""
        counts = [member.tensor.tiling.blocks for member in self.members]
        pages = np.array([member.pinned for member in self.members], np.int32).reshape(-1, 2)
        return np.repeat(pages, counts, axis=0)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Elements in one stripe of each unpinned block."""
        return _join([tensor.tiling.block_lengths() for tensor in self.free])

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """Elements of every block over all stripes, as floats: their sums pass 2**31."""
        tilings = [member.tensor.tiling for member in self.members]
        return _join([t.block_lengths() * np.prod(t.stripes) for t in tilings]).astype(np.float32)

    @functools.cached_property
    def groups(self) -> list[Group]:
        groups: dict[Any, Group] = {}
        for tensor, label in self.members:
            tiling = tensor.tiling
            blocks = self.starts[tensor.index] + np.arange(tiling.blocks).reshape(tiling.slices, -1)
            if isinstance(label, str) and label:
                groups.setdefault(label, Group(label, [], True)).blocks.extend(blocks.ravel())
            elif label is not None:
                probes = tiling.blocks_per_slice * self.probes * int(np.prod(tiling.stripes))
                parts = np.clip(probes // _PROBES_PER_GROUP, 1, tiling.blocks_per_slice)
                for layer, in_layer in enumerate(blocks):
                    runs = np.array_split(in_layer, parts if label else 1)
                    for part, run in enumerate(runs):
                        name = tensor.name + (f"[{layer}]" if tiling.slices > 1 else "")
                        name += f" part {part + 1}/{len(runs)}" if len(runs) > 1 else ""
                        groups[tensor.index, layer, part] = Group(name, list(run), not label)
        return list(groups.values())

    @functools.cached_property
    def group_of_block(self) -> np.ndarray:
        return _owners([group.blocks for group in self.groups])

    @functools.cached_property
    def unit_of_block(self) -> np.ndarray:
        units = [[g.blocks] if g.whole else [[block] for block in g.blocks] for g in self.groups]
        return _owners([unit for of_group in units for unit in of_group])

    @functools.cached_property
    def group_sizes(self) -> np.ndarray:
        return self.total_by(self.group_of_block)

    def total_by(self, owner_of_block: np.ndarray) -> np.ndarray:
        """Elements of each group or unit."""
        return np.bincount(owner_of_block, self.sizes[: len(owner_of_block)]).astype(np.float32)

    def group_sums(self, per_block: jax.Array) -> jax.Array:
        """Sums the leading axis by group. A gather, unlike a scatter, adds in a fixed order."""
        table = np.full((len(self.groups), max(len(g.blocks) for g in self.groups)), 2**31 - 1)
        for row, group in zip(table, self.groups, strict=True):
            row[: len(group.blocks)] = group.blocks
        return per_block.at[table.astype(np.int32)].get(mode="fill", fill_value=0).sum(axis=1)

    def fold_sums(self, terms: Sequence[jax.Array], weights: jax.Array) -> jax.Array:
        """`[terms, groups, FOLDS]`: estimates of each term's sum, split for the jackknife."""
        stacked = jnp.stack(terms, axis=-2)
        by_probe = stacked.sum(axis=tuple(range(stacked.ndim - 3))) * weights[:, None, :]
        folds = jax.nn.one_hot(jnp.arange(weights.size).reshape(weights.shape) % FOLDS, FOLDS)
        by_block = jnp.matmul(by_probe, folds.astype(jnp.float32), precision="highest")
        return self.group_sums(by_block).swapaxes(0, 1)

    @functools.cached_property
    def unsampled(self) -> np.ndarray:
        """The finite-population factor of each group's standard errors: 0 if all is probed."""
        probed = np.bincount(self.group_of_block, np.minimum(self.lengths, self.probes))
        share = probed / np.bincount(self.group_of_block, self.lengths)
        return np.sqrt(1 - share).astype(np.float32)


def _join(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if arrays else np.zeros(0, np.int64)


def _owners(sets: list[list[int]]) -> np.ndarray:
    owners = np.zeros(sum(map(len, sets)), np.int32)
    for owner, blocks in enumerate(sets):
        owners[blocks] = owner
    return owners
