"""Finished runs, one JSON line each, in a file that several processes may share."""

import contextlib
import dataclasses
import fcntl
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@dataclasses.dataclass(frozen=True)
class Run:
    """`loss` is held out, and infinite after divergence. `setup` and `seeds` are the workload's."""

    workload: str
    optimizer: str
    rate: float
    seed: int
    loss: float
    state_bytes: int
    seconds: float
    setup: str
    seeds: int = 3

    def to_json(self) -> str:
        # JSON has no infinity.
        loss = self.loss if math.isfinite(self.loss) else None
        return json.dumps(dataclasses.asdict(self) | {"loss": loss})

    @classmethod
    def from_json(cls, line: str) -> "Run":
        fields = json.loads(line)
        return cls(**fields | {"loss": math.inf if fields["loss"] is None else fields["loss"]})


class RunLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def _locked(self, mode: str) -> Iterator[IO[str]]:
        with self.path.open(mode) as file:
            fcntl.flock(file, fcntl.LOCK_SH if mode == "r" else fcntl.LOCK_EX)
            yield file

    def read(self) -> list[Run]:
        if not self.path.exists():
            return []
        with self._locked("r") as file:
            return [Run.from_json(line) for line in file]

    def append(self, run: Run) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._locked("a") as file:
            file.write(run.to_json() + "\n")

    def forget(self, optimizer: str) -> None:
        if not self.path.exists():
            return
        with self._locked("r+") as file:
            kept = [line for line in file if Run.from_json(line).optimizer != optimizer]
            file.seek(0)
            file.writelines(kept)
            file.truncate()
