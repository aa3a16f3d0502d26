"""Finished measurements, one JSON line each."""

import json
import math
from pathlib import Path
from typing import Any

from benchmarks.paper.training import Problem
from examples.cli import InputError

Record = dict[str, Any]


class Records:
    """One table's measurements on one problem. A value that is not finite is stored as null."""

    def __init__(self, folder: Path, table: str, problem: Problem) -> None:
        self.path = folder / f"paper-{table}-{problem.name}.jsonl"
        self._setup = problem.setup
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        self._records: list[Record] = [json.loads(line) for line in lines]
        if any(record["setup"] != self._setup for record in self._records):
            raise InputError(
                f"{self.path} holds runs on other data or settings. "
                "Pass the same data, or choose another --results folder."
            )

    def matching(self, **fields: Any) -> list[Record]:
        return [record for record in self._records if fields.items() <= record.items()]

    def append(self, **fields: Any) -> None:
        record = {name: _storable(value) for name, value in fields.items()}
        record["setup"] = self._setup
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        self._records.append(record)


def _storable(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
