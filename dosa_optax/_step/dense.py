"""Dense momentum: a value for every element, in floats or in a few bits with a scale a line."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._step import hashing, rule, sums, xla
from dosa_optax._step.direction import Direction
from dosa_optax._step.formats import Format
from dosa_optax._step.matrix import Matrix
from dosa_optax._step.numerics import TINY, ratio, straight_through, widen
from dosa_optax._step.packing import Packing
from dosa_optax._step.scalars import Scalars


class Stored(NamedTuple):
    """Floats alone; packed levels and each line's scale; or the two sides of a subspace."""

    values: jax.Array
    factor: jax.Array | None

    @property
    def scale(self) -> jax.Array:
        return jnp.asarray(self.factor, jnp.float32)


@dataclasses.dataclass(frozen=True)
class DenseMomentum:
    """Neighbours along `axis` share a word. `repays` is False to ignore `Format.repaid`."""

    format: Format
    matrix: Matrix
    axis: int
    repays: bool = True

    @property
    def bits(self) -> float:
        return self.format.bits

    @property
    def packing(self) -> Packing:
        return Packing(self.matrix.shape, self.axis, self.format.bits)

    def average(
        self,
        old: Stored,
        direction: Direction,
        scalars: Scalars,
        noise: hashing.Noise,
        nesterov: bool,
    ) -> tuple[jax.Array, Stored]:
        """The step, and the new momentum: `decay * old + (1 - decay) * clip * direction`."""
        clip, elements, decay = direction.clip(scalars), direction.elements(scalars), scalars.decay
        moving: jax.Array | bool = True
        if self.format.offset:
            # With no level at zero an idle element would drift. It waits for its next gradient.
            moving = (elements != 0) | ((direction.energy == 0) & (direction.mean_square > 0))
            decay **= 1 / direction.density
        kept = decay * direction.damped()
        kept = kept if moving is True else jnp.where(moving, kept, 1.0)
        gain = (1 - kept) * clip

        if self.format.is_integer:
            scale = self._next_scale(old, direction.energy * clip**2, direction.density, decay)
            new = self._rounded(old, kept, *_cheapest(direction, gain, elements), scale, noise)
            # A CPU would do all this again in the pass that applies the step.
            new = xla.finished(new, scalars.step)
        else:
            new = Stored((kept * self.read(old) + gain * elements).astype(self.format.name), None)

        step = self.read(new)
        if self.repays and self.format.repaid:
            step = self.format.repayment(step, kept * self.read(old) + gain * elements, decay)
        if nesterov:
            step = rule.average(
                step, clip * xla.read_again(direction, new.values).elements(scalars), kept
            )
        step = step if moving is True else step * moving
        # Integers carry no derivative to later steps, so this one takes all that their sum would.
        return straight_through(step, clip * elements) if self.format.is_integer else step, new

    def read(self, stored: Stored) -> jax.Array:
        if not self.format.is_integer:
            return stored.values.astype(jnp.float32)
        return self.format.value(self.packing.unpack(stored.values), stored.scale)

    def holding(self, empty: Stored, values: jax.Array) -> Stored:
        """`values` in this format."""
        if not self.format.is_integer:
            return Stored(values.astype(self.format.name), None)
        rms = jnp.sqrt(jnp.mean(values * values, self.matrix.along, keepdims=True))
        nothing, whole, noise = jnp.float32(0), jnp.float32(1), hashing.Noise(jnp.uint32(0))
        return self._rounded(empty, nothing, whole, values, self.format.spacing * rms, noise)

    def _next_scale(
        self, old: Stored, energy: jax.Array, density: jax.Array, decay: jax.Array
    ) -> jax.Array:
        """Suits the RMS that each line is about to have, leaving its idle elements out.

        The correlation of its two terms would cost a pass, and is caught up with a step later.
        """
        levels = sums.mean_square_of_levels(
            self.packing, old.values, bool(self.format.offset), self.matrix.along
        )
        # Where few elements move, they differ more in size.
        added = (1 - decay) ** 2 * energy * (2 - density) ** 2 / density
        scale = self.format.spacing * jnp.sqrt(levels * (decay * old.scale) ** 2 + added)
        # A scale that fell faster than the momentum would cut off its largest values.
        return jnp.maximum(scale, decay * old.scale)

    def _rounded(
        self,
        old: Stored,
        kept: jax.Array,
        gain: jax.Array,
        values: jax.Array,
        scale: jax.Array,
        noise: hashing.Noise,
    ) -> Stored:
        """`kept * old + gain * values`, rounded at random to levels that are `scale` apart."""
        scale = jax.lax.reduce_precision(scale, 8, 7)
        inverse = jnp.where(scale > 0, ratio(1.0, scale), 0.0)
        gain = jnp.minimum(gain * inverse, 1 / TINY)
        kept, gain, scale = xla.computed_once(
            (kept * old.scale * inverse, gain, scale.astype(jnp.bfloat16))
        )

        def rounded(levels: jax.Array, terms: tuple[jax.Array, jax.Array]) -> jax.Array:
            return self.format.nearest_level(self.format.value(levels) * terms[0] + terms[1])

        terms = kept, gain * values + noise.centred(self.matrix.shape)
        words = xla.rewrite_words(self.packing, rounded, old.values, terms)
        return Stored(words, scale)


def _cheapest(
    direction: Direction, gain: jax.Array, elements: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Two arrays whose product is `gain * elements`, with less to do for each element.

    An outlier counts as zero here, like an element that is not finite, which saves a comparison.
    """
    if direction.gains is None:
        return gain, elements
    grad, (line, across) = widen(direction.source.grad), direction.gains
    return gain * line, jnp.where(jnp.abs(grad) <= direction.source.limit, grad, 0.0) * across
