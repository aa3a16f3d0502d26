"""Format 1's arrays, checked against the options that made them and read as moments."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
import numpy as np

from dosa_optax._pool.rules import Scoring
from dosa_optax._saved.format_1.geometry import QUARTERS, Blocks, Geometry
from dosa_optax._state.layout import Tensor
from dosa_optax._states import Stages
from dosa_optax._step import anchors

_TIERS = ("v", "int8", "bfloat16", "float32")
_PINNED_PAGES = {"int8": 1, "bfloat16": 2, "float32": 4}
_TRIAL_LEAVES, _PROBE_LEAVES = 8, 6
_PROBES_PER_GROUP = 512


class Reader:
    """Hands out the saved arrays in turn, each checked against the shape that it should have."""

    def __init__(self, leaves: list[Any]) -> None:
        self.leaves, self.place = leaves, 0

    def take(self, what: str, *shape: int | None, dtype: Any = None) -> np.ndarray:
        """None in `shape` takes any length."""
        if self.place == len(self.leaves):
            refuse(f"it ends before {what}")
        array = np.asarray(self.leaves[self.place])
        self.place += 1
        if array.ndim != len(shape) or any(
            n not in (None, m) for n, m in zip(shape, array.shape, strict=True)
        ):
            refuse(f"{what} has shape {array.shape}, not {shape}")
        # NumPy's own files keep bfloat16 as two raw bytes.
        if (
            array.dtype.itemsize == 2
            and array.dtype.kind in "uV"
            and dtype in ("bfloat16", jnp.bfloat16)
        ):
            array = array.view(jnp.bfloat16)
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
            refuse(f"{what} holds {array.dtype}")
        return array if dtype is None else array.astype(dtype)

    def header(self, stage: str) -> np.ndarray:
        if not self.at_header():
            refuse(f"it has no header of format 1 where that of {stage} should be")
        return self.take("a header", 3)

    def peek(self, ahead: int = 0) -> Any:
        place = self.place + ahead
        return np.asarray(self.leaves[place]) if place < len(self.leaves) else None

    def at_header(self, ahead: int = 0) -> bool:
        leaf = self.peek(ahead)
        return leaf is not None and leaf.shape == (3,) and leaf.dtype.kind in "iu" and leaf[0] == 1

    def until_header(self) -> list[np.ndarray]:
        count = next(n for n in itertools.count() if self.peek(n) is None or self.at_header(n))
        return [self.take("an array", *self.peek().shape) for _ in range(count)]


class Pooled(NamedTuple):
    """One moment of one tensor, element by element. `nbytes` and `age` are 0 where it has none."""

    values: np.ndarray
    nbytes: np.ndarray
    age: np.ndarray


@dataclasses.dataclass(frozen=True)
class Pool:
    """`starts` has the first block of each tensor with any, and `oscillating` a share per block."""

    words: np.ndarray
    pages: np.ndarray
    age: np.ndarray
    peak: np.ndarray
    starts: dict[int, int]
    oscillating: np.ndarray
    counters: tuple[np.ndarray, ...]

    def moments(self, index: int, blocks: Blocks) -> tuple[Pooled, Pooled, np.ndarray]:
        """A tensor's `v`, its momentum, and its oscillating share."""
        window = slice(self.starts[index], self.starts[index] + blocks.count)
        pages, held = self.pages[window], (self.pages[window] >= 0).sum(axis=-1)
        v = self.words[..., np.maximum(pages[:, 0], 0), : blocks.span].view(np.float32)

        # At `size` bytes a value, a word has that position of `4 / size` quarters, highest first.
        size, quarter = held[:, 1, None], np.arange(QUARTERS)[None]
        holders = np.take_along_axis(pages[:, 1], quarter * size // QUARTERS, axis=1)
        words = self.words[..., np.maximum(holders, 0), : blocks.span]
        left, right = (
            (bits % 32).astype(np.uint32)[..., None] for bits in (8 * size * quarter, -8 * size)
        )
        field = words << left >> right << right
        level = (field.view(np.int32) >> 24) * (
            self.peak[..., window, None, None] / np.float32(127)
        )
        momentum = np.where(size[..., None] == 1, level.astype(np.float32), field.view(np.float32))

        def spread(per_block: np.ndarray) -> np.ndarray:
            return blocks.to_tensor(per_block[:, None, None])

        def pooled(moment: int, values: np.ndarray) -> Pooled:
            age = spread(self.age[window, moment] * (held[:, moment] > 0)).astype(np.int32)
            nbytes = spread(held[:, moment].astype(np.int8))
            return Pooled(np.where(age > 0, blocks.to_tensor(values), np.float32(0)), nbytes, age)

        return pooled(0, v), pooled(1, momentum), spread(self.oscillating[window])


@dataclasses.dataclass(frozen=True)
class Saved:
    """One optimizer. Dictionaries are by tensor index, and anchors are in format 2's order."""

    geometry: Geometry
    count: np.ndarray
    finite: bool
    mu: dict[int, np.ndarray]
    anchors: dict[int, tuple[np.ndarray, ...]]
    sketches: dict[str, dict[int, np.ndarray]]
    pool: Pool | None
    alpha: np.ndarray | None


def refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"`saved` does not fit `optimizer`: {reason}. Migrate a whole state with the model and the "
        "options that saved it; dosa.convert can then move it to others."
    )


