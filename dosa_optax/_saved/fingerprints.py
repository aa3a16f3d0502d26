"""How formats 1 and 2 read a model, and how they signed what they chose with a hash.

A hash cannot be read, so a reader tries each choice that there was until one gives it. No rule by
which a budget chose is needed. Nothing here may change what it reads.
"""

import collections
import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from dosa_optax._saved import parts
from dosa_optax._saved.geometry import Axes, Shape, Stripes
from dosa_optax._saved.leaves import Reader, refuse
from dosa_optax._saved.parts import Form
from dosa_optax._saved.record import Hashes, Label, Saved

T = TypeVar("T")
MeshAxes = tuple[str, ...]
Spec = tuple[MeshAxes, ...]
Labels = list[tuple[int, Label]]

ANCHORS = "factored", "8bit", *(f"rank{rank}" for rank in range(1, 257))
MU_DTYPES = "float32", "bfloat16", "float16", "float64"
OTHER_MODEL = "it has other `params`, `stacked`, `kernel_axes`, `pins` or `sharding`"
OTHER_POOL = "its pool is damaged, or had another `promotion`'s candidates or seed"
_SMALL = 1024


class Parameter(NamedTuple):
    """What the user says of a tensor, in its own axes. A complex one's end in its two parts."""

    name: str
    shape: Shape
    is_complex: bool
    stack: Axes
    sides: tuple[Axes, Axes] | None
    pins: tuple[str, ...]
    spec: Spec


class Given(NamedTuple):
    """What the new optimizer tells of the old. It `needs_v` if it has a place for a pool's."""

    parameters: list[Parameter]
    stripes: dict[MeshAxes, int]
    sketch_seed: int
    pool_seed: int
    labels: Labels
    needs_v: bool


class Reading(NamedTuple):
    """One tensor. The first `stacked` axes of its form counted matrices.

    `leading` are the parameter's axes that were moved to the front.
    """

    form: Form
    stacked: int
    leading: Axes
    pins: tuple[str, ...]
    spec: Spec

    @property
    def matrix(self) -> list[object]:
        """As it was signed, with booleans for no axis of matrices and for one."""
        stacked = self.stacked if self.stacked > 1 else bool(self.stacked)
        return [self.form.shape, stacked, self.stacked + len(self.form.rows)]

    @property
    def is_large(self) -> bool:
        rows, columns = self.form.lengths
        return self.form.size > 0 and min(rows, columns) > 1 and rows * columns > _SMALL


@dataclasses.dataclass(frozen=True)
class Model:
    """A model as formats 1 and 2 read it. Each of them says what else it signed."""

    tensors: list[Reading]
    stripes: dict[MeshAxes, int]

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(self.stripes.values())

    @property
    def parameters(self) -> int:
        return sum(tensor.form.size for tensor in self.tensors)

    @functools.cached_property
    def compressed(self) -> dict[int, Reading]:
        return {k: tensor for k, tensor in enumerate(self.tensors) if not tensor.form.is_exact}

    @property
    def sketchable(self) -> dict[int, Reading]:
        return {k: tensor for k, tensor in self.compressed.items() if "floor" not in tensor.pins}

    def striped_axes(self, tensor: Reading) -> tuple[int | None, ...]:
        raise NotImplementedError

    def identity(self) -> list[object]:
        raise NotImplementedError

    def stripes_of(self, tensor: Reading) -> Stripes:
        axes = self.striped_axes(tensor)
        layers = tensor.form.shape[0] if tensor.stacked and 0 not in axes else 1
        return Stripes(self.counts, axes, layers)

    def signed(self, header: np.ndarray, *identity: object) -> bool:
        """Whether a stage of this identity wrote this header."""
        digest = self._digest.copy()
        digest.update(f"{json.dumps(identity)}]".encode())
        return digest.digest().startswith(header[1:].astype("<u4").tobytes())

    @functools.cached_property
    def _digest(self) -> "hashlib._Hash":
        return hashlib.sha256(f"[{json.dumps(self.identity())}, ".encode())

    def labellings(self, given: Given) -> list[Labels]:
        """The candidates that a pool may have had: the new pool's, or either named set."""
        free, named = [k for k, x in self.compressed.items() if not x.pins], given.labels
        # A tensor that is exact today is no candidate any more, whatever it was.
        mixed = [[(k, dict(named).get(k, label)) for k in free] for label in (True, "")]
        return [named, *mixed, *([(k, label) for k in free] for label in (True, ""))]

    def read_sketches(self, reader: Reader, header: np.ndarray, seed: int, saved: Saved) -> None:
        sketched = [(tensor.form, self.stripes_of(tensor)) for tensor in self.sketchable.values()]
        buckets = parts.read_buckets(reader, sketched)
        widths, moments = [each.width for each in buckets], "".join(buckets[0].moments)
        hashes: list[Hashes] = [("fold", seed), ("scatter", seed), ("fold", 0), ("scatter", 0)]
        saved.hashes = first(
            (each for each in hashes if self.signed(header, "sketch", widths, moments, *each)),
            "its sketches are damaged, or had another `Sketch.seed` than `sketch` gives",
        )
        for index, each in zip(self.sketchable, buckets, strict=True):
            saved.tensors[index].buckets = each


