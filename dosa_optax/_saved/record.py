"""What a saved optimizer held, whichever format it came in. Each reader gives this, in NumPy.

All arrays here have the parameter's own order of axes. Their shapes tell which axes were a
matrix's rows and which its columns, so no rule for choosing those is needed to decode them.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from dosa_optax._saved.geometry import Axes, Shape, Stripes

Arrays = tuple[np.ndarray, ...]
# True offers a tensor's tiles, "" each layer whole, and other strings name groups.
Label = bool | str
# The sketches' back end and seed.
Hashes = tuple[Literal["scatter", "fold"], int]

EXACT = "exact"
NO_PAGE = -1
BITS = {"int2": 2, "int4": 4, "int6": 6, "int8": 8}
FLOATS = "bfloat16", "float32"


class Coded(NamedTuple):
    """A moment in the format of that name. `EXACT` is Adam's, without bias correction."""

    name: str
    arrays: Arrays


class Paged(NamedTuple):
    """A moment that lay in the pool. `age` counts each element's updates, or is `NO_PAGE`."""

    values: np.ndarray
    age: np.ndarray


class Buckets(NamedTuple):
    """A tensor's sketches by moment. It was cut into `stripes` with its axes in `order`."""

    order: Axes
    stripes: Stripes
    moments: dict[str, np.ndarray]

    @property
    def width(self) -> int:
        return self.moments["v"].shape[-1]


@dataclasses.dataclass
class SavedTensor:
    """The pooled moments are decoded when they are called for. None means that it had no page."""

    shape: Shape
    order: Axes
    anchor: Coded
    momentum: Coded | None = None
    pooled_v: Callable[[], Paged] | None = None
    pooled_momentum: Callable[[], Paged] | None = None
    buckets: Buckets | None = None

    @property
    def has_momentum(self) -> bool:
        return bool(self.momentum or self.pooled_momentum)

    def anchored_v(self) -> np.ndarray:
        return np.broadcast_to(_decoded_anchor(*self.anchor), self.shape)

    def v(self) -> np.ndarray:
        """The best estimate for a compressed tensor: exact where it had a page."""
        return _overlaid(self.anchored_v(), self.pooled_v)

    def mean_direction(self) -> np.ndarray:
        """A compressed tensor's momentum, which is 0 where it had none."""
        name, arrays = self.momentum or Coded("float32", (np.zeros(self.shape, np.float32),))
        return _overlaid(_decoded_momentum(name, arrays, self.shape), self.pooled_momentum)


class Candidate(NamedTuple):
    """What decides where a tensor's probes lie, and which scores are its."""

    tensor: int
    label: Label
    layers: int
    order: Axes
    first_tile: int


class Evidence(NamedTuple):
    """By what the pool was handed out. Where only the counters are given, the rest is of no use.

    Attributes:
      counters: of rounds, promotions and evictions.
      verdicts: each group's score for an exact `v`, its two bounds, and whether it was separated.
      probes: the arrays of the `score`, and then the number of steps in them.
    """

    counters: Arrays
    candidates: tuple[Candidate, ...] = ()
    score: str = ""
    seed: int = 0
    verdicts: Arrays = ()
    probes: Arrays = ()


class Alpha(NamedTuple):
    """A rule's coefficient for each sketched tensor, and the arrays of its trial, if any."""

    rule: str
    values: np.ndarray
    trial: Arrays


@dataclasses.dataclass
class Saved:
    """One optimizer."""

    tensors: list[SavedTensor]
    count: np.ndarray
    not_finite: np.ndarray
    norm: np.ndarray
    hashes: Hashes | None = None
    evidence: Evidence | None = None
    alpha: Alpha | None = None


def levels(words: np.ndarray, bits: int, shape: Shape) -> np.ndarray:
    """Neighbours along one axis share a 32-bit word, the first in its lowest field."""
    if bits == 8:
        return words
    axis = next((a for a, size in enumerate(shape) if words.shape[a] != size), 0)
    ends = range(32 - bits, -1, -bits)
    fields = np.stack([(words << end >> 32 - bits).astype(np.int8) for end in ends], axis + 1)
    places = field_of(np.arange(shape[axis]), bits)
    return fields.reshape(*shape[:axis], -1, *shape[axis + 1 :]).take(places, axis)


def field_of(index: np.ndarray, bits: int) -> np.ndarray:
    """Counted through all words. With 6 bits, one is left unused after every 64."""
    return index + index // 64 if bits == 6 else index


def _overlaid(values: np.ndarray, pooled: Callable[[], Paged] | None) -> np.ndarray:
    if pooled is None:
        return values
    paged = pooled()
    return np.where(paged.age > 0, paged.values, values)


def _decoded_anchor(name: str, arrays: Arrays) -> np.ndarray:
    if name == "dense":
        return arrays[0]
    if name == "8bit":
        steps_down, top = (array.astype(np.float32) for array in arrays)
        return np.exp2((top - steps_down) / 8)
    lines, across, *sides = arrays
    mean = across.mean(_missing(lines.shape), keepdims=True)
    factored = lines * np.divide(across, mean, np.ones_like(across), where=mean > 0)
    return np.maximum(_outer(*sides), factored / 16) if sides else factored


def _decoded_momentum(name: str, arrays: Arrays, shape: Shape) -> np.ndarray:
    if name in FLOATS:
        return arrays[0].astype(np.float32)
    if name in BITS:
        offset = np.float32(0.5 * (name == "int2"))
        return (levels(arrays[0], BITS[name], shape) + offset) * arrays[1].astype(np.float32)
    # A subspace has `[U, M V]` and `[V, M^T U]`. What lies in both bases counts once.
    (u, mv), (v, mu) = (np.split(side.astype(np.float32), 2, axis=-1) for side in arrays)

    def beyond(basis: np.ndarray, inside: np.ndarray, own_axes: Axes) -> np.ndarray:
        overlap = np.sum(basis[..., :, None] * inside[..., None, :], own_axes, keepdims=True)
        return inside - np.sum(basis[..., :, None] * overlap, -2) / 2

    rows, columns = _missing(v.shape[:-1]), _missing(u.shape[:-1])
    return _outer(u, beyond(v, mu, columns)) + _outer(beyond(u, mv, rows), v)


def _outer(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("...k,...k->...", left, right)


def _missing(shape: Shape) -> Axes:
    return tuple(axis for axis, size in enumerate(shape) if size == 1)
