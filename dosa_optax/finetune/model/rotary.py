"""Rotary positions, and the ways in which models stretch them over a longer context."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Settings = Mapping[str, float]
"""`rope_parameters` in a `transformers` configuration."""


class Scaling(NamedTuple):
    """What multiplies each frequency, and what multiplies the turned vectors."""

    speeds: tuple[float, ...]
    gain: float = 1.0


UNSCALED = Scaling((1.0,))


def rotate(x: jax.Array, positions: jax.Array, base: float, scaling: Scaling) -> jax.Array:
    """Turns `[batch, length, heads, width]` by position, pairing each half with the other."""
    frequencies = _frequencies(base, x.shape[-1]) * scaling.speeds
    angles = positions[:, :, None, None] * frequencies.astype(np.float32)[None, None, None]
    first, second = jnp.split(scaling.gain * x.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return turned.astype(x.dtype)


def _frequencies(base: float, width: int) -> np.ndarray:
    return base ** (-np.arange(0, width, 2) / width)


def _llama3(settings: Settings, width: int) -> Scaling:
    """Slows the pairs that turn only a few times over the original context."""
    angles = settings["original_max_position_embeddings"] * _frequencies(
        settings["rope_theta"], width
    )
    ends = settings["low_freq_factor"], settings["high_freq_factor"]
    return Scaling(tuple(np.interp(angles / math.tau, ends, (1 / settings["factor"], 1)).tolist()))


def _yarn(settings: Settings, width: int) -> Scaling:
    """YaRN (Peng et al., 2023) does so along the pairs' indices, and sharpens the scores."""

    def pair_that_turns(times: float) -> float:
        wavelength = settings["original_max_position_embeddings"] / times
        return width / 2 * math.log(wavelength / math.tau, settings["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(settings["factor"], 1))

    first = pair_that_turns(settings.get("beta_fast") or 32)
    last = pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    ends = max(first, 0), min(last, width - 1)
    speeds = np.interp(np.arange(width // 2), ends, (1, 1 / settings["factor"]))
    above, below = settings.get("mscale"), settings.get("mscale_all_dim")
    usual = gain(above) / gain(below) if above and below else gain(1)
    return Scaling(tuple(speeds.tolist()), settings.get("attention_factor") or usual)


SCALINGS: dict[str, Callable[[Settings, int], Scaling]] = {
    "default": lambda settings, width: UNSCALED,
    "linear": lambda settings, width: Scaling((1 / settings["factor"],)),
    "llama3": _llama3,
    "yarn": _yarn,
}
"""By `rope_type`. Each takes the settings and a head's width."""
