"""The command-line options that the tables share."""

import dataclasses
from pathlib import Path
from typing import Literal

from benchmarks.harness.cli import InputError
from benchmarks.harness.records import RESULTS, Records
from benchmarks.paper.sweep import Measure, Sweep
from benchmarks.paper.training import Factory, Problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    preset: Literal["reduced", "paper"] = "reduced"
    """`reduced` takes minutes on one core. `paper` has the paper's sizes, for an accelerator."""
    results: Path = RESULTS
    """The folder of recorded runs. Repeating a command does only the runs that it lacks."""
    checkpoints: Path = Path("runs")
    """Where a long run keeps its progress until it ends."""

    def problem_name(self, model: str) -> str:
        name = Path(model).name
        return name if self.preset == "reduced" else f"{name}-full"

    def records(self, table: str, problem: Problem) -> Records:
        return Records(self.results / f"paper-{table}-{problem.name}.jsonl", problem.setup)

    def sweep(
        self,
        problem: Problem,
        records: Records,
        variant: str,
        factory: Factory,
        measure: Measure | None = None,
    ) -> Sweep:
        return Sweep(problem, records, self.checkpoints, {"variant": variant}, factory, measure)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextOptions(Options):
    text: tuple[Path, ...]
    """Text files to train on, such as wiki.train.raw."""
    heldout_text: tuple[Path, ...]
    """Text files to evaluate on, such as wiki.valid.raw."""

    def __post_init__(self) -> None:
        if not self.text or not self.heldout_text:
            raise InputError("--text and --heldout-text each need at least one file.")
