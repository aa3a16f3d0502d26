"""The example's pretrained GPT-2, for the benchmarks' own model."""

from pathlib import Path

import numpy as np

from benchmarks.harness import gpt, loop, text
from examples import finetune_gpt2
from examples.finetune_gpt2 import find_model, tokenize

__all__ = ["find_model", "load_config", "load_params", "token_windows", "tokenize"]


def load_config(folder: Path) -> gpt.GPTConfig:
    return gpt.GPTConfig(**finetune_gpt2.load_config(folder)._asdict())


def load_params(folder: Path) -> loop.Tree:
    return finetune_gpt2.load_params(folder, finetune_gpt2.load_config(folder))


def token_windows(
    folder: Path, train_text: str, heldout_text: str, context: int
) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out windows."""
    train = text.windows(tokenize(folder, train_text), context, "--text")
    return train, text.windows(tokenize(folder, heldout_text), context, "--heldout-text")