def decode(reader: Reader, target: Stages) -> Saved:
    """Reads the stages that `target`, a fresh state, has."""
    blueprint = target.anchor.blueprint
    layout, header = blueprint.layout, reader.header("factored_anchor")
    signers = (
        (geometry, dtype)
        for geometry in Geometry.candidates(layout)
        for dtype in ("float32", "bfloat16", "float16")
        if geometry.signed(header, "anchor", blueprint.anchor.name, dtype)
    )
    geometry, mu_dtype = next(signers, None) or refuse(
        "it has other `params`, `anchor`, `stacked`, `pins` or `sharding`, or only one of the two "
        "has a `budget` of 100%"
    )
    count, finite = reader.take("the count", dtype=np.int32), bool(reader.take("the flag `finite`"))
    mu, nu = (
        {
            t.index: reader.take(f"a moment of {t.name!r}", *t.shape, dtype=dtype)
            for t in layout.exact
        }
        for dtype in (mu_dtype, np.float32)
    )
    arrays = {t.index: _anchor(reader, blueprint.anchor, t) for t in layout.compressed}
    sketches = _sketches(reader, geometry, target.sketch.blueprint) if target.sketch else {}
    pool = _pool(reader, geometry, target.select.blueprint) if target.select else None
    alpha = _alpha(reader, geometry, target.blend.blueprint.rule) if target.blend else None
    arrays |= {index: (each,) for index, each in nu.items()}
    return Saved(geometry, count, finite, mu, arrays, sketches, pool, alpha)


def _anchor(reader: Reader, kind: anchors.Anchor, tensor: Tensor) -> tuple[np.ndarray, ...]:
    matrix, what, shapes = (
        tensor.matrix,
        f"the anchor of {tensor.name!r}",
        kind.shapes(tensor.matrix),
    )
    if isinstance(kind, anchors.EightBit):
        return tuple(reader.take(what, *shape, dtype=dtype) for shape, dtype in shapes)
    sides = matrix.column_axes, matrix.row_axes
    factors = [reader.take(what, *matrix.without(axes), dtype=np.float32) for axes in sides]
    low_rank = [
        reader.take(what, matrix.layers, length, shape[-1], dtype=dtype).reshape(shape)
        for length, (shape, dtype) in zip((matrix.rows, matrix.columns), shapes[2:], strict=False)
    ]
    return *(factors if matrix.lines_are_rows else factors[::-1]), *low_rank


def _sketches(reader: Reader, geometry: Geometry, new: Any) -> dict[str, dict[int, np.ndarray]]:
    header, tensors = reader.header("sketch_moments"), geometry.layout.sketchable
    if geometry.signed(header, "sketch"):
        return {}
    sketches: dict[str, dict[int, np.ndarray]] = {moment: {} for moment in new.moments}
    for moment, tensor in itertools.product(new.moments, tensors):
        shape = *geometry.stripes, geometry.blocks[tensor.index].striping.layers, None
        sketches[moment][tensor.index] = reader.take("a sketch", *shape, dtype=np.float32)
    widths = [sketch.shape[-1] for sketch in sketches["v"].values()]
    if not geometry.signed(header, "sketch", widths, new.moments, new.backend, new.seed):
        refuse("it has other sketches than `alpha` and `sketch` ask for")
    return sketches


