"""A tensor as flat stripes, each of which lies on one device. It only moves and pads data."""

import dataclasses
import math

import jax
import numpy as np

from dosa_optax._core.numerics import pad_axis


@dataclasses.dataclass(frozen=True)
class Striping:
    """How a tensor is cut into stripes.

    Attributes:
      shape: the tensor's shape.
      stripes: the number of stripes along each mesh axis; empty without sharding.
      sharded_axes: for each mesh axis, the tensor axis that it shards, or None. Stripes follow
        that axis, so each lies on one device.
      layers: the parts of the first axis that stay apart.
    """

    shape: tuple[int, ...]
    stripes: tuple[int, ...]
    sharded_axes: tuple[int | None, ...]
    layers: int

    @property
    def cuts(self) -> tuple[int, ...]:
        """The part of each stripe count that divides its axis. Padding supplies the rest."""
        return tuple(
            1 if axis is None else math.gcd(self.shape[axis], count)
            for axis, count in zip(self.sharded_axes, self.stripes, strict=True)
        )

    def cut(self, axis: int) -> int:
        """The stripes along one of the tensor's axes."""
        return dict(zip(self.sharded_axes, self.cuts, strict=True)).get(axis, 1)

    @property
    def parts(self) -> int:
        return math.prod(self.stripes) * self.layers

    @property
    def length(self) -> int:
        """Elements of one layer in one stripe."""
        return -(-math.prod(self.shape) // self.parts)

    def to_stripes(self, x: jax.Array) -> jax.Array:
        """`[*stripes, layers, length]`."""
        if not self.stripes:
            return x.reshape(self.layers, self.length)
        split, cuts_first, spare, interleave = self._striping()
        x = x.reshape(split).transpose(cuts_first).reshape(*self.cuts, self.layers, -1)
        x = pad_axis(x, -1, math.prod(spare) * self.length)
        x = x.reshape(*self.cuts, self.layers, *spare, self.length).transpose(interleave)
        return x.reshape(*self.stripes, self.layers, self.length)

    def from_stripes(self, x: jax.Array) -> jax.Array:
        if not self.stripes:
            return x.reshape(self.shape)
        split, cuts_first, spare, interleave = self._striping()
        padded = (*self.cuts, self.layers, *spare, self.length)
        x = x.reshape([padded[axis] for axis in interleave]).transpose(_inverse(interleave))
        unpadded = math.prod(self.shape) // math.prod(self.cuts) // self.layers
        x = x.reshape(*self.cuts, self.layers, -1)[..., :unpadded]
        x = x.reshape([split[axis] for axis in cuts_first]).transpose(_inverse(cuts_first))
        return x.reshape(self.shape)

    def _striping(self) -> tuple[list[int], list[int], list[int], list[int]]:
        # Each axis becomes (cut, rest); mesh axes that shard nothing get an axis of length one.
        split = [
            part
            for axis, size in enumerate(self.shape)
            for part in (self.cut(axis), size // self.cut(axis))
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
