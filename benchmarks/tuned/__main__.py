"""Tunes optimizers and trains them, or prints the results. Repeating a command resumes it."""

import sys
from pathlib import Path

import jax
import tyro

from benchmarks.harness.records import Records
from benchmarks.paper.options import RESULTS
from benchmarks.tuned.contenders import CONTENDERS
from benchmarks.tuned.search import SEEDS, compete
from benchmarks.tuned.workloads import WORKLOADS, Data
from examples.cli import InputError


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
    for option, given, known in (
        ("workload", [workload], WORKLOADS),
        ("optimizers", optimizers, CONTENDERS),
    ):
        if unknown := [name for name in given if name not in known]:
            raise InputError(
                f"--{option}: {unknown[0]} is unknown. Choose from {', '.join(known)}."
            )
    loaded = WORKLOADS[workload](data)
    records = Records(results / f"tuned-{workload}.jsonl", loaded.setup)
    for name in optimizers:
        compete(loaded, name, records, 1 if jax.default_backend() == "cpu" else len(SEEDS))


if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict({"run": run, "summary": run})
    except InputError as error:
        sys.exit(f"error: {error}")
