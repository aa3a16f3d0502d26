"""The figures in the tables' cells."""

import math
import statistics
from collections.abc import Sequence

from benchmarks.harness.loop import ADAMW_BYTES_PER_PARAMETER
from benchmarks.harness.records import Record, heldout_loss
from benchmarks.harness.weights import parameter_count
from benchmarks.paper.training import Problem

_LARGEST_EXPONENT = 700


def spread(values: Sequence[float], sign: str = "") -> str:
    """The mean, with the standard deviation if there are several values."""
    if not all(map(math.isfinite, values)):
        return "diverged"
    deviation = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):{sign}.2f}{deviation}"


def paired_difference(values: Sequence[float], references: Sequence[float]) -> str:
    """Runs with one seed share their start and their data order, so they are compared in pairs."""
    return spread([a - b for a, b in zip(values, references, strict=True)], sign="+")


def perplexities(runs: Sequence[Record]) -> list[float]:
    losses = map(heldout_loss, runs)
    return [math.exp(loss) if loss < _LARGEST_EXPONENT else math.inf for loss in losses]


def state_share(run: Record, problem: Problem) -> str:
    adamw_bytes = ADAMW_BYTES_PER_PARAMETER * parameter_count(problem.shapes)
    return f"{run['state_bytes'] / adamw_bytes:.1%}"
