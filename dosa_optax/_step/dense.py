"""One tensor's dense momentum: its arrays, and reading and writing them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._state.blueprint import beside
from dosa_optax._state.layout import Layout, Tensor
from dosa_optax._step import hashing, xla
from dosa_optax._step.formats import FORMATS, Format
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.packing import Packing

_MOST_PADDING = 1 / 32


class Stored(NamedTuple):
    """Floats alone; packed levels and each line's scale; or the two sides of a subspace."""

    values: Any
    factor: Any


@dataclasses.dataclass(frozen=True)
class DenseMomentum:
    format: Format
    matrix: Matrix
    axis: int

    @classmethod
    def of(cls, layout: Layout, tensor: Tensor, name: str) -> "DenseMomentum":
        """Packs neighbouring rows if it can: a TPU is slow at packing along the last axis."""
        matrix = tensor.matrix
        options = [
            cls(FORMATS[name], matrix, a) for a in matrix.row_axes[::-1] + matrix.column_axes
        ]

        def drawbacks(option: DenseMomentum) -> tuple[float, bool]:
            words, fields = math.prod(option.packing.words_shape), option.packing.fields
            padding = max(words * fields / tensor.size - 1, _MOST_PADDING)
            return padding, not option._keeps_sharding(layout, tensor)

        return min(options, key=drawbacks) if FORMATS[name].is_integer else options[0]

    @property
    def identity(self) -> list[Any]:
        return [self.format.name, self.axis]

    @property
    def bits(self) -> float:
        return self.format.bits

    @property
    def packing(self) -> Packing:
        return Packing(self.matrix.shape, self.axis, self.format.bits)

    def slots(self, layout: Layout, tensor: Tensor) -> Stored:
        if not self.format.is_integer:
            return Stored(beside(tensor, tensor.shape, self.format.name), None)
        words = beside(tensor, self.packing.words_shape, self.packing.dtype)
        if self._keeps_sharding(layout, tensor):
            words = dataclasses.replace(words, spec=tensor.spec)
        return Stored(words, beside(tensor, self.matrix.without(self.matrix.along), jnp.bfloat16))

    def read(self, stored: Stored) -> jax.Array:
        if not self.format.is_integer:
            return stored.values.astype(jnp.float32)
        return self.format.value(self.packing.unpack(stored.values), _scale(stored))

    def mean_square(self, stored: Stored) -> jax.Array:
        """Of each line of integer momentum."""
        levels = self.packing, stored.values, self.format.offset
        return xla.mean_square_of_levels(*levels, self.matrix.along) * _scale(stored) ** 2

    def write(
        self,
        stored: Stored,
        kept: jax.Array,
        added: jax.Array,
        mean_square: Callable[[], jax.Array],
        noise: hashing.Noise,
    ) -> Stored:
        """Stores `kept * momentum + added`.

        `mean_square` estimates that of each new line. Only integer formats ask for it.
        """
        if not self.format.is_integer:
            return Stored((kept * self.read(stored) + added).astype(self.format.name), None)

        def rounded(levels: jax.Array, terms: tuple[jax.Array, jax.Array]) -> jax.Array:
            return self.format.round_down(self.format.value(levels) * terms[0] + terms[1])

        scale, inverse = self.format.scale(mean_square())
        dither = hashing.uniform(xla.computed_once(hashing.noise(self.matrix.shape, *noise)))
        terms = kept * _scale(stored) * inverse, added * inverse + dither
        words = xla.rewrite_words(self.packing, rounded, stored.values, terms)
        return Stored(words, scale.astype(jnp.bfloat16))

    def holding(self, empty: Stored, values: jax.Array) -> Stored:
        """`values` in this format."""

        def mean_square() -> jax.Array:
            return jnp.mean(values * values, self.matrix.along, keepdims=True)

        return self.write(empty, jnp.float32(0), values, mean_square, hashing.Noise(jnp.uint32(0)))

    def _keeps_sharding(self, layout: Layout, tensor: Tensor) -> bool:
        """Whether no word straddles two stripes of the packed axis."""
        if self.axis >= len(tensor.spec) or not tensor.spec[self.axis]:
            return True
        stripes = dict(zip(layout.stripe_axes, layout.stripes, strict=True))
        count = stripes.get(tensor.spec[self.axis], max(layout.stripes))
        return tensor.shape[self.axis] % (self.packing.fields * count) == 0


def _scale(stored: Stored) -> jax.Array:
    return stored.factor.astype(jnp.float32)
