"""The reader of format 1, which the first release wrote. It may never change what it reads."""

import dataclasses
import functools
import itertools
import math

import numpy as np

from dosa_optax._saved import fingerprints, parts
from dosa_optax._saved.fingerprints import Given, Labels, Reading, first
from dosa_optax._saved.geometry import Shape, Stripes
from dosa_optax._saved.leaves import Reader, format_of, refuse
from dosa_optax._saved.parts import Form
from dosa_optax._saved.record import EXACT, NO_PAGE, Coded, Evidence, Paged, Saved, SavedTensor

_V, _MOMENTUM = 0, 1
_QUARTERS = 4
_TIERS = "v", "int8", "bfloat16", "float32"
_PINNED_PAGES = {"int8": 1, "bfloat16": 2, "float32": 4}
# After the probes come three counters, three bounds and the flags, if any tensor was free.
_AFTER_PROBES = 0, 0, 0, 2, 2, 2, 1


class _Model(fingerprints.Model):
    """Each stripe of each layer was flat, and cut into blocks of four quarters of a `span`."""

    def striped_axes(self, tensor: Reading) -> tuple[int | None, ...]:
        return tuple(tensor.spec.index(x) if x in tensor.spec else None for x in self.stripes)

    def identity(self) -> list[object]:
        tensors = [
            [t.form.name, t.matrix, t.form.is_exact, self.striped_axes(t), self.span(t)]
            for t in self.tensors
        ]
        return [*tensors, self.counts, self.page_words]

    @functools.cached_property
    def page_words(self) -> int:
        words = max(min(self.parameters // 256, 2**16), 256) // math.prod(self.counts)
        words = max(2 ** (max(words, 1).bit_length() - 1), 32)
        rows = ((t.form.lengths[1], t.form.size) for t in self.tensors if t.is_large)
        return words if self.counts else fingerprints.fitted_to_rows(words, rows)

    def span(self, tensor: Reading) -> int:
        words, columns = self.page_words, tensor.form.lengths[1]
        rows = words // columns * columns if columns else 0
        return rows if not self.counts and 8 * rows >= 7 * words else words

    def blocks(self, tensor: Reading) -> int:
        stripes = self.stripes_of(tensor)
        per_layer = -(-stripes.length(tensor.form.shape) // (_QUARTERS * self.span(tensor)))
        return stripes.layers * per_layer


def read(reader: Reader, given: Given) -> Saved:
    header = reader.header(1)
    model, anchor, mu_dtype = first(
        (
            (model, *choice)
            for model in itertools.starmap(_Model, fingerprints.readings(given))
            for choice in itertools.product(fingerprints.ANCHORS, fingerprints.MU_DTYPES)
            if model.signed(header, "anchor", *choice)
        ),
        fingerprints.OTHER_MODEL,
    )
    count, finite = reader.take("the count", dtype="int32"), reader.take("the flag `finite`")
    forms = [tensor.form for tensor in model.tensors]
    exact = {k: form for k, form in enumerate(forms) if form.is_exact and form.size}
    mu, nu = (
        {k: Coded(EXACT, (form.take(reader, form.shape, dtype),)) for k, form in exact.items()}
        for dtype in (mu_dtype, "float32")
    )
    nu |= {k: _anchor(reader, tensor.form, anchor) for k, tensor in model.compressed.items()}
    tensors = [
        SavedTensor(form.own_shape, form.order, nu.get(k, Coded(EXACT, ())), mu.get(k))
        for k, form in enumerate(forms)
    ]
    saved = Saved(tensors, count, np.array(not finite, np.int32), np.zeros((), np.float32))

    # The middle stages may have been left out of a chain, or have held only their headers.
    while True:
        header, following = reader.header(1), reader.peek()
        for rule in (None, *parts.RULES):
            if model.signed(header, "blend", rule):
                # Its trial, like the pool's probes, sampled other coordinates than today's.
                alpha = parts.read_alpha(reader, rule, saved)
                return dataclasses.replace(saved, alpha=alpha and alpha._replace(trial=()))
        if model.signed(header, "sketch") or model.signed(header, "select"):
            continue
        if following is not None and following.dtype.kind == "u":
            _read_pool(reader, header, model, given, saved)
        else:
            model.read_sketches(reader, header, given.sketch_seed, saved)


def _anchor(reader: Reader, form: Form, name: str) -> Coded:
    """The rows' factor came first, and the sides of a low rank were flat."""
    layout = form.anchor_arrays(name)
    if name == "8bit":
        return Coded(name, tuple(form.take(reader, *each) for each in layout))
    factors = [form.take(reader, side, "float32") for side in form.sides]
    low_rank = [
        reader.take(f"the anchor of {form.name!r}", matrices, length, shape[-1]).reshape(shape)
        for length, (shape, _) in zip(form.lengths, layout[2:], strict=False)
        for matrices in [math.prod(shape[:-1]) // length]
    ]
    return Coded(name, (*(factors if form.lines_are_rows else factors[::-1]), *low_rank))


@dataclasses.dataclass(frozen=True)
class _Holdings:
    """One moment of one tensor. A block has a page for each byte of a value."""

    words: np.ndarray
    shape: Shape
    stripes: Stripes
    pages: np.ndarray
    age: np.ndarray
    peak: np.ndarray

    def __call__(self) -> Paged:
        # At `size` bytes a value, a word has that position of `4 / size` quarters, highest first.
        size, quarter = (self.pages >= 0).sum(axis=-1, keepdims=True), np.arange(_QUARTERS)
        holders = np.take_along_axis(self.pages, quarter * size // _QUARTERS, axis=1)
        words = self.words[..., np.maximum(holders, 0), :]
        left, right = (
            (n % 32).astype(np.uint32)[..., None] for n in (8 * size * quarter, -8 * size)
        )
        field = words << left >> right << right
        level = (field.view(np.int32) >> 24).astype(np.float32) * (self.peak[..., None, None] / 127)
        values = np.where(size[..., None] == 1, level, field.view(np.float32))
        age = np.where(size[:, 0] > 0, self.age, NO_PAGE).astype(np.int32)[:, None, None]
        flat = (*self.stripes.counts, self.stripes.layers, -1)
        both = values, np.broadcast_to(age, values.shape)
        return Paged(*(self.stripes.joined(x.reshape(flat), self.shape) for x in both))


def _read_pool(
    reader: Reader, header: np.ndarray, model: _Model, given: Given, saved: Saved
) -> None:
    words = reader.take("the pool", *model.counts, None, model.page_words, dtype="uint32")
    pages = reader.take("the page table", None, 2, _QUARTERS, dtype="int32")
    age = reader.take("the pages' ages", len(pages), 2, dtype="int32")
    peak = reader.take("the pages' peaks", *model.counts, len(pages), dtype="float32")
    reader.take("the pages' energies", len(pages))
    has_free, capacity = not format_of(reader.peek()), words.shape[-2]
    probes, after = parts.read_evidence(reader, _AFTER_PROBES) if has_free else ((), ())
    parts.require_one_owner(pages[pages >= 0], capacity)
    count = probes[0].shape[-1] if probes and probes[0].ndim else int(has_free)

    def members(labels: Labels) -> list[tuple[int, object, tuple[int, int]]]:
        """The free tensors and then the pinned ones, each with its label and its pinned pages."""
        return [(k, label, (0, 0)) for k, label in labels if has_free] + [
            (k, None, (4 * ("v" in t.pins), sum(_PINNED_PAGES.get(pin, 0) for pin in t.pins)))
            for k, t in model.sketchable.items()
            if t.pins
        ]

    choices = itertools.product(
        map(members, model.labellings(given)),
        fingerprints.scorings(given),
        fingerprints.subsets(_TIERS),
    )
    held = first(
        (
            each
            for each, (score, *how), tiers in choices
            if model.signed(header, "select", each, count, capacity, [score, tiers, *how])
        ),
        fingerprints.OTHER_POOL,
    )
    start = 0
    for index, _, _ in held:
        tensor, into = model.tensors[index], saved.tensors[index]
        own, used = slice(start, start + model.blocks(tensor)), words[..., : model.span(tensor)]
        place = used, tensor.form.shape, model.stripes_of(tensor)
        into.pooled_v, into.pooled_momentum = (
            _Holdings(*place, pages[own, moment], age[own, moment], peak[..., own])
            if (pages[own, moment] >= 0).any()
            else None
            for moment in (_V, _MOMENTUM)
        )
        start = own.stop
    if start != len(pages):
        refuse(fingerprints.OTHER_POOL)
    saved.evidence = Evidence(after[:3])
