"""The arrays that several formats laid out alike. Nothing here may change what it reads."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dosa_optax._saved.geometry import Axes, Shape, Stripes, Tiles, in_own_axes, tile_on, without
from dosa_optax._saved.leaves import Reader, refuse
from dosa_optax._saved.record import (
    BITS,
    EXACT,
    FLOATS,
    NO_PAGE,
    Alpha,
    Arrays,
    Buckets,
    Coded,
    Paged,
    Saved,
    field_of,
)

# By index, the name and the packed axis of each compressed tensor's momentum, if it had any.
Formats = dict[int, tuple[str, int]]

RULES = "per_tensor", "global", "global_fixed_hash", "lcb"
_TRIAL_ARRAYS = 8
_SHORTEST_LINE = 64


class Form(NamedTuple):
    """A tensor as it was stored: with its axes in `order`, which gave it this `shape`.

    `rows` and `columns` are axes of that shape. Any others counted matrices.
    """

    name: str
    shape: Shape
    order: Axes
    rows: Axes
    columns: Axes
    is_exact: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def own_shape(self) -> Shape:
        return tuple(self.shape[self.order.index(axis)] for axis in range(len(self.order)))

    @property
    def lengths(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        rows, columns = ([self.shape[a] for a in side] for side in (self.rows, self.columns))
        return math.prod(rows), math.prod(columns)

    @property
    def sides(self) -> list[Shape]:
        """The shapes of a value for each row, and of one for each column."""
        return [without(self.shape, self.columns), without(self.shape, self.rows)]

    @property
    def lines_are_rows(self) -> bool:
        rows, columns = self.lengths
        return (rows >= columns) != (min(rows, columns) < _SHORTEST_LINE)

    @property
    def lines(self) -> list[Shape]:
        """`sides`, with that of the lines first."""
        return self.sides if self.lines_are_rows else self.sides[::-1]

    def take(self, reader: Reader, shape: Shape, dtype: str) -> np.ndarray:
        array = reader.take(f"a moment of {self.name!r}", *shape, dtype=dtype)
        return in_own_axes(array, self.order)

    def anchor_arrays(self, name: str) -> list[tuple[Shape, str]]:
        if not self.size:
            return [((1,) * len(self.shape), "int8")]
        if name in (EXACT, "dense"):
            return [(self.shape, "float32")]
        if name == "8bit":
            return [(self.shape, "uint8"), (self.sides[0], "int16")]
        rank = min(rank_in(name), *self.lengths)
        low_rank = [(*side, rank) for side in self.sides if rank]
        return [(shape, "float32") for shape in self.lines + low_rank]

    def momentum_arrays(self, name: str, axis: int) -> list[tuple[Shape, str]]:
        """Levels were packed along `axis`."""
        if name in FLOATS:
            return [(self.shape, name)]
        if name not in BITS:
            return [((*side, 2 * rank_in(name)), "bfloat16") for side in self.sides]
        words = list(self.shape)
        words[axis] = int(field_of(np.array(words[axis] - 1), BITS[name])) // fields_of(name) + 1
        return [(tuple(words), "int8" if name == "int8" else "int32"), (self.lines[0], "bfloat16")]


class Ledger(NamedTuple):
    """What some tiles held of one moment. A value was cut into planes, highest first.

    Attributes:
      pages: `[tiles, planes]`, counted from 1.
      written: the bytes a value in which each tile was last stored.
      peak: each tile's scale for int8.
    """

    pages: np.ndarray
    age: np.ndarray
    written: np.ndarray
    peak: np.ndarray

    def moment(
        self, pool: np.ndarray, start: int, form: Form, tiles: Tiles, stripes: Stripes
    ) -> Callable[[], Paged] | None:
        """Of the tensor whose first tile is `start`, if it had any page."""
        pages, age, written, peak = (x[start : start + tiles.count] for x in self)

        def tile(k: int) -> np.ndarray:
            words = np.zeros((), np.uint32)
            for plane, page in enumerate(pages[k, : written[k] // pool.itemsize], start=1):
                bits = tile_on(pool[page - 1], stripes, tiles.tile_shape).astype(np.uint32)
                words = words | bits << np.uint32(32 - 8 * pool.itemsize * plane)
            if written[k] == 1:
                return (words.view(np.int32) >> 24).astype(np.float32) * (peak[k] / 127)
            return words.view(np.float32)

        def decoded() -> Paged:
            ages = np.where(pages[:, 0] > 0, age, NO_PAGE)
            both = tiles.assembled(tile, np.float32), tiles.assembled(ages.take, np.int32)
            return Paged(*(in_own_axes(x.reshape(form.shape), form.order) for x in both))

        return decoded if pages.any() else None


def rank_in(name: str) -> int:
    return int(name[4:]) if name.startswith("rank") else 0


def fields_of(name: str) -> int:
    """The levels in a word."""
    return 1 if name == "int8" else 32 // BITS[name]


def read_anchors(reader: Reader, forms: list[Form], names: list[str]) -> list[Coded]:
    """Every tensor's first array, and then every tensor's others."""
    layouts = list(map(Form.anchor_arrays, forms, names))
    return list(map(Coded, names, _firsts_then_rests(reader, forms, layouts)))


def read_momenta(
    reader: Reader, forms: list[Form], formats: Formats, mu_dtype: str, saved: Saved
) -> None:
    def layout(index: int, form: Form) -> list[tuple[Shape, str]]:
        if index in formats:
            return form.momentum_arrays(*formats[index])
        if form.is_exact and form.size:
            return [(form.shape, mu_dtype)]
        return [((1,) * len(form.shape), "int8")] * has_placeholders

    # Beside a blend, format 2 left out what stands for a missing momentum.
    lacking = (k for k, x in enumerate(forms) if k not in formats and not (x.is_exact and x.size))
    first = next(lacking, 0)
    has_placeholders = (leaf := reader.peek(first)) is not None and (
        leaf.dtype == np.int8 and leaf.shape == (1,) * len(forms[first].shape)
    )
    arrays = _firsts_then_rests(reader, forms, [layout(k, form) for k, form in enumerate(forms)])
    names = {k: EXACT for k, form in enumerate(forms) if form.is_exact}
    names |= {k: name for k, (name, _) in formats.items()}
    for index, name in names.items():
        saved.tensors[index].momentum = Coded(name, arrays[index])


def _firsts_then_rests(
    reader: Reader, forms: list[Form], layouts: list[list[tuple[Shape, str]]]
) -> list[Arrays]:
    pairs = list(zip(forms, layouts, strict=True))
    firsts = [[form.take(reader, *each) for each in layout[:1]] for form, layout in pairs]
    rests = [[form.take(reader, *each) for each in layout[1:]] for form, layout in pairs]
    return [(*first, *rest) for first, rest in zip(firsts, rests, strict=True)]


def read_buckets(reader: Reader, sketched: list[tuple[Form, Stripes]]) -> list[Buckets]:
    """Those of `m`, if any, and then of `v`. Their shapes tell the widths."""
    arrays, count = reader.until_header(), len(sketched)
    if not count or len(arrays) not in (count, 2 * count):
        refuse("its sketches are damaged, or were made with other `pins`")
    moments = "mv"[-(len(arrays) // count) :]

    def buckets(place: int, form: Form, stripes: Stripes) -> Buckets:
        shape, found = (*stripes.counts, stripes.layers, -1), arrays[place::count]
        if any(x.size != found[0].size or x.size % -math.prod(shape) for x in found):
            refuse(f"the sketch of {form.name!r} is damaged")
        by_moment = {m: x.reshape(shape) for m, x in zip(moments, found, strict=True)}
        return Buckets(form.order, stripes, by_moment)

    return [buckets(place, *each) for place, each in enumerate(sketched)]


def read_alpha(reader: Reader, rule: str | None, saved: Saved) -> Alpha | None:
    if rule is None:
        return None
    sketched = sum(tensor.buckets is not None for tensor in saved.tensors)
    values = reader.take("alpha", sketched or None, dtype="float32")
    count = _TRIAL_ARRAYS * (rule == "lcb")
    trial = [reader.take("the trial of alpha", *reader.shape_at(0)) for _ in range(count)]
    return Alpha(rule, values, tuple(trial))


def read_evidence(reader: Reader, ranks: tuple[int, ...]) -> tuple[Arrays, Arrays]:
    """The rest of a pool's stage: its score's probes, and then arrays of these ranks."""
    arrays = tuple(reader.until_header())
    probes, after = arrays[: -len(ranks)], arrays[-len(ranks) :]
    if tuple(array.ndim for array in after) != ranks:
        refuse("its pool is damaged")
    return probes, after


def require_one_owner(pages: np.ndarray, capacity: int) -> None:
    """`pages` are those in use, counted from 0."""
    if len(set(pages.tolist()) & set(range(capacity))) < pages.size:
        refuse("its page table is damaged")
