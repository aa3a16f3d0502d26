"""Dividing sketch width among tensors: Appendix F's policies and Theorem 2."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

POLICIES = ("uniform", "proportional", "linear", "sqrt")
TAIL_POLICIES = ("linear", "sqrt")


def policy_weights(policy: str, sizes: ArrayLike, tail_masses: ArrayLike = 1.0) -> np.ndarray:
    """What each tensor's width is proportional to: 1, `n`, `n tau` or `sqrt(n tau)`."""
    sizes = np.asarray(sizes, np.float64)
    if policy == "uniform":
        return np.ones_like(sizes)
    if policy == "proportional":
        return sizes
    tail = sizes * np.maximum(tail_masses, 1e-12)
    return tail if policy == "linear" else np.sqrt(tail)


def share_widths(
    total: int, weights: ArrayLike, smallest: Sequence[int], sizes: Sequence[int]
) -> list[int]:
    """Widths in proportion to `weights`. A tensor stored exactly passes its surplus on."""
    weights = np.asarray(weights, np.float64)

    def widths(scale: float) -> np.ndarray:
        return np.clip(np.floor(scale * weights), smallest, sizes)

    low, high = 0.0, float(np.max((np.asarray(sizes) + 1) / weights))
    for _ in range(128):
        middle = (low + high) / 2
        low, high = (middle, high) if widths(middle).sum() <= total else (low, middle)
    return [int(width) for width in widths(low)]


def adaptive_widths(difficulties: ArrayLike, accuracy: float) -> np.ndarray:
    """Theorem 2: the least widths with `A_T / W_T <= accuracy**2` (Eq. 7, constants in `A_T`)."""
    return np.maximum(np.ceil(np.asarray(difficulties) / accuracy**2), 1).astype(np.int64)


def separation_ratio(difficulties: ArrayLike) -> float:
    """Theorem 2: `rho |T|`, the total width that uniform sketches need over adaptive ones."""
    difficulties = np.asarray(difficulties, np.float64)
    return float(difficulties.max() / difficulties.mean())
