"""The reader of format 3, whose headers say what it is. It may never change what it reads."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np

from dosa_optax._saved import parts
from dosa_optax._saved.fingerprints import Given, Parameter
from dosa_optax._saved.geometry import Stripes, Tiles, page_shape
from dosa_optax._saved.leaves import Reader, refuse
from dosa_optax._saved.parts import Form, Ledger
from dosa_optax._saved.record import EXACT, Candidate, Evidence, Saved, SavedTensor

# A header, or a part of one.
Json = Any

_TIERS = {"v16": "uint16", "v": "uint32"}
# After the probes come their age, three counters, three bounds and the flags.
_AFTER_PROBES = 0, 0, 0, 0, 1, 1, 1, 1


def read(reader: Reader, given: Given) -> Saved:
    """Of `given`, only the parameters' names and shapes count."""
    header, parameters = _header(reader), given.parameters
    model = json.dumps([[each.name, each.shape] for each in parameters])
    if header.get("model") != hashlib.sha256(model.encode()).hexdigest()[:8]:
        refuse("it was made for `params` of other names or shapes")
    entries = _each(header["anchors"], range(len(parameters))).values()
    forms = list(map(_form, parameters, entries))
    count, not_finite = (reader.take("a counter", dtype="int32") for _ in range(2))
    anchors = parts.read_anchors(reader, forms, [x[3] if x[1:] else EXACT for x in entries])
    tensors = [SavedTensor(x.own_shape, x.order, a) for x, a in zip(forms, anchors, strict=True)]
    saved = Saved(tensors, count, not_finite, reader.take("the norm", dtype="float32"))

    compressed, header = {k: x for k, x in enumerate(forms) if not x.is_exact}, _header(reader)
    if "hash" in header:
        _read_sketches(reader, header, compressed, saved)
        header = _header(reader)
    if "tier" in header:
        _read_pool(reader, header, compressed, saved)
        header = _header(reader)
    if "mu" not in header:
        refuse("its last stage is missing")
    named = _each(header["momentum"], compressed).items()
    formats = {k: (entry[0], entry[1] if entry[1:] else 0) for k, entry in named if entry}
    parts.read_momenta(reader, forms, formats, header["mu"], saved)
    return dataclasses.replace(saved, alpha=parts.read_alpha(reader, header.get("alpha"), saved))


def _header(reader: Reader) -> Json:
    try:
        header = json.loads(reader.header(3).tobytes())
    except (json.JSONDecodeError, UnicodeError):
        refuse("a header is damaged")
    if header["format"] != 3:
        raise ValueError(
            f"`saved` has format version {header['format']}, and this release reads up to version "
            "3. Upgrade dosa-optax."
        )
    return header


def _each(by_kind: Json, indices: Json) -> dict[int, Json]:
    """From the distinct entries, and each tensor's number among them if there are several."""
    kinds, numbers = by_kind
    return {k: kinds[n] for k, n in zip(indices, numbers or [0] * len(indices), strict=True)}


def _form(parameter: Parameter, entry: Json) -> Form:
    """The entry has the axis that was moved to the front. Unless it was exact, its sides follow."""
    rank = len(parameter.shape)
    order = tuple(sorted(range(rank), key=lambda axis: axis != entry[0]))
    sides = entry[1:3] or [(), ()]
    rows, columns = (tuple(axis % rank for axis in side) for side in sides)
    shape = tuple(parameter.shape[axis] for axis in order)
    return Form(parameter.name, shape, order, rows, columns, is_exact=len(entry) == 1)


def _read_sketches(reader: Reader, header: Json, forms: dict[int, Form], saved: Saved) -> None:
    sketched: dict[int, tuple[Form, Stripes]] = {}
    for index, axes in _each(header["stripes"], forms).items():
        if axes is not None:
            shape = reader.shape_at(len(sketched))
            if len(shape) != len(axes) + 2:
                refuse("its sketches are damaged")
            sketched[index] = forms[index], Stripes(shape[:-2], tuple(axes), shape[-2])
    for index, each in zip(sketched, parts.read_buckets(reader, [*sketched.values()]), strict=True):
        saved.tensors[index].buckets = each
    saved.hashes = tuple(header["hash"])


def _read_pool(reader: Reader, header: Json, forms: dict[int, Form], saved: Saved) -> None:
    (*counts, length), (score, *_, seed) = header["page"], header["score"]
    members = {k: entry for k, entry in _each(header["tiles"], forms).items() if entry}
    tilings = {k: Tiles(forms[k].shape, tuple(x[2]), x[3]) for k, x in members.items()}
    shape, total = page_shape(tuple(counts), length), sum(x.count for x in tilings.values())
    pool = reader.take("the pool", None, *shape, dtype=_TIERS[header["tier"]])
    pages, age = (reader.take("the ledger", total, dtype="int32") for _ in range(2))
    parts.require_one_owner(pages[pages > 0] - 1, len(pool))
    probes, (observed, *record) = parts.read_evidence(reader, _AFTER_PROBES)

    ledger = Ledger(pages[:, None], age, pool.itemsize * (pages > 0), np.zeros(total))
    candidates, start = [], 0
    for index, (label, axes, cuts, extent) in members.items():
        form, tiles, stripes = forms[index], tilings[index], Stripes(tuple(counts), tuple(axes))
        saved.tensors[index].pooled_v = ledger.moment(pool, start, form, tiles, stripes)
        is_stack = 0 not in form.rows + form.columns
        layered = is_stack and cuts[0] == 1 and (len(cuts) > 1 or extent == 1)
        layers = form.shape[0] if layered else 1
        candidates.append(Candidate(index, label, layers, form.order, start))
        start += tiles.count
    counters, verdicts, probes = tuple(record[:3]), tuple(record[3:]), (*probes, observed)
    saved.evidence = Evidence(counters, tuple(candidates), score, seed, verdicts, probes)