def _pool(reader: Reader, geometry: Geometry, new: Any) -> Pool | None:
    header, stripes = reader.header("lcb_select"), geometry.stripes
    if geometry.signed(header, "select"):
        return None
    words = reader.take("the pool", *stripes, None, geometry.page_words, dtype=np.uint32)
    pages = reader.take("the page table", None, 2, QUARTERS, dtype=np.int32)
    age = reader.take("the pages' ages", len(pages), 2, dtype=np.int32)
    peak = reader.take("the pages' peaks", *stripes, len(pages), dtype=np.float32)
    _, *rest = reader.until_header() or refuse("its page table is cut short")
    # After the probes come three counters, three bounds and a flag; all only if any tensor is free.
    probe_arrays, counters = rest[:-7], tuple(rest[-7:-4])
    probes = probe_arrays[0].shape[-1] if probe_arrays and probe_arrays[0].ndim else int(bool(rest))
    members = _members(geometry, new, with_free=bool(rest))
    identities = _identities(members, probes, words.shape[-2], new.scoring)
    if not any(geometry.signed(header, *identity) for identity in identities):
        refuse("its pool was made with another `promotion`, `radius` or `pins`, or is cut short")
    counts = [geometry.blocks[index].count for index, _, _ in members]
    owned = pages[pages >= 0]
    if (
        sum(counts) != len(pages)
        or len(set(owned.tolist()) & set(range(words.shape[-2]))) < owned.size
    ):
        refuse("its page table is damaged")
    starts = dict(
        zip((index for index, _, _ in members), np.cumsum([0, *counts]).tolist(), strict=False)
    )
    oscillating = np.zeros(len(pages), np.float32)
    if new.scoring.score == "horizon" and probe_arrays:
        groups = list(_group_of_each_block(geometry, members, probes))
        if len(probe_arrays) != _PROBE_LEAVES or probe_arrays[-1].shape != (max(groups) + 1,):
            refuse("its probes are damaged")
        oscillating[: len(groups)] = probe_arrays[-1][groups]
    return Pool(words, pages, age, peak, starts, oscillating, counters)


def _members(geometry: Geometry, new: Any, with_free: bool) -> list[list[Any]]:
    """The free tensors and then the pinned ones, each with its label and its pinned pages."""
    free = [[index, label, (0, 0)] for index, label in new.labels if with_free]
    return free + [
        [t.index, None, (4 * ("v" in t.pins), sum(_PINNED_PAGES.get(pin, 0) for pin in t.pins))]
        for t in geometry.layout.sketchable
        if t.pins
    ]


def _identities(members: Any, probes: int, pages: int, scoring: Scoring) -> Iterator[list[Any]]:
    """One for each set of tiers: the default ones now depend on the dense momentum."""
    for count in range(len(_TIERS), 0, -1):
        for tiers in itertools.combinations(_TIERS, count):
            rules = [scoring.score, tiers, scoring.directions, scoring.gradients, scoring.seed]
            yield ["select", members, probes, pages, rules]


def _group_of_each_block(geometry: Geometry, members: Any, probes: int) -> Iterator[int]:
    """A score served a label, a layer, or a part of a layer with about 512 probes."""
    numbers: dict[Any, int] = {}
    for index, label, _ in members:
        blocks = geometry.blocks[index]
        parts = blocks.per_layer * probes * math.prod(geometry.stripes) // _PROBES_PER_GROUP
        parts = min(max(parts, 1), blocks.per_layer) if label is True else 1
        for layer in range(blocks.striping.layers * (label is not None)):
            for part, run in enumerate(np.array_split(np.arange(blocks.per_layer), parts)):
                key = label if isinstance(label, str) and label else (index, layer, part)
                yield from [numbers.setdefault(key, len(numbers))] * len(run)


def _alpha(reader: Reader, geometry: Geometry, rule: str | None) -> np.ndarray | None:
    if not geometry.signed(reader.header("anchored_blend"), "blend", rule):
        refuse("it was made with another `alpha`")
    if rule is None:
        return None
    alpha = reader.take("alpha", len(geometry.layout.sketchable), dtype=np.float32)
    for _ in range(_TRIAL_LEAVES * (rule == "lcb")):
        reader.take("the trial of alpha", *np.shape(reader.peek()))
    return alpha
