"""How momentum is stored: in floats, or in a few bits with a scale a line (our extension).

Integer momentum follows Praxis's Adafactor (8 bits) and Li, Chen and Zhu, "Memory Efficient
Optimizers with 4-bit States", 2023.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from dosa_optax._core import xla
from dosa_optax._core.noise import Noise, at_random
from dosa_optax._core.numerics import TINY, Shape, narrow, ratio, straight_through, widen
from dosa_optax._core.packing import Packing
from dosa_optax._layout.matrix import Matrix, without
from dosa_optax._moments.direction import Direction, Sizes
from dosa_optax._moments.scalars import Scalars


class Format(NamedTuple):
    """A floating-point dtype, or integer *levels* times a scale.

    Attributes:
      spacing: the distance between levels, as a multiple of the line's RMS; 0 for floats.
      longest_decay: the largest `b1` at which the roundings, which pile up, do not swamp it.
    """

    bits: int
    spacing: float = 0.0
    longest_decay: float = 1.0


# From the narrowest to the widest.
FORMATS = {
    "int2": Format(2, spacing=1.0, longest_decay=0.925),
    "int4": Format(4, spacing=0.35, longest_decay=0.965),
    "int6": Format(6, spacing=1 / 8, longest_decay=0.995),
    "int8": Format(8, spacing=1 / 16, longest_decay=0.999),
    "bfloat16": Format(16),
    "float32": Format(32),
}


class Stored(NamedTuple):
    """Floats alone; packed levels and each line's scale; or the two sides of a subspace."""

    values: jax.Array
    factor: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Momentum:
    """The average of the *clipped direction*, as in LaProp (arXiv 2002.04839).

    Its values are then of order one, which suits few bits, and stay valid when `v` is replaced.
    This class stores them as floats, and its subclasses in less.
    """

    matrix: Matrix
    name: str

    @property
    def bits(self) -> float:
        """For each element of the tensor."""
        return FORMATS[self.name].bits

    def shapes(self, shape: Shape) -> list[tuple[Shape, DTypeLike]]:
        """Shape and dtype of each stored array."""
        return [(shape, self.name)]

    def average(
        self, old: Stored, direction: Direction, scalars: Scalars, noise: Noise, nesterov: bool
    ) -> tuple[jax.Array, Stored]:
        """`m = decay * m + (1 - decay) * d`. Returns the step, which is `m`, and `m` as stored."""
        decay, clip, shape = self.decay(scalars), direction.clip(scalars), direction.grad.shape
        new = self.added(old, decay, clip, direction, scalars, noise)
        step = self.read(new, shape)
        if nesterov:
            d = clip * xla.read_again(direction, new.values).elements(scalars.hyper)
            step = decay * step + (1 - decay) * d
        return step, new

    def ahead(
        self, old: Stored, direction: Direction, scalars: Scalars, noise: Noise
    ) -> tuple[jax.Array, Stored]:
        """Nesterov's form, for a step that is stored in the gradient's dtype, to orthogonalise."""
        step, new = self.average(old, direction, scalars, noise, nesterov=True)
        return narrow(step, direction.grad.dtype), new

    def decay(self, scalars: Scalars) -> jax.Array:
        """A `b1` that was traced at `init` may be longer than the format can hold."""
        return jnp.minimum(scalars.decay, FORMATS[self.name].longest_decay)

    def added(
        self,
        old: Stored,
        decay: jax.Array,
        clip: jax.Array,
        direction: Direction,
        scalars: Scalars,
        noise: Noise,
    ) -> Stored:
        shape, elements = direction.grad.shape, direction.elements(scalars.hyper)
        exact = decay * self.read(old, shape) + (1 - decay) * clip * elements
        return self.holding(exact, noise)

    def read(self, stored: Stored, shape: Shape) -> jax.Array:
        return stored.values.astype(jnp.float32)

    def holding(self, values: jax.Array, noise: Noise) -> Stored:
        """`values` in this format. Rounded to nearest, a slow decay would be lost."""
        if self.name == "bfloat16":
            rounded = at_random(values, self.name, noise.words(values.shape))
            values = straight_through(rounded, values)
        return Stored(values.astype(self.name))


