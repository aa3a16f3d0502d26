"""Trains a small transformer from scratch, with no download."""

import dataclasses
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np

from examples import cli, gpt, loop, text
from examples.language_model import language_task
from examples.options import TrainOptions

HEADS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Trains a byte-level transformer on Python's help pages, or on your own text."""

    text: tuple[Path, ...] = ()
    """Text files to train on instead. The last tenth is held out."""
    learning_rate: float = 3e-3
    steps: int = 1000
    batch_size: int = 16
    context: int = 32
    """Bytes in a training window."""
    width: int = 128
    """A multiple of 4."""
    depth: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        cli.require_positive(self, "context", "width", "depth")
        if self.width % HEADS:
            raise cli.InputError(f"--width must be a multiple of {HEADS}, got {self.width}.")


def python_help_pages() -> str:
    # Several topics repeat others. Repeated paragraphs would leak into the held-out text.
    paragraphs = (paragraph for page in topics.values() for paragraph in page.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def prepare(options: Options) -> tuple[loop.Task, Any]:
    """The task, and the initial parameters."""
    corpus = text.read_texts(options.text, "--text") if options.text else python_help_pages()
    tokens = np.frombuffer(corpus.encode(), np.uint8).astype(np.int32)
    train, heldout = text.split_windows(tokens, options.context, "--text")
    config = gpt.GPTConfig(
        vocabulary=256,
        context=options.context,
        width=options.width,
        depth=options.depth,
        heads=HEADS,
        tie_head=False,
        use_bias=False,
    )
    params = gpt.init_params(config, jax.random.key(options.seed))
    return language_task(config, train, heldout), params


def main(options: Options) -> dict[str, Any]:
    return loop.train_and_report(*prepare(options), None, options)


if __name__ == "__main__":
    cli.run(main, Options)
