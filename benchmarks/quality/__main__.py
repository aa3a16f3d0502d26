"""Held-out loss against state bytes. Repeating a command resumes it."""

import dataclasses
import sys
from pathlib import Path
from typing import Literal

import tyro

from benchmarks.harness.cli import InputError
from benchmarks.harness.records import Records
from benchmarks.harness.sweep import Sweep
from benchmarks.quality import summary
from benchmarks.quality.optimizers import Contender, contenders
from benchmarks.quality.workload import Workload
from benchmarks.quality.workloads import PRESETS, Data, load_workload

RESULTS = Path(__file__).parents[1] / "results"


def _path(results: Path, workload: str) -> Path:
    return results / f"quality-{workload}.jsonl"


def compete(workload: Workload, name: str, contender: Contender, results: Path) -> None:
    """Makes the runs that are not on record yet."""
    records = Records(_path(results, workload.name), workload.problem.setup)
    problem = dataclasses.replace(workload.problem, steps=round(contender.length * workload.steps))
    label, seeds = {"workload": workload.name, "optimizer": name}, {"seeds": workload.seeds}
    sweep = Sweep(
        problem, records, results / "checkpoints", label, contender.factory, lambda _: seeds
    )
    sweep.repeat(sweep.tune(workload.rate_guess * contender.rate_scale), range(workload.seeds))


def run(
    workloads: tuple[str, ...] = (),
    data: tyro.conf.OmitArgPrefixes[Data] = Data(),  # noqa: B008
    optimizers: tuple[str, ...] = (),
    results: Path = RESULTS,
    redo: bool = False,
    preset: Literal["cpu", "gpu"] = "cpu",
) -> None:
    """Tunes each optimizer's learning rate, then trains every seed at the best.

    Args:
        workloads: Names from workloads.py. The default is those of --preset.
        optimizers: Names from optimizers.py. The default is all of them.
        results: The folder of recorded runs.
        redo: Delete these optimizers' recorded runs first. Use it after changing one.
        preset: The nine workloads that two cores can run, or two larger ones for one GPU.
    """
    for workload in [load_workload(name, data) for name in workloads or PRESETS[preset]]:
        known = contenders(workload)
        if unknown := [name for name in optimizers if name not in known]:
            raise InputError(f"Unknown optimizer {unknown[0]}. Choose from {', '.join(known)}.")
        for name in optimizers or known:
            if redo:
                Records(_path(results, workload.name), workload.problem.setup).forget(
                    optimizer=name
                )
            compete(workload, name, known[name], results)


def summarize(
    workloads: tuple[str, ...] = (),
    optimizers: tuple[str, ...] = (),
    results: Path = RESULTS,
    plot: Path | None = None,
) -> None:
    """Prints a Markdown table for each workload.

    Args:
        workloads: The default is all that have results.
        optimizers: The default is all that have finished.
        results: The folder of recorded runs.
        plot: An image file to draw held-out loss against state bytes in.
    """
    recorded = sorted(
        path.stem.removeprefix("quality-") for path in results.glob("quality-*.jsonl")
    )
    if missing := [name for name in workloads if name not in recorded]:
        raise InputError(f"{results} has no runs of {missing[0]}. It has: {', '.join(recorded)}.")
    by_workload = {}
    for name in workloads or recorded:
        runs = Records(_path(results, name)).matching()
        chosen = [each for each in runs if not optimizers or each["optimizer"] in optimizers]
        if finished := summary.outcomes(chosen):
            by_workload[name] = finished
            print(f"### {name}\n\n{summary.table(finished)}\n")
    if not by_workload:
        raise InputError(f"{results} holds no finished runs. Make some with the run command.")
    if plot is not None:
        summary.plot(by_workload, plot)


if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict({"run": run, "summary": summarize})
    except InputError as error:
        sys.exit(f"error: {error}")