@dataclasses.dataclass(frozen=True)
class Levels(Momentum):
    """Integers times a scale for each line. Neighbours along `axis` share a word."""

    axis: int

    # What is added to each level.
    offset = 0.0

    def packing(self, shape: Shape) -> Packing:
        return Packing(shape, self.axis % len(shape), FORMATS[self.name].bits)

    def shapes(self, shape: Shape) -> list[tuple[Shape, DTypeLike]]:
        packing = self.packing(shape)
        return [
            (packing.words_shape, packing.dtype),
            (without(shape, self.matrix.along), "bfloat16"),
        ]

    def average(
        self, old: Stored, direction: Direction, scalars: Scalars, noise: Noise, nesterov: bool
    ) -> tuple[jax.Array, Stored]:
        step, new = super().average(old, direction, scalars, noise, nesterov)
        return self._differentiable(step, direction, scalars), new

    def ahead(
        self, old: Stored, direction: Direction, scalars: Scalars, noise: Noise
    ) -> tuple[jax.Array, Stored]:
        """The step comes first, free of the newest rounding, and `m` is worked out from it."""
        decay, clip, shape = self.decay(scalars), direction.clip(scalars), direction.grad.shape
        d = clip * direction.elements(scalars.hyper)
        step = decay**2 * self.read(old, shape) + (1 - decay**2) * d
        step = narrow(self._differentiable(step, direction, scalars), direction.grad.dtype)
        scale = self._next_scale(old, shape, direction.sizes, clip, decay)
        old, step = xla.finished((old, step), scalars.step)
        new = self._rounded(old, decay / (1 + decay), 1 / (1 + decay), widen(step), scale, noise)
        new, step = xla.finished((new, step), scalars.step)
        return step, new

    def added(
        self,
        old: Stored,
        decay: jax.Array,
        clip: jax.Array,
        direction: Direction,
        scalars: Scalars,
        noise: Noise,
    ) -> Stored:
        elements = direction.elements(scalars.hyper)
        scale = self._next_scale(old, elements.shape, direction.sizes, clip, decay)
        new = self._rounded(old, decay, (1 - decay) * clip, elements, scale, noise)
        # A CPU would do all this again in the pass that applies the step.
        return xla.finished(new, scalars.step)

    def read(self, stored: Stored, shape: Shape) -> jax.Array:
        return self._value(self.packing(shape).unpack(stored.values)) * _scale(stored)

    def holding(self, values: jax.Array, noise: Noise) -> Stored:
        rms = jnp.sqrt(jnp.mean(values * values, self.matrix.along, keepdims=True))
        empty = Stored(*(jnp.zeros(*each) for each in self.shapes(values.shape)))
        scale = FORMATS[self.name].spacing * rms
        return self._rounded(empty, jnp.float32(0), jnp.float32(1), values, scale, noise)

    def _value(self, levels: jax.Array) -> jax.Array:
        value = levels.astype(jnp.float32)
        return value + self.offset if self.offset else value

    def _next_scale(
        self, old: Stored, shape: Shape, sizes: Sizes, clip: jax.Array, decay: jax.Array
    ) -> jax.Array:
        """Suits the RMS that each line is about to have, leaving its idle elements out.

        The correlation of its two terms would cost a pass, and is caught up with a step later.
        """

        def square(levels: jax.Array) -> jax.Array:
            # (n + 1/2)**2 is n (n + 1) + 1/4, which keeps the sum in integers.
            return levels * (levels + 1 if self.offset else levels)

        total = xla.sum_of_levels(self.packing(shape), square, old.values, self.matrix.along)
        faded = decay * _scale(old)
        kept = (total / self.matrix.line_length + self.offset**2) * faded**2
        # Where few elements move, they differ more in size.
        spread = (2 - sizes.density) ** 2 / sizes.density
        added = ((1 - decay) * clip) ** 2 * spread * sizes.energy
        # A scale that fell faster than the momentum would cut off its largest values.
        return jnp.maximum(FORMATS[self.name].spacing * jnp.sqrt(kept + added), faded)

    def _rounded(
        self,
        old: Stored,
        kept: jax.Array,
        gain: jax.Array,
        values: jax.Array,
        scale: jax.Array,
        noise: Noise,
    ) -> Stored:
        """`kept * old + gain * values`, rounded to levels that are `scale` apart."""
        scale = jax.lax.reduce_precision(scale, 8, 7)
        inverse = jnp.where(scale > 0, ratio(1.0, scale), 0.0)
        lost, gain, scale = xla.computed_once(
            (
                1 - kept * _scale(old) * inverse,
                jnp.minimum(gain * inverse, 1 / TINY),
                scale.astype(jnp.bfloat16),
            )
        )
        packing = self.packing(values.shape)
        highest = 2 ** (packing.bits - 1) - 1
        ends = np.float32(-highest - 2 * self.offset), np.float32(highest)

        def rounded(levels: jax.Array, terms: tuple[jax.Array, ...]) -> jax.Array:
            (lost, added, dither), level = terms, levels.astype(jnp.float32)
            faded = lost * level
            change = self._dithered(added - faded, faded, dither)
            level = jax.lax.clamp(ends[0], level + change, ends[1])
            return xla.low_bits_of_nearest(level, packing)

        added = gain * values - lost * self.offset if self.offset else gain * values
        terms = lost, added, noise.centred(values.shape)
        return Stored(xla.rewrite_words(packing, rounded, old.values, terms), scale)

    def _dithered(self, change: jax.Array, faded: jax.Array, dither: jax.Array) -> jax.Array:
        """Rounding to nearest has half the variance of rounding at random.

        But it would lose a change of less than half a level, and bias the decay of an element that
        gains almost nothing. Only those get the `dither`.
        """
        # If this read the gradient's term a second time, a CPU would store that: 4 B/p for a stack.
        added = change + faded
        small = jax.lax.min(jax.lax.abs(change), 4 * jax.lax.abs(added)) < 0.5
        return jax.lax.select(small, change + dither, change)

    def _differentiable(self, step: jax.Array, direction: Direction, scalars: Scalars) -> jax.Array:
        """Integers carry no derivative to later steps, so this one takes all that they would."""
        return straight_through(step, direction.clip(scalars) * direction.elements(scalars.hyper))


