"""Fills rows with whole examples, and deals the rows out to the steps."""

import bisect
import collections
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from dosa_optax.finetune.data.corpus import Corpus
from dosa_optax.finetune.model.llama import UNLABELLED, Rows

MOST_PADDING = 0.04
SHORTEST_ROW = 256
_MULTIPLE = 16

Row = list[int]
"""The numbers of its examples."""


def pack(lengths: np.ndarray, examples: np.ndarray, length: int, seed: int = 0) -> list[Row]:
    """Best fit, the longest first. The seed decides among examples of one length."""
    shuffled = np.random.default_rng(seed).permutation(examples)
    ordered = shuffled[np.argsort(-lengths[shuffled], kind="stable")]
    rows: list[Row] = []
    rows_by_room: dict[int, list[Row]] = collections.defaultdict(list)
    rooms: list[int] = []
    for example, size in zip(ordered.tolist(), lengths[ordered].tolist(), strict=True):
        place = bisect.bisect_left(rooms, size)
        if place == len(rooms):
            room, row = length, Row()
            rows.append(row)
        else:
            room, row = rooms[place], rows_by_room[rooms[place]].pop()
            if not rows_by_room[room]:
                del rooms[place]
        row.append(example)
        if not rows_by_room[room - size]:
            bisect.insort(rooms, room - size)
        rows_by_room[room - size].append(row)
    return rows


def shortest_row(lengths: np.ndarray, limit: int | None) -> int:
    shortest = _rounded_up(max(int(lengths.max()), min(SHORTEST_ROW, int(lengths.sum()) // 32)))
    return min(shortest, limit or shortest)


def choose_length(
    lengths: np.ndarray, train: np.ndarray, shortest: int, limit: int | None, rows_in_step: int
) -> int:
    """The shortest row that leaves little padding, since attention costs more in a longer one.

    An epoch's last step counts in full, so the bound holds for any number of epochs.
    """
    # More examples than these pack no differently.
    sample = np.random.default_rng(0).permutation(train)[:20_000]
    rows_in_step = rows_in_step if len(sample) == len(train) else 1
    padding, length = dict[int, float](), shortest
    while length <= (limit or max(2 * shortest, 2048)):
        rows = _rounded_up(len(pack(lengths, sample, length)), rows_in_step)
        padding[length] = 1 - lengths[sample].sum() / (rows * length)
        if padding[length] <= MOST_PADDING:
            break
        length = _rounded_up(length + max(length // 100, 1))
    return min(padding, key=padding.__getitem__)


def _rounded_up(number: int, multiple: int = _MULTIPLE) -> int:
    return -(-number // multiple) * multiple


@dataclasses.dataclass(frozen=True)
class Deal:
    """Shuffled epochs end to end. A step's rows do not depend on where the run resumed."""

    rows: Sequence[Row]
    rows_in_step: int
    total: int
    """The rows of the whole run."""
    seed: int

    @property
    def steps(self) -> int:
        return -(-self.total // self.rows_in_step)

    def at(self, step: int) -> list[Row]:
        """The first step is 1."""
        places = range((step - 1) * self.rows_in_step, min(step * self.rows_in_step, self.total))
        count = len(self.rows)
        return [self.rows[_order(self.seed, k // count, count)[k % count]] for k in places]

    def token_count(self, lengths: np.ndarray) -> int:
        filled = np.array([lengths[row].sum() for row in self.rows])
        epochs, rest = divmod(self.total, len(filled))
        last = _order(self.seed, epochs, len(filled))[:rest]
        return int(epochs * filled.sum() + filled[last].sum())


@functools.lru_cache(2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def to_arrays(corpus: Corpus, rows: Sequence[Row], shape: tuple[int, int]) -> Rows:
    """Padding has no label, and its position of zero lets it see only itself."""
    tokens, positions = np.zeros((2, *shape), np.int32)
    labels = np.full(shape, UNLABELLED, np.int32)
    for index, row in enumerate(rows):
        start = 0
        for ids, is_learned in map(corpus.__getitem__, row):
            place = index, slice(start, start := start + len(ids) - 1)
            tokens[place], positions[place] = ids[:-1], np.arange(len(ids) - 1)
            labels[place] = np.where(is_learned[1:], ids[1:], UNLABELLED)
    return Rows(tokens, labels, positions)
