"""Runs over rates and seeds. A run that is on record is not repeated."""

import collections
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import dosa_optax as dosa
from benchmarks.harness import loop
from benchmarks.harness.records import Record, Records, heldout_loss
from benchmarks.harness.weights import state_bytes
from benchmarks.paper.training import Factory, Problem, Trainer

Measure = Callable[[loop.TrainState], Mapping[str, float]]

TUNING_SEED = 0
SEEDS = (0, 1, 2)
MAX_GRID_POINTS = 12


def best_rate(loss_at: Callable[[float], float], guess: float) -> float:
    """Extends a factor-2 grid from `guess` until its best rate has a neighbour on both sides."""
    losses = {guess: loss_at(guess)}
    while len(losses) <= MAX_GRID_POINTS:
        # Ties go to the lower rate, so a search that starts in divergence walks down.
        best = min(sorted(losses), key=losses.__getitem__)
        untried = [rate for rate in (best / 2, best * 2) if rate not in losses]
        if not untried:
            return best
        losses[untried[0]] = loss_at(untried[0])
    raise RuntimeError(f"No best rate lies inside the grid {losses}. Start from another guess.")


def dosa_metrics(*names: str) -> Measure:
    def measure(state: loop.TrainState) -> dict[str, float]:
        metrics = dosa.metrics(state.opt_state)
        return {name: metrics[name].item() for name in names}

    return measure


class Sweep:
    """One optimizer on one problem.

    `label` is the fields that name it in a record. `measure` adds figures from the final state.
    """

    def __init__(
        self,
        problem: Problem,
        records: Records,
        checkpoints: Path,
        label: dict[str, str],
        factory: Factory,
        measure: Measure | None = None,
    ) -> None:
        self._records, self._label, self._measure = records, label, measure
        self._trainer = Trainer(problem, factory)
        self._checkpoints = checkpoints / f"{records.path.stem}-{problem.setup}"

    def run(self, rate: float, seed: int) -> Record:
        key = self._label | {"rate": rate, "seed": seed}
        if not self._records.matching(**key):
            self._records.append(**key, **self._train(rate, seed))
            print(self._records.matching(**key)[0], file=sys.stderr)
        return self._records.matching(**key)[0]

    def repeat(self, rate: float, seeds: Sequence[int]) -> list[Record]:
        return [self.run(rate, seed) for seed in seeds]

    def tune(self, guess: float) -> float:
        """The best rate of a factor-2 grid that has a worse rate on each side of it."""
        # Resume from the best rate so far, so that a changed guess wastes no runs.
        tried = self._records.matching(**self._label, seed=TUNING_SEED)
        guess = min(tried, key=heldout_loss)["rate"] if tried else guess
        return best_rate(lambda rate: heldout_loss(self.run(rate, TUNING_SEED)), guess)

    def _train(self, rate: float, seed: int) -> dict[str, float]:
        start, problem = time.perf_counter(), self._trainer.problem
        name = " ".join(self._label.values())
        folder = self._checkpoints / re.sub(r"[^\w.]+", "-", f"{name} {rate} {seed}")
        _, state = collections.deque(self._trainer.steps(rate, seed, folder), maxlen=1)[0]
        figures = loop.evaluate(problem.task, state, problem.heldout_batch_size)
        figures |= self._measure(state) if self._measure else {}
        return {name: round(value, 6) for name, value in figures.items()} | {
            "state_bytes": state_bytes(state.opt_state),
            "seconds": round(time.perf_counter() - start, 1),
        }
