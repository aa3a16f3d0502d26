"""The formats of dense momentum (our extension).

Integer momentum follows Praxis's Adafactor (8 bits) and Li, Chen and Zhu, "Memory Efficient
Optimizers with 4-bit States", 2023. It has one scale a line, and is rounded at random.
"""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# Float32 numbers near this are one apart, so adding it rounds. A GPU's own rounding is far slower.
_INTEGERS_FROM = 1.5 * 2**23


class Format(NamedTuple):
    """A format is either a floating-point dtype, or integer *levels* times a scale.

    Attributes:
      spacing: the distance between levels, as a multiple of the line's RMS; 0 for floats.
      offset: what is added to each level. With only four, they must lie evenly around zero.
      repaid: a rounding error `e` adds `b1 / (1 - b1) * e` to later steps. This share of that
        is taken off the present one, at the price of reading the gradient again.
      longest_decay: the largest `b1` at which the roundings, which pile up, do not swamp it.
    """

    name: str
    bits: int
    spacing: float = 0.0
    offset: float = 0.0
    repaid: float = 0.0
    longest_decay: float = 1.0

    @property
    def is_integer(self) -> bool:
        return self.spacing > 0

    def value(self, levels: jax.Array, scale: jax.Array | float = 1.0) -> jax.Array:
        return (levels.astype(jnp.float32) + self.offset) * scale

    def nearest_level(self, value: jax.Array) -> jax.Array:
        """Words whose lowest bits hold the level nearest a value in units of the scale."""
        highest = 2 ** (self.bits - 1) - 1
        level = jax.lax.clamp(
            np.float32(-highest - 2 * self.offset), value - self.offset, np.float32(highest)
        )
        return jax.lax.bitcast_convert_type(level + _INTEGERS_FROM, jnp.int32)

    def repayment(self, stored: jax.Array, exact: jax.Array, decay: jax.Array) -> jax.Array:
        """The step to take when `exact` was rounded to `stored`."""
        return exact - self.repaid * decay / (1 - decay) * (stored - exact)

    def relative_noise(self) -> float:
        """The variance that one rounding leaves in the steps, over the momentum's mean square."""
        spacing = self.spacing or 2.0 ** (8 - self.bits)
        return (spacing * (1 - self.repaid)) ** 2 / 6


# From the narrowest to the widest.
FORMATS = {
    each.name: each
    for each in (
        Format("int2", 2, spacing=1.0, offset=0.5, repaid=0.5, longest_decay=0.925),
        Format("int4", 4, spacing=0.35, longest_decay=0.965),
        Format("int8", 8, spacing=1 / 16),
        Format("bfloat16", 16),
        Format("float32", 32),
    )
}


def rank_of(name: object) -> int:
    """8 for `"rank8"`, and 0 for anything but a rank."""
    match = re.fullmatch(r"rank([0-9]{1,9})", name) if isinstance(name, str) else None
    return int(match[1]) if match else 0
