"""The reader of format 2, which releases up to 0.1.0 wrote. It may never change what it reads."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from dosa_optax._saved import fingerprints, parts
from dosa_optax._saved.fingerprints import Given, Reading, first
from dosa_optax._saved.geometry import Shape, Tiles, page_shape
from dosa_optax._saved.leaves import Reader, refuse
from dosa_optax._saved.parts import Formats, Ledger
from dosa_optax._saved.record import (
    BITS,
    EXACT,
    FLOATS,
    Candidate,
    Evidence,
    Saved,
    SavedTensor,
)

_V, _MOMENTUM = 0, 1
# Each one's name, moment and bytes a value.
_TIERS = ("v16", 0, 2), ("v", 0, 4), ("int8", 1, 1), ("bfloat16", 1, 2), ("float32", 1, 4)
_MOMENTA = None, *BITS, *FLOATS, *(f"rank{rank}" for rank in range(1, 65))
# After the probes come three counters, three bounds, the flags and the probes' age.
_AFTER_PROBES = 0, 0, 0, 2, 2, 2, 1, 0
_FEWEST_PROBES = 16


class _Model(fingerprints.Model):
    def striped_axes(self, tensor: Reading) -> tuple[int | None, ...]:
        """An axis that was sharded under another name took stripes that were left over."""
        spec = tensor.spec
        named = (a for a in range(tensor.stacked, len(spec)) if spec[a])
        others = (axis for axis in named if spec[axis] not in self.stripes)
        return tuple(spec.index(x) if x in spec else next(others, None) for x in self.stripes)

    def identity(self) -> list[object]:
        tensors = [
            [t.form.name, t.matrix, t.form.is_exact, self.striped_axes(t), *(t.leading or [0])]
            for t in self.tensors
        ]
        return [*tensors, self.counts, self.page_length]

    @functools.cached_property
    def page_length(self) -> int:
        def four_rows(tensor: Reading) -> tuple[int, int]:
            form, cuts = tensor.form, self.stripes_of(tensor).cuts(tensor.form.shape)
            return 4 * form.lengths[1] // math.prod(cuts[a] for a in form.columns), form.size

        size = max(min(self.parameters // 64, 2**18), self.parameters // 1024, 1024)
        length = 2 ** (max(size // math.prod(self.counts), 128).bit_length() - 1)
        large = (tensor for tensor in self.tensors if tensor.is_large)
        return fingerprints.fitted_to_rows(length, map(four_rows, large))

    def tiles(self, tensor: Reading) -> tuple[Tiles, int]:
        """And the layers that had tiles of their own. Without stripes, rows' axes could join."""
        form, room = tensor.form, self.page_length * math.prod(self.counts)

        def fitting(shape: Shape, cuts: Shape) -> tuple[Tiles, int]:
            local, each = np.floor_divide(shape, cuts).tolist(), room // math.prod(cuts)
            axis = next(a for a in range(len(shape)) if math.prod(local[a + 1 :]) <= each)
            inner = math.prod(local[axis + 1 :])
            extent = min(each // inner, local[axis])
            if 8 * (extent - extent % 4) * inner >= 7 * each:
                extent -= extent % 4
            layered = tensor.stacked and cuts[0] == 1 and (axis > 0 or extent == 1)
            return Tiles(shape, cuts[: axis + 1], extent), shape[0] if layered else 1

        plain = fitting(form.shape, self.stripes_of(tensor).cuts(form.shape))
        if self.counts:
            return plain
        view = (*form.shape[: tensor.stacked], form.lengths[0], *form.shape[form.columns[0] :])
        joined, layers = fitting(view, (1,) * len(view))
        gains = 16 * joined.count < 15 * plain[0].count and bool(tensor.stacked) == (layers > 1)
        return (joined, layers) if gains else plain

    def anchor_names(self, anchor: str) -> dict[int, str]:
        return {k: "dense" if "v" in t.pins else anchor for k, t in self.compressed.items()}

    def last_stages(self, header: np.ndarray) -> Iterator[tuple[str | None, Formats, str]]:
        """The rule for `alpha`, the momentum and the `mu_dtype` that give this header, if any."""
        for formats in map(self._formats, _MOMENTA):
            spelt = [(k, *(x[:1] if parts.rank_in(x[0]) else x)) for k, x in formats.items()]
            for rule, dtype in itertools.product((None, *parts.RULES), fingerprints.MU_DTYPES):
                if self.signed(header, "blend", rule, dtype, spelt):
                    yield rule, formats, dtype

    def _formats(self, momentum: str | None) -> Formats:
        def name(tensor: Reading) -> str | None:
            pinned = (pin for pin in tensor.pins if pin in _MOMENTA)
            return next(pinned, None) if tensor.pins else momentum

        return {k: self._format(t, each) for k, t in self.compressed.items() if (each := name(t))}

    def _format(self, tensor: Reading, name: str) -> tuple[str, int]:
        form, (rows, columns) = tensor.form, tensor.form.lengths
        if rank := parts.rank_in(name):
            if 4 * rank * (rows + columns) <= rows * columns:
                return name, 0
            name = "int8"

        def drawbacks(axis: int) -> tuple[float, bool]:
            size, fields, mesh_axes = form.shape[axis], parts.fields_of(name), tensor.spec[axis]
            stripes = self.stripes.get(mesh_axes, max(self.counts, default=1))
            padding = form.size // size * (size + -size % fields) / form.size - 1
            return max(padding, 1 / 32), bool(mesh_axes and size % (fields * stripes))

        axes = form.rows[::-1] + form.columns
        return name, min(axes, key=drawbacks) if name in BITS else axes[0]


def read(reader: Reader, given: Given) -> Saved:
    header = reader.header(2)
    model, names = first(
        (
            (model, names)
            for model in itertools.starmap(_Model, fingerprints.readings(given))
            for anchor in fingerprints.ANCHORS
            for names in [model.anchor_names(anchor)]
            if model.signed(header, "anchor", list(names.values()))
        ),
        fingerprints.OTHER_MODEL,
    )
    forms = [tensor.form for tensor in model.tensors]
    count, not_finite = (reader.take("a counter", dtype="int32") for _ in range(2))
    anchors = parts.read_anchors(reader, forms, [names.get(k, EXACT) for k in range(len(forms))])
    tensors = [SavedTensor(x.own_shape, x.order, a) for x, a in zip(forms, anchors, strict=True)]
    saved = Saved(tensors, count, not_finite, reader.take("the norm", dtype="float32"))

    # The middle stages may have been left out of a chain, or have held only their headers.
    while True:
        header, following = reader.header(2), reader.peek()
        if model.signed(header, "sketch") or model.signed(header, "select"):
            continue
        if last := next(model.last_stages(header), None):
            break
        if following is not None and following.dtype.kind == "u":
            _read_pool(reader, header, model, given, saved)
        else:
            model.read_sketches(reader, header, given.sketch_seed, saved)
    rule, formats, mu_dtype = last
    saved.alpha = parts.read_alpha(reader, rule, saved)
    parts.read_momenta(reader, forms, formats, mu_dtype, saved)
    return saved


def _read_pool(
    reader: Reader, header: np.ndarray, model: _Model, given: Given, saved: Saved
) -> None:
    pool = reader.take("the pool", None, *page_shape(model.counts, model.page_length))
    pages = reader.take("the page table", None, 2, None, dtype="int32")
    age, written = (reader.take("the ledger", len(pages), 2, dtype="int32") for _ in range(2))
    # Only with the tier int8 are the planes bytes.
    has_peaks = pool.dtype.itemsize == 1
    peak = reader.take("the peaks", len(pages)) if has_peaks else np.zeros(len(pages))
    probes, after = parts.read_evidence(reader, _AFTER_PROBES)
    parts.require_one_owner(pages[pages > 0] - 1, len(pool))
    if not given.needs_v and not pages[:, _MOMENTUM].any():
        # The pool is dropped, so it does not matter which options it had.
        return

    count = probes[0].shape[-1] if probes and probes[0].ndim else _FEWEST_PROBES
    choices = model.labellings(given), fingerprints.subsets(_TIERS), fingerprints.scorings(given)
    labels, tiers, (score, _, _, seed) = first(
        (
            (labels, tiers, x)
            for labels, tiers, x in itertools.product(*choices)
            if model.signed(header, "select", labels, count, len(pool), tiers, [x[0], "", *x[1:]])
        ),
        fingerprints.OTHER_POOL,
    )
    ledgers = [Ledger(pages[:, k], age[:, k], written[:, k], peak) for k in (_V, _MOMENTUM)]
    candidates, start = [], 0
    for index, label in labels:
        tensor, into = model.tensors[index], saved.tensors[index]
        (tiles, layers), stripes = model.tiles(tensor), model.stripes_of(tensor)._replace(layers=1)
        place = pool, start, tensor.form, tiles, stripes
        into.pooled_v, into.pooled_momentum = (ledger.moment(*place) for ledger in ledgers)
        candidates.append(Candidate(index, label, layers, tensor.form.order, start))
        start += tiles.count
    if start != len(pages):
        refuse(fingerprints.OTHER_POOL)

    # The horizon's later arrays, and every tier's bounds but the first, were about momentum.
    probes = *(probes[:2] if score == "horizon" else probes), after[-1]
    verdicts = (*(bound[:, 0] for bound in after[3:6]), after[6]) if tiers[0][1] == _V else ()
    saved.evidence = Evidence(after[:3], tuple(candidates), score, seed, verdicts, probes)