@dataclasses.dataclass(frozen=True)
class FourLevels(Levels):
    """Two bits. So few levels must lie evenly around zero, and leave a large rounding error.

    Attributes:
      repaid: an error `e` adds `b1 / (1 - b1) * e` to later steps. This share of that is taken
        off the present one, at the price of reading the gradient again.
    """

    repaid: float = 0.5

    offset = 0.5
    ahead = Momentum.ahead

    def average(
        self, old: Stored, direction: Direction, scalars: Scalars, noise: Noise, nesterov: bool
    ) -> tuple[jax.Array, Stored]:
        sizes, clip, shape = direction.sizes, direction.clip(scalars), direction.grad.shape
        elements, decay = direction.elements(scalars.hyper), self.decay(scalars)
        # With no level at zero an idle element would drift. It waits for its next gradient.
        moving = (elements != 0) | ((sizes.energy == 0) & (sizes.mean_square > 0))
        decay **= 1 / sizes.density
        kept = jnp.where(moving, decay, 1.0)
        scale = self._next_scale(old, shape, sizes, clip, decay)
        new = self._rounded(old, kept, (1 - kept) * clip, elements, scale, noise)
        new = xla.finished(new, scalars.step)

        step = self.read(new, shape)
        if self.repaid:
            exact = kept * self.read(old, shape) + (1 - kept) * clip * elements
            step = exact - self.repaid * decay / (1 - decay) * (step - exact)
        if nesterov:
            d = clip * xla.read_again(direction, new.values).elements(scalars.hyper)
            step = kept * step + (1 - kept) * d
        return self._differentiable(step * moving, direction, scalars), new

    def _dithered(self, change: jax.Array, faded: jax.Array, dither: jax.Array) -> jax.Array:
        """Between levels so far apart, rounding to nearest ends at a higher loss."""
        return change + dither


def _scale(stored: Stored) -> jax.Array:
    return jnp.asarray(stored.factor, jnp.float32)
