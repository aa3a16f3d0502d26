"""Tables and plots of recorded runs."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from benchmarks.harness.records import Record
from benchmarks.harness.sweep import SEEDS, TUNING_SEED, heldout_loss
from benchmarks.harness.tables import markdown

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


def outcomes(runs: Sequence[Record]) -> dict[str, Outcome]:
    """One workload's optimizers with a bracketed rate and every seed done, smallest state first."""
    finished = []
    for optimizer in dict.fromkeys(run["optimizer"] for run in runs):
        own = {(run["rate"], run["seed"]): run for run in runs if run["optimizer"] == optimizer}
        grid = {rate: heldout_loss(run) for (rate, seed), run in own.items() if seed == TUNING_SEED}
        rate = min(sorted(grid), key=grid.__getitem__)
        tuned = own[rate, TUNING_SEED]
        seeds = range(tuned.get("seeds", len(SEEDS)))
        if {rate / 2, rate * 2} <= grid.keys() and all((rate, seed) in own for seed in seeds):
            losses = [heldout_loss(own[rate, seed]) for seed in seeds]
            mean = statistics.fmean(losses)
            deviation = statistics.stdev(losses) if math.isfinite(mean) and seeds[1:] else math.nan
            finished.append(
                Outcome(optimizer, rate, tuned["state_bytes"], mean, deviation, len(seeds))
            )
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
    rows = []
    for each in results.values():
        share = closed = behind = ""
        if adamw is not None:
            share, errors = (
                f"{each.state_bytes / adamw.state_bytes:.1%}",
                errors_behind(each, adamw),
            )
            behind = "" if each is adamw or math.isnan(errors) else f"{errors:+.1f}"
            if adafactor is not None and errors_behind(adafactor, adamw) > SIGNIFICANT_ERRORS:
                closed = f"{(adafactor.mean - each.mean) / (adafactor.mean - adamw.mean):.0%}"
        loss = f"{each.mean:.4f}" + f" ± {each.deviation:.4f}" * (each.seeds > 1)
        size = f"{each.state_bytes:,}"
        rows.append([f"`{each.optimizer}`", loss, f"{each.rate:g}", size, share, closed, behind])
    header = ["Optimizer", "Held-out loss", "Rate", "State bytes", "Of AdamW's", "Gap closed"]
    return markdown(rows, [*header, "Behind AdamW, standard errors"])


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
