"""Tables and plots of recorded runs."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from benchmarks.quality.records import Run
from benchmarks.quality.tuning import TUNING_SEED

MOMENTUM_FREE_ADAFACTORS = ("adafactor", "adafactor-scaled")
SIGNIFICANT_ERRORS = 3


class Outcome(NamedTuple):
    """One optimizer's held-out loss over the seeds, at its tuned rate."""

    optimizer: str
    rate: float
    state_bytes: int
    mean: float
    deviation: float
    seeds: int = 3


def outcomes(runs: Sequence[Run]) -> dict[str, Outcome]:
    """One workload's optimizers with a bracketed rate and every seed done, smallest state first."""
    finished = []
    for optimizer in dict.fromkeys(run.optimizer for run in runs):
        own = {(run.rate, run.seed): run for run in runs if run.optimizer == optimizer}
        grid = {rate: run.loss for (rate, seed), run in own.items() if seed == TUNING_SEED}
        rate = min(sorted(grid), key=grid.__getitem__)
        seeds = range(own[rate, TUNING_SEED].seeds)
        if {rate / 2, rate * 2} <= grid.keys() and all((rate, seed) in own for seed in seeds):
            losses = [own[rate, seed].loss for seed in seeds]
            mean = statistics.fmean(losses)
            deviation = statistics.stdev(losses) if math.isfinite(mean) and seeds[1:] else math.nan
            size = own[rate, TUNING_SEED].state_bytes
            finished.append(Outcome(optimizer, rate, size, mean, deviation, len(seeds)))
    return {each.optimizer: each for each in sorted(finished, key=lambda each: each.state_bytes)}


def errors_behind(outcome: Outcome, reference: Outcome) -> float:
    """How far `outcome`'s loss lies above `reference`'s, in standard errors of the difference."""
    error = math.hypot(outcome.deviation, reference.deviation) / math.sqrt(outcome.seeds)
    return (outcome.mean - reference.mean) / error if error else math.nan


def table(results: Mapping[str, Outcome]) -> str:
    """Markdown. The gap runs from the better Adafactor to AdamW, and counts only if significant."""
    adamw = results.get("adamw")
    adafactors = [results[name] for name in MOMENTUM_FREE_ADAFACTORS if name in results]
    adafactor = min(adafactors, key=lambda each: each.mean, default=None)
    lines = [
        "| Optimizer | Held-out loss | Rate | State bytes | Of AdamW's | Gap closed "
        "| Behind AdamW, standard errors |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for each in results.values():
        share = closed = behind = ""
        if adamw is not None:
            share = f"{each.state_bytes / adamw.state_bytes:.1%}"
            behind = "" if each is adamw else f"{errors_behind(each, adamw):+.1f}"
            if adafactor is not None and errors_behind(adafactor, adamw) > SIGNIFICANT_ERRORS:
                closed = f"{(adafactor.mean - each.mean) / (adafactor.mean - adamw.mean):.0%}"
        lines.append(
            f"| `{each.optimizer}` | {each.mean:.4f} ± {each.deviation:.4f} | {each.rate:g} "
            f"| {each.state_bytes:,} | {share} | {closed} | {behind} |"
        )
    return "\n".join(lines)


def plot(by_workload: Mapping[str, Mapping[str, Outcome]], path: Path) -> None:
    """One panel per workload. Entries named `dosa-<number>` are joined into a curve."""
    columns = min(3, len(by_workload))
    rows = math.ceil(len(by_workload) / columns)
    figure = Figure(figsize=(4.5 * columns, 3.4 * rows + 0.8), layout="constrained")
    others = sorted(
        {name for results in by_workload.values() for name in results if not _on_dial(name)}
    )
    legend: dict[str, Any] = {}
    for panel, (workload, results) in enumerate(by_workload.items(), start=1):
        axes = figure.add_subplot(rows, columns, panel, title=workload, xscale="log")
        axes.set(xlabel="optimizer state, bytes", ylabel="held-out loss")
        series = [("DOSA", "o-k", [each for name, each in results.items() if _on_dial(name)])]
        for index, name in enumerate(others):
            style = f"{'sD^vP<>X'[index % 8]}C{index % 10}"
            series.append((name, style, [results[name]] if name in results else []))
        for label, style, points in series:
            if points:
                _, _, sizes, means, deviations, _ = zip(*points, strict=True)
                legend[label] = axes.errorbar(sizes, means, deviations, fmt=style, capsize=2)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2 * columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def _on_dial(name: str) -> bool:
    return name.removeprefix("dosa-").isdigit()
