"""A run's figures, as JSON Lines and as TensorBoard events."""

import json
import math
from pathlib import Path

import tensorboardX


class Metrics:
    """What an earlier attempt wrote after the checkpoint at `done` is dropped."""

    def __init__(self, lines: Path, events: Path, done: int) -> None:
        self._file = lines.open("a+b", buffering=0)
        self._file.seek(0)
        kept = 0
        for line in self._file.read().splitlines(keepends=True):
            if not done or not line.endswith(b"\n") or json.loads(line)["step"] > done:
                break
            kept += len(line)
        self._file.truncate(kept)
        # An absolute path keeps a name such as "s3:run" from being read as an address.
        self._events = tensorboardX.SummaryWriter(
            str(events.absolute()), purge_step=done + bool(done)
        )

    def write(self, step: int, figures: dict[str, float]) -> None:
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        self._file.write(
            json.dumps({"step": step, **dict.fromkeys(figures), **finite}).encode() + b"\n"
        )
        for name, value in finite.items():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        self._file.close()
        self._events.close()