def first(found: Iterable[T], otherwise: str) -> T:
    for each in found:
        return each
    refuse(otherwise)


def subsets(items: tuple[T, ...]) -> Iterator[tuple[T, ...]]:
    return (x for n in range(1, len(items) + 1) for x in itertools.combinations(items, n))


def scorings(given: Given) -> Iterator[tuple[str, str, str, int]]:
    """The score, its directions, its gradients and its seed."""
    scores, seeds = ("horizon", "one_step", "fixed"), {given.pool_seed, 0}
    return itertools.product(scores, ("probe", "sketch"), ("next", "batches"), seeds)


def readings(given: Given) -> Iterator[tuple[list[Reading], dict[MeshAxes, int]]]:
    """The tensors and the stripes that the old optimizer may have had, the likeliest first.

    A budget of 100% pins every free tensor exact, and either optimizer may have had one.
    """
    pins = [parameter.pins for parameter in given.parameters]
    pinnings = pins, [x or ("exact",) for x in pins], [x * (x != ("exact",)) for x in pins]
    for count, pinning in itertools.product((None, *(2**k for k in range(11))), pinnings):
        tensors = list(map(_read, given.parameters, pinning))
        for axes in _stripe_axes(tensors) if count is None or given.stripes else ():
            usual = max(given.stripes.values(), default=1)
            yield tensors, {each: count or given.stripes.get(each, usual) for each in axes}


def fitted_to_rows(length: int, rows: Iterable[tuple[int, int]]) -> int:
    """Shrinks a page to a multiple of the `(row length, parameters)` that cover the most."""
    covered: collections.Counter[int] = collections.Counter()
    for row, size in rows:
        covered[row] += size
    common = 1
    for row, _ in sorted(covered.items(), key=lambda item: (-item[1], item[0])):
        if math.lcm(common, row) <= length:
            common = math.lcm(common, row)
    return length // common * common


def _read(parameter: Parameter, pins: tuple[str, ...]) -> Reading:
    """The marked axes came first, and an unmarked kernel was the squarest matrix."""
    rank, stack = len(parameter.shape) - parameter.is_complex, parameter.stack
    others = [axis for axis in range(rank) if axis not in stack]
    if parameter.sides is None:
        sizes = [parameter.shape[axis] for axis in others]
        rows = min(range(len(sizes) + 1), key=lambda n: math.prod(sizes[:n]) + math.prod(sizes[n:]))
    else:
        one, other = sorted(map(sorted, parameter.sides))
        stack += tuple(axis for axis in others if axis not in one + other)
        others, rows = one + other, len(one)
    order = (*stack, *others, *[rank] * parameter.is_complex)
    moved = next(k for k in range(len(order) + 1) if list(order[k:]) == sorted(order[k:]))
    shape, split = tuple(parameter.shape[axis] for axis in order), len(stack) + rows
    sides = tuple(range(len(stack), split)), tuple(range(split, len(order)))
    form, spec = Form(parameter.name, shape, order, *sides, False), parameter.spec
    reading = Reading(form, len(stack), order[:moved], pins, tuple(spec[axis] for axis in order))
    return reading._replace(form=form._replace(is_exact="exact" in pins or not reading.is_large))


def _stripe_axes(tensors: list[Reading]) -> list[Spec]:
    """More than two may be Flax's logical names. Format 1 then took none, and format 2 a few."""
    every = _disjoint([tensor.spec for tensor in tensors])
    if len(every) <= 2:
        return [every]
    largest = max((t for t in tensors if any(t.spec)), key=lambda tensor: tensor.form.size)
    longest = np.argsort([-size for size in largest.form.shape], kind="stable")
    return [every, _disjoint([tuple(largest.spec[axis] for axis in longest)])[:2], ()]


def _disjoint(specs: list[Spec]) -> Spec:
    chosen: list[MeshAxes] = []
    for axes in filter(None, itertools.chain(*specs)):
        if not any(set(axes) & set(earlier) for earlier in chosen):
            chosen.append(axes)
    return tuple(chosen)
