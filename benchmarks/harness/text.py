"""Reads text files as people save them, and cuts token streams into training windows."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.harness.cli import InputError


def read_text(path: Path, option: str) -> str:
    """The file's text with `\\n` line ends and no byte order mark. Errors name `option`."""
    try:
        raw = path.read_bytes()
        # The standard library's reader of Unicode's signatures. Legacy code pages have none.
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise InputError(f"{option}: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"{option}: line {line} of {path} is not valid {error.encoding.upper()}. Save it as "
            "UTF-8, or unpack it if it is not plain text."
        ) from None
    if "\0" in text:
        raise InputError(f"{option}: {path} is not plain text. Unpack or export it.")
    text = re.sub(r"\r\n?", "\n", text.replace("\ufeff", ""))
    if not text.strip():
        raise InputError(f"{option}: {path} is empty. Pass a file that holds text.")
    return text


def read_texts(paths: Iterable[Path], option: str) -> str:
    return "\n".join(read_text(path, option) for path in paths)


def windows(tokens: np.ndarray, context: int, option: str) -> np.ndarray:
    """Rows of `context + 1` tokens, overlapping by one so that each token is predicted once."""
    if len(tokens) <= context:
        raise InputError(
            f"{option} is too short: {len(tokens)} tokens, and one window takes {context + 1}. "
            "Pass more text or lower --context."
        )
    return np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]


def spread_evenly(rows: np.ndarray, at_most: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(at_most, len(rows)), dtype=int)]
