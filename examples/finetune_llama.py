"""Fine-tunes all of a Llama-style model, stepping each layer inside the backward pass."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from examples import cli, llama, llama_weights, loop, pretrained, text
from examples.language_model import language_task
from examples.options import TrainOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Fine-tunes a Llama-style model from Hugging Face weights on your own text."""

    text: tuple[Path, ...]
    """Text files to train on."""
    heldout_text: tuple[Path, ...] = ()
    """Text files to evaluate on. Without them, the last tenth of --text is held out."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A name on the Hugging Face Hub, or a folder."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """Of the weights. Only DOSA's step rounds bfloat16 at random."""
    learning_rate: float = 2e-4
    steps: int = 50
    batch_size: int = 2
    microbatches: int = 1
    """Parts of a batch that go through each layer in turn. It needs --optimizer dosa."""
    context: int = 128
    """Tokens in a training window."""
    heldout_windows: int = 32
    """Evaluate on at most this many windows, spread evenly over the held-out text."""

    def __post_init__(self) -> None:
        super().__post_init__()
        cli.require_positive(self, "context", "heldout_windows", "microbatches")
        if not self.text:
            raise cli.InputError("--text needs at least one file.")
        if self.batch_size % self.microbatches:
            raise cli.InputError("--batch-size must be a multiple of --microbatches.")
        if self.microbatches > 1 and self.optimizer != "dosa":
            raise cli.InputError("--microbatches needs --optimizer dosa. Leave one of them out.")


def main(options: Options) -> dict[str, Any]:
    # Read the text first, so that a wrong path fails before a long download.
    train_text = text.read_texts(options.text, "--text")
    heldout_text = text.read_texts(options.heldout_text, "--heldout-text")
    folder = llama_weights.find_model(options.model)
    config = llama_weights.load_config(folder)
    train, heldout = pretrained.token_windows(folder, train_text, heldout_text, options.context)

    heldout = text.spread_evenly(heldout, options.heldout_windows)
    task = language_task(config, train, heldout, llama.next_token_loss)
    task = dataclasses.replace(task, stacked=llama.stacked, microbatches=options.microbatches)
    params = llama_weights.load_params(folder, config, options.dtype)
    return loop.train_and_report(task, params, None, options)


if __name__ == "__main__":
    cli.run(main, Options)
