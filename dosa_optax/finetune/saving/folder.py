"""A run's folder. Nothing in it that the command did not write is removed or overwritten."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.fit import size
from dosa_optax.finetune.options import Options
from dosa_optax.finetune.saving import checkpoints, release_0_1
from dosa_optax.finetune.saving.record import Record

RECORD = "dosa-finetune.json"
CHECKPOINTS, METRICS, EVENTS = "checkpoints", "metrics.jsonl", "tensorboard"
RESULTS, EXPORT = "results.json", "export"
_DRAFT = ".dosa-finetune.draft"


class Folder:
    """Making one only reads. `done` is the step of its checkpoint, or 0."""

    def __init__(self, options: Options) -> None:
        self.path = options.folder
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--output: {self.path} is a file. Name a folder.")
        self.done = max(self._steps(), default=0)
        self.record = self._read_record() or Record()
        if self.done and not self.record.written and release_0_1.wrote(self.checkpoint):
            self.record = release_0_1.record(self.checkpoint, options)
            is_finished = self.done == self.record.steps
            ends = [name for name in (RESULTS, EXPORT) if is_finished and self._holds(name)]
            self.record.written = [CHECKPOINTS, *ends]
        if not self.done and not self.is_finished:
            self.record = Record(written=[*{CHECKPOINTS, METRICS, EVENTS} & {*self.record.written}])
        for name in (CHECKPOINTS, METRICS, EVENTS, RESULTS, EXPORT):
            self._require_ours(name)
        for path in self._steps().values():
            if not checkpoints.is_one(path) and not release_0_1.wrote(path):
                raise _foreign(path)

    @property
    def checkpoint(self) -> Path:
        return self.path / CHECKPOINTS / str(self.done)

    @property
    def is_finished(self) -> bool:
        return EXPORT in self.record.written and self._holds(EXPORT)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path / ".dosa-finetune.lock", 0))
            except filelock.Timeout:
                raise InputError(f"--output: another run is using {self.path}.") from None
            except OSError as error:
                raise InputError(f"--output: cannot write {self.path}: {error.strerror}.") from None
            if self.done != max(self._steps(), default=0):
                raise InputError(f"--output: another run has changed {self.path}. Try again.")
            shutil.rmtree(self.path / _DRAFT, ignore_errors=True)
            yield

    def claim(self, *names: str) -> None:
        """Records that the command writes these, before it does."""
        for name in names:
            self._require_ours(name)
        self.record.written = sorted({*self.record.written, *names})
        self.save_record()

    def save_record(self) -> None:
        self.write_json(RECORD, dataclasses.asdict(self.record))

    def write_json(self, name: str, values: object) -> None:
        with self.drafting(self.path / name) as draft, draft.open("w") as file:
            file.write(json.dumps(values, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())

    @contextlib.contextmanager
    def drafting(self, target: Path) -> Iterator[Path]:
        """`target` appears by a rename, so it is never half written."""
        drafts = self.path / _DRAFT
        try:
            drafts.mkdir(exist_ok=True)
            yield drafts / target.name
            target.parent.mkdir(exist_ok=True)
            (drafts / target.name).replace(target)
        except OSError as error:
            kept = f" Step {self.done:,} is saved." if self.done else ""
            raise InputError(
                f"--output: cannot write {target} ({error.strerror}).{kept} Make room, and repeat "
                "the command."
            ) from None
        finally:
            shutil.rmtree(drafts, ignore_errors=True)

    @contextlib.contextmanager
    def checkpointing(self, step: int) -> Iterator[Path]:
        """Earlier checkpoints go only once this one is whole."""
        earlier = self._steps()
        with self.drafting(self.path / CHECKPOINTS / str(step)) as draft:
            yield draft
        self.done = step
        for path in earlier.values():
            if checkpoints.is_all_ours(path) or release_0_1.wrote(path):
                # A kill then leaves no half of a checkpoint under a step's name.
                shutil.rmtree(path.rename(self.path / _DRAFT))

    def require_room(self, checkpoint: int, export: int, will_step: bool) -> None:
        """Two checkpoints exist during a save, and one beside the export."""
        needed = max(checkpoint * will_step, export) + checkpoint * (not self.done)
        existing = next(
            path for path in (self.path, *self.path.absolute().parents) if path.exists()
        )
        if needed > (free := shutil.disk_usage(existing).free):
            raise InputError(
                f"--output: the checkpoints and the export need {size(needed)}, and the disk of "
                f"{self.path} has {size(free)} free. Make room, or choose another --output."
            )

    def _steps(self) -> dict[int, Path]:
        paths = (self.path / CHECKPOINTS).glob("*")
        return {int(path.name): path for path in paths if path.name.isdecimal()}

    def _holds(self, name: str) -> bool:
        path = self.path / name
        return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)

    def _require_ours(self, name: str) -> None:
        if name not in self.record.written and self._holds(name):
            raise _foreign(self.path / name)

    def _read_record(self) -> Record | None:
        if not (path := self.path / RECORD).exists():
            return None
        try:
            return Record(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(
                f"--output: {path} is damaged, or from a later release ({error}). Upgrade, or "
                "choose another --output."
            ) from None


def _foreign(path: Path) -> InputError:
    return InputError(
        f"--output: {path} was not written by this command, which needs that name. Move it, or "
        "choose another --output."
    )
