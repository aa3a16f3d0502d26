"""Integer levels narrower than a byte, packed along one axis into 32-bit words."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._core.numerics import pad_axis


class Packing(NamedTuple):
    """Neighbours along `axis` share a word, the first in its lowest *field*.

    Levels of 8 bits are plain int8: one field to a word. Those of 6 bits go five to a word, and
    every 64 of them start a new one, so that the words divide among devices as the levels do.
    """

    shape: tuple[int, ...]
    axis: int
    bits: int

    @property
    def fields(self) -> int:
        return 1 if self.bits == 8 else 32 // self.bits

    @property
    def block(self) -> int:
        """The fewest levels that always have their words to themselves."""
        return 64 if self.bits == 6 else self.fields

    @property
    def spare(self) -> int:
        """The unused fields at the end of each block."""
        return -self.block % self.fields

    @property
    def dtype(self) -> str:
        return "int8" if self.bits == 8 else "int32"

    @property
    def words_shape(self) -> tuple[int, ...]:
        size = self.shape[self.axis]
        places = size + size // self.block * self.spare
        return self._resized(self.shape, -(-places // self.fields))

    def field(self, words: jax.Array, index: int | jax.Array) -> jax.Array:
        """The signed levels in one field of each word."""
        return words.astype(jnp.int32) << 32 - self.bits * (index + 1) >> 32 - self.bits

    def placed(self, levels: jax.Array, index: int | jax.Array) -> jax.Array:
        """Words that hold `levels` in one field, and zeros in the others."""
        return ((levels & 2**self.bits - 1) << self.bits * index).astype(self.dtype)

    def grouped(self, x: jax.Array) -> jax.Array:
        """With an axis of fields after `axis`. An array that is broadcast along it stays so."""
        if x.shape[self.axis] == 1:
            return jnp.expand_dims(x, self.axis)
        words = self.words_shape[self.axis]
        if self.spare:
            x = self._reblocked(x, self.block, self.block + self.spare, words * self.fields)
        padded = pad_axis(x, self.axis, words * self.fields)
        return padded.reshape(self._resized(x.shape, words, self.fields))

    def part(self, grouped: jax.Array, index: int) -> jax.Array:
        """The elements that go to one field. The axis of fields stays."""
        axis = self.axis + 1
        return jax.lax.index_in_dim(grouped, index % grouped.shape[axis], axis)

    def gathered(self, x: jax.Array, index: int) -> jax.Array:
        """The same from an array that is not grouped. Spare fields repeat the last element."""
        if (size := x.shape[self.axis]) > 1:
            places = jnp.arange(self.words_shape[self.axis], dtype=jnp.int32) * self.fields + index
            if self.spare:
                places -= places // (self.block + self.spare) * self.spare
            at = (*[slice(None)] * self.axis, jnp.minimum(places, size - 1))
            x = x.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return x

    def ungrouped(self, x: jax.Array) -> jax.Array:
        merged = x.reshape(self._resized(x.shape[: self.axis] + x.shape[self.axis + 1 :], -1))
        size = min(self.shape[self.axis], merged.shape[self.axis])
        if self.spare:
            return self._reblocked(merged, self.block + self.spare, self.block, size)
        return jax.lax.slice_in_dim(merged, 0, size, axis=self.axis)

    def unpack(self, words: jax.Array) -> jax.Array:
        if self.fields == 1:
            return words.astype(jnp.int32)
        # The shifts take no arithmetic. A GPU would otherwise store them for all tensors, and join
        # the kernels that read them, which then compile slowly and wait for several gradients.
        shifts = jax.lax.slice(jax.lax.iota(jnp.int32, 32), (32 % self.bits,), (32,), (self.bits,))
        shifts = shifts[::-1].reshape(self._resized((1,) * len(self.shape), 1, self.fields))
        return self.ungrouped(jnp.expand_dims(words, self.axis + 1) << shifts >> 32 - self.bits)

    def pack(self, levels: jax.Array) -> jax.Array:
        fields = self.placed(self.grouped(levels), self._indices())
        return jnp.sum(fields, self.axis + 1, dtype=self.dtype)

    def _reblocked(self, x: jax.Array, old: int, new: int, size: int) -> jax.Array:
        """The first `size` along `axis`, once each `old` elements are cut or padded to `new`."""
        axis, blocks = self.axis, -(-x.shape[self.axis] // old)
        apart = pad_axis(x, axis, blocks * old).reshape(self._resized(x.shape, blocks, old))
        apart = jax.lax.slice_in_dim(pad_axis(apart, axis + 1, max(old, new)), 0, new, 1, axis + 1)
        return jax.lax.slice_in_dim(apart.reshape(self._resized(x.shape, -1)), 0, size, axis=axis)

    def _indices(self) -> jax.Array:
        shape = self._resized((1,) * len(self.shape), 1, self.fields)
        return jax.lax.broadcasted_iota(jnp.int32, shape, self.axis + 1)

    def _resized(self, shape: tuple[int, ...], *sizes: int) -> tuple[int, ...]:
        return (*shape[: self.axis], *sizes, *shape[self.axis + 1 :])
