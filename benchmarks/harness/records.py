"""Finished measurements, one JSON line each, in a file that several processes may share."""

import json
import math
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks.harness.cli import InputError

Record = dict[str, Any]

RESULTS = Path(__file__).parents[1] / "results"


class Records:
    """The measurements on one problem. A value that is not finite is stored as null."""

    def __init__(self, path: Path, setup: str | None = None) -> None:
        """With `setup`, the problem's digest, it refuses a file of runs on another."""
        self.path, self.setup = path, setup
        self._lock = FileLock(path.with_suffix(".lock"))
        if setup and any(record["setup"] != setup for record in self.matching()):
            raise InputError(
                f"{path} holds runs on other data or settings. "
                "Pass the same data, or choose another --results folder."
            )

    def matching(self, **fields: Any) -> list[Record]:
        if not self.path.exists():
            return []
        with self._lock:
            records = map(json.loads, self.path.read_text().splitlines())
        return [record for record in records if fields.items() <= record.items()]

    def append(self, **fields: Any) -> None:
        record = {name: _storable(value) for name, value in fields.items()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock, self.path.open("a") as file:
            file.write(json.dumps(record | {"setup": self.setup}) + "\n")


def heldout_loss(run: Record) -> float:
    """Infinite if the run diverged."""
    return math.inf if run["loss"] is None else run["loss"]


def _storable(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
