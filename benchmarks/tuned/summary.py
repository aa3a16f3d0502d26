"""Tables and curves of the recorded runs."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness.records import Record
from benchmarks.harness.tables import markdown
from benchmarks.tuned.search import SEEDS


def finished(runs: Sequence[Record]) -> dict[str, list[Record]]:
    """The reported runs of each optimizer that has them all."""
    reported = [run for run in runs if run["seed"] in SEEDS]
    names = dict.fromkeys(run["optimizer"] for run in reported)
    groups = {name: [run for run in reported if run["optimizer"] == name] for name in names}
    return {name: own for name, own in groups.items() if len(own) == len(SEEDS)}


def table(results: dict[str, list[Record]]) -> str:
    """The state is a share of AdamW's, and the weights are a share of its float32 ones."""
    adamw = results["adamw"][0] if "adamw" in results else None

    def row(name: str, runs: list[Record]) -> dict[str, str]:
        first = runs[0]
        cells = {"optimizer": name, "held-out loss": _spread(runs, "loss")}
        cells |= {"unrelated text": _spread(runs, "unrelated")} if "unrelated" in first else {}
        for column, field in ("state", "state_bytes"), ("weights", "weight_bytes"):
            cells[column] = f"{first[field] / adamw[field]:.1%}" if adamw else f"{first[field]:,} B"
        settings = ("steps", "rate", "b2", "decay", "warmup")
        return cells | {x: f"{first[x]:g}" for x in settings} | {"device": first["device"]}

    return markdown([row(*each) for each in results.items()])


def by_step(results: dict[str, list[Record]]) -> str:
    """The mean held-out loss after each share of a run."""

    def row(name: str, runs: list[Record]) -> dict[str, str]:
        steps, curve = _mean_curve(runs)
        losses = {f"{x:.0%}": f"{y:.3f}" for x, y in zip(steps / steps[-1], curve, strict=True)}
        return {"optimizer": name, "steps": f"{steps[-1]:g}"} | losses

    return markdown([row(*each) for each in results.items()])


def plot(results: dict[str, list[Record]], path: Path) -> None:
    """Each optimizer's mean held-out loss during training, from a fifth of the way on."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, longest = figure.subplots(), max(runs[0]["steps"] for runs in results.values())
    for name, runs in results.items():
        steps, curve = _mean_curve(runs)
        shown = steps >= longest / 5
        (line,) = axes.plot(steps[shown], curve[shown], label=name)
        if name == "adamw":
            axes.axhline(curve[-1], color=line.get_color(), linestyle=":", linewidth=1)
    axes.set(xlabel="Steps", ylabel="Held-out loss")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def _mean_curve(runs: list[Record]) -> tuple[np.ndarray, np.ndarray]:
    curve = np.mean([run["curve"] for run in runs], axis=0)
    return np.linspace(0, runs[0]["steps"], len(curve) + 1)[1:], curve


def _spread(runs: list[Record], field: str) -> str:
    values = [run[field] for run in runs]
    if None in values:
        return "diverged"
    return f"{statistics.fmean(values):.4f} ± {statistics.stdev(values):.4f}"
