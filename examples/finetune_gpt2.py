"""Fine-tunes a pretrained GPT-2."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from examples import cli, loop, pretrained, text
from examples.language_model import language_task
from examples.options import TrainOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Fine-tunes GPT-2 on WikiText's raw files, or on your own text."""

    text: tuple[Path, ...]
    """Text files to train on, such as wiki.train.raw."""
    heldout_text: tuple[Path, ...] = ()
    """Text files to evaluate on. Without them, the last tenth of --text is held out."""
    model: str = "distilgpt2"
    """distilgpt2, gpt2, gpt2-medium, another name on the Hugging Face Hub, or a folder."""
    learning_rate: float = 1e-4
    steps: int = 50
    batch_size: int = 2
    context: int = 128
    """Tokens in a training window."""
    heldout_windows: int = 32
    """Evaluate on at most this many windows, spread evenly over the held-out text."""

    def __post_init__(self) -> None:
        super().__post_init__()
        cli.require_positive(self, "context", "heldout_windows")
        if not self.text:
            raise cli.InputError("--text needs at least one file.")


def main(options: Options) -> dict[str, Any]:
    # Read the text first, so that a wrong path fails before a long download.
    train_text = text.read_texts(options.text, "--text")
    heldout_text = text.read_texts(options.heldout_text, "--heldout-text")
    folder = pretrained.find_model(options.model)
    config = pretrained.load_config(folder)
    if options.context > config.context:
        raise cli.InputError(
            f"--context must be at most {config.context} for this model, got {options.context}."
        )

    train, heldout = pretrained.token_windows(folder, train_text, heldout_text, options.context)
    pretrained.require_known_tokens(config.vocabulary, train, heldout)
    heldout = text.spread_evenly(heldout, options.heldout_windows)

    params = pretrained.load_params(folder, config)
    results = loop.train_and_report(language_task(config, train, heldout), params, None, options)
    print(f"held-out perplexity: {math.exp(results['heldout']['loss']):.1f}")
    return results


if __name__ == "__main__":
    cli.run(main, Options)
