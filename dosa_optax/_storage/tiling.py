"""Views of a tensor as stripes and blocks. They only reshape, transpose and pad."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._maths.sketch import pad_last
from dosa_optax._maths.words import QUARTERS


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a tensor is cut up.

    Attributes:
      shape: the tensor's shape.
      stripes: the number of stripes along each mesh axis; empty without sharding.
      sharded_axes: for each mesh axis, the tensor axis that it shards, or None. Stripes follow
        that axis, so each lies on one device.
      slices: layers in a stack. No block spans two.
      span: elements in a quarter of a block, in one stripe; at most a page.
    """

    shape: tuple[int, ...]
    stripes: tuple[int, ...]
    sharded_axes: tuple[int | None, ...]
    slices: int
    span: int

    @property
    def cuts(self) -> tuple[int, ...]:
        """The part of each stripe count that divides its axis. Padding supplies the rest."""
        return tuple(
            1 if axis is None else math.gcd(self.shape[axis], count)
            for axis, count in zip(self.sharded_axes, self.stripes, strict=True)
        )

    @property
    def lanes(self) -> int:
        return math.prod(self.stripes) * self.slices

    @property
    def length(self) -> int:
        """Elements of one slice in one stripe."""
        return -(-math.prod(self.shape) // self.lanes)

    @property
    def blocks_per_slice(self) -> int:
        return -(-self.length // (QUARTERS * self.span))

    @property
    def blocks(self) -> int:
        return self.slices * self.blocks_per_slice

    def block_lengths(self) -> np.ndarray:
        """Elements of each block in one stripe; the last of a slice may be short."""
        starts = np.arange(self.blocks_per_slice, dtype=np.int64) * QUARTERS * self.span
        return np.tile(np.minimum(self.length - starts, QUARTERS * self.span), self.slices)

    def to_stripes(self, x: jax.Array) -> jax.Array:
        """`[*stripes, slices, length]`."""
        if not self.stripes:
            return x.reshape(self.slices, self.length)
        split, cuts_first, spare, interleave = self._striping()
        x = x.reshape(split).transpose(cuts_first).reshape(*self.cuts, self.slices, -1)
        x = pad_last(x, math.prod(spare) * self.length)
        x = x.reshape(*self.cuts, self.slices, *spare, self.length).transpose(interleave)
        return x.reshape(*self.stripes, self.slices, self.length)

    def from_stripes(self, x: jax.Array) -> jax.Array:
        if not self.stripes:
            return x.reshape(self.shape)
        split, cuts_first, spare, interleave = self._striping()
        padded = (*self.cuts, self.slices, *spare, self.length)
        x = x.reshape([padded[axis] for axis in interleave]).transpose(_inverse(interleave))
        unpadded = math.prod(self.shape) // math.prod(self.cuts) // self.slices
        x = x.reshape(*self.cuts, self.slices, -1)[..., :unpadded]
        x = x.reshape([split[axis] for axis in cuts_first]).transpose(_inverse(cuts_first))
        return x.reshape(self.shape)

    def to_blocks(self, x: jax.Array) -> jax.Array:
        """`[*stripes, blocks, 4, span]`, padded with zeros."""
        x = pad_last(self.to_stripes(x), self.blocks_per_slice * QUARTERS * self.span)
        return x.reshape(*self.stripes, self.blocks, QUARTERS, self.span)

    def from_blocks(self, x: jax.Array) -> jax.Array:
        return self.from_stripes(x.reshape(*self.stripes, self.slices, -1)[..., : self.length])

    def one_block(self, x: jax.Array, block: jax.Array, row: int) -> jax.Array:
        """`to_blocks(x)[block][None]` for an unsharded tensor whose rows have length `row`.

        It gathers runs that stay inside a row, which a CPU can vectorise; padding would not.
        """
        run = math.gcd(row, QUARTERS * self.span)
        runs, wanted = self.length // run, QUARTERS * self.span // run
        if runs >= 2**31 - wanted:
            return jax.lax.dynamic_index_in_dim(self.to_blocks(x), block)
        layer, position = (
            jnp.divmod(block, self.blocks_per_slice) if self.slices > 1 else (0, block)
        )
        chosen = position * wanted + jnp.arange(wanted, dtype=jnp.int32)
        inside = x.reshape(self.slices, runs, run).at[layer, jnp.minimum(chosen, runs - 1)]
        taken = jnp.where(chosen[:, None] < runs, inside.get(mode="promise_in_bounds"), 0)
        return taken.reshape(1, QUARTERS, self.span)

    def _striping(self) -> tuple[list[int], list[int], list[int], list[int]]:
        cut_of = dict(zip(self.sharded_axes, self.cuts, strict=True))
        # Each axis becomes (cut, rest); mesh axes that shard nothing get an axis of length one.
        split = [
            part
            for axis, size in enumerate(self.shape)
            for part in (cut_of.get(axis, 1), size // cut_of.get(axis, 1))
        ] + [1] * len(self.stripes)
        front = [
            2 * len(self.shape) + position if axis is None else 2 * axis
            for position, axis in enumerate(self.sharded_axes)
        ]
        cuts_first = front + [axis for axis in range(len(split)) if axis not in front]
        spare = [count // cut for count, cut in zip(self.stripes, self.cuts, strict=True)]
        rank = len(self.stripes)
        pairs = [axis for k in range(rank) for axis in (k, rank + 1 + k)]
        return split, cuts_first, spare, [*pairs, rank, 2 * rank + 1]


def _inverse(permutation: list[int]) -> list[int]:
    return np.argsort(permutation).tolist()
