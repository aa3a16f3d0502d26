"""The tensors in a Hugging Face folder, read one at a time."""

import json
from collections.abc import Collection
from pathlib import Path

import numpy as np
import safetensors

from dosa_optax.finetune import streaming
from dosa_optax.finetune.errors import InputError

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
SHARDS = "model*.safetensors"
_FLOATS = ("F16", "BF16", "F32", "F64")


class Tensors:
    """Finds each tensor's file, and refuses what it would read wrongly.

    A name is the stored one without `prefix`, which checkpoints of a bare decoder leave out.
    """

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        index = _index(folder)
        for path in sorted({*index.values()} or folder.glob(SHARDS)):
            for stored in _open(path).keys():  # noqa: SIM118
                if index.get(stored, path) != path:
                    continue
                if (name := stored.removeprefix(prefix)) in self._places:
                    raise InputError(
                        f"--model: {stored} is in both {self._places[name][0].name} and "
                        f"{path.name}, and no {INDEX} chooses. Remove the older files."
                    )
                self._places[name] = path, stored

    def files(self) -> list[Path]:
        return sorted({path for path, _ in self._places.values()})

    def tie(self, embedding: str, head: str) -> bool:
        """Makes the head the embedding, as `transformers` does, unless both exist and differ."""
        if {embedding, head} <= self._places.keys():
            ours, theirs = self.open(embedding), self.open(head)
            if ours.shape != theirs.shape or not all(
                np.array_equal(ours.read(rows), theirs.read(rows))
                for rows in streaming.slabs(ours.shape)
            ):
                return False
        if head in self._places:
            self._places.setdefault(embedding, self._places.pop(head))
        return True

    def require_only(self, names: Collection[str], buffers: tuple[str, ...]) -> None:
        """Refuses any other tensor, except those that end in `buffers` and hold nothing learned."""
        others = self._places.keys() - names
        if unread := sorted(self._places[name][1] for name in others if not name.endswith(buffers)):
            more = f" and {len(unread) - 3} more" if len(unread) > 3 else ""
            raise InputError(
                f"--model holds tensors that would go unread: "
                f"{', '.join(unread[:3])}{more}. Choose the plain, unquantised language model, "
                "with its own config.json."
            )

    def open(self, name: str, shape: tuple[int, ...] | None = None) -> streaming.Stored:
        if name in self._places:
            path, stored = self._places[name]
            header = _open(path).get_slice(stored)
            if header.get_dtype() not in _FLOATS:
                raise InputError(
                    f"--model stores {stored} as {header.get_dtype()}. Choose the unquantised "
                    "model, in bfloat16, float16 or float32."
                )
            if shape in (None, tuple(header.get_shape())):
                return streaming.Stored(path, stored, tuple(header.get_shape()))
        raise InputError(
            f"--model has no {name} of shape {shape}, which config.json calls for. "
            "Take all files from one model."
        )


def _index(folder: Path) -> dict[str, Path]:
    if not (folder / INDEX).is_file():
        return {}
    try:
        files = json.loads((folder / INDEX).read_bytes())["weight_map"]
        index = {name: folder / file for name, file in files.items()}
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"--model: {folder / INDEX} is damaged ({error!r}). Download it again."
        ) from None
    # Saving one file over a sharded model removes the shards and can leave their index.
    outlived = (folder / SINGLE).is_file() and not any(map(Path.is_file, index.values()))
    return {} if outlived else index


def _open(path: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(path, "numpy")
    except FileNotFoundError:
        raise InputError(f"--model lacks {path.name}. Download it again.") from None
    except safetensors.SafetensorError as error:
        raise InputError(f"--model: {path} is damaged ({error}). Download it again.") from None
