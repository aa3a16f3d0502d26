"""Runs over rates and seeds. A run that is on record is not repeated."""

import collections
import math
import re
import sys
import time
from collections.abc import Callable, Sequence

import dosa_optax as dosa
from benchmarks.paper.options import Options
from benchmarks.paper.records import Record, Records
from benchmarks.paper.training import Problem, Trainer
from benchmarks.quality.training import Factory
from benchmarks.quality.tuning import TUNING_SEED, best_rate, state_bytes
from examples import loop

Measure = Callable[[loop.TrainState], dict[str, float]]


def heldout_loss(run: Record) -> float:
    """Infinite if the run diverged."""
    return math.inf if run["loss"] is None else run["loss"]


def dosa_metrics(*names: str) -> Measure:
    def measure(state: loop.TrainState) -> dict[str, float]:
        metrics = dosa.metrics(state.opt_state)
        return {name: metrics[name].item() for name in names}

    return measure


class Sweep:
    """One variant of one table. `measure` adds figures from the final state to each record."""

    def __init__(
        self,
        problem: Problem,
        records: Records,
        options: Options,
        variant: str,
        factory: Factory,
        measure: Measure | None = None,
    ) -> None:
        self._records, self._variant, self._measure = records, variant, measure
        self._trainer = Trainer(problem, factory)
        self._checkpoints = options.checkpoints / f"{records.path.stem}-{problem.setup}"

    def run(self, rate: float, seed: int) -> Record:
        key = {"variant": self._variant, "rate": rate, "seed": seed}
        if not self._records.matching(**key):
            self._records.append(**key, **self._train(rate, seed))
            print(self._records.matching(**key)[0], file=sys.stderr)
        return self._records.matching(**key)[0]

    def repeat(self, rate: float, seeds: Sequence[int]) -> list[Record]:
        return [self.run(rate, seed) for seed in seeds]

    def tune(self, guess: float) -> float:
        """The best rate of a factor-2 grid that has a worse rate on each side of it."""
        return best_rate(lambda rate: heldout_loss(self.run(rate, TUNING_SEED)), guess)

    def _train(self, rate: float, seed: int) -> dict[str, float]:
        start, problem = time.perf_counter(), self._trainer.problem
        folder = self._checkpoints / re.sub(r"[^\w.]+", "-", f"{self._variant} {rate} {seed}")
        _, state = collections.deque(self._trainer.steps(rate, seed, folder), maxlen=1)[0]
        figures = loop.evaluate(problem.task, state, problem.heldout_batch_size)
        figures |= self._measure(state) if self._measure else {}
        return {name: round(value, 6) for name, value in figures.items()} | {
            "state_bytes": state_bytes(state.opt_state),
            "seconds": round(time.perf_counter() - start, 1),
        }
