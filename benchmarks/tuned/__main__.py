"""Tunes optimizers and trains them, or prints the results. Repeating a command resumes it."""

import sys
from pathlib import Path

import jax
import tyro

from benchmarks.harness.cli import InputError, require_known
from benchmarks.harness.records import RESULTS, Records
from benchmarks.tuned import summary
from benchmarks.tuned.contenders import CONTENDERS
from benchmarks.tuned.search import SEEDS, compete
from benchmarks.tuned.workloads import WORKLOADS, Data


def run(
    workload: str,
    optimizers: tuple[str, ...],
    data: tyro.conf.OmitArgPrefixes[Data] = Data(),  # noqa: B008
    results: Path = RESULTS,
) -> None:
    """Searches each optimizer's settings on one seed, then trains three other seeds.

    Args:
        workload: A name from workloads.py.
        optimizers: Names from contenders.py.
        results: The folder of recorded runs.
    """
    require_known("--workload", [workload], WORKLOADS)
    require_known("--optimizers", optimizers, CONTENDERS)
    loaded = WORKLOADS[workload](data)
    records = Records(results / f"tuned-{workload}.jsonl", loaded.setup)
    for name in optimizers:
        compete(loaded, name, records, 1 if jax.default_backend() == "cpu" else len(SEEDS))


def summarize(
    workloads: tuple[str, ...] = tuple(WORKLOADS),
    optimizers: tuple[str, ...] = tuple(CONTENDERS),
    results: Path = RESULTS,
    plot: Path | None = None,
    by_step: bool = False,
) -> None:
    """Prints a Markdown table for each workload that has finished runs.

    Args:
        workloads: Names from workloads.py.
        optimizers: Names from contenders.py.
        results: The folder of recorded runs.
        plot: An image file to draw the first workload's curves in.
        by_step: Print the loss during training, in place of the final loss and the settings.
    """
    found, table = {}, summary.by_step if by_step else summary.table
    for workload in workloads:
        done = summary.finished(Records(results / f"tuned-{workload}.jsonl").matching())
        if chosen := {name: done[name] for name in optimizers if name in done}:
            found[workload] = chosen
            print(f"### {workload}\n\n{table(chosen)}\n")
    if not found:
        raise InputError(f"{results} holds no such runs. Make some with the run command.")
    if plot is not None:
        summary.plot(next(iter(found.values())), plot)


if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict({"run": run, "summary": summarize})
    except InputError as error:
        sys.exit(f"error: {error}")
