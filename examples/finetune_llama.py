"""Fine-tunes all of a Llama, Qwen or Mistral, stepping each layer inside the backward pass."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import safetensors

# Otherwise `transformers` warns that PyTorch is missing, which this example does not need.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

from examples import (
    attention,
    chat_tokens,
    chats,
    cli,
    fit,
    llama,
    llama_settings,
    llama_weights,
    loop,
    pretrained,
    text,
)
from examples.checkpoints import MAY_CHANGE, resuming
from examples.llama_task import Rows, llama_task
from examples.options import TrainOptions

EXPORT = "export"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Fine-tunes a Llama, Qwen or Mistral from Hugging Face on your own chats or text."""

    chats: tuple[Path, ...] = ()
    """JSON Lines files to train on, with "messages", or "prompt" and "completion"."""
    heldout_chats: tuple[Path, ...] = ()
    """Chats to evaluate on. Without them, up to a tenth of --chats is held out."""
    chat_template: Path | None = None
    """A Jinja file that replaces the model's chat template, in the export too."""
    text: tuple[Path, ...] = ()
    """Text files to train on, in place of --chats."""
    heldout_text: tuple[Path, ...] = ()
    """Text files to evaluate on. Without them, the last tenth of --text is held out."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A name on the Hugging Face Hub, or a folder."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """Of the weights. Only DOSA's step rounds bfloat16 at random."""
    weight_bits: Literal[8, 10, 12] | None = None
    """Hold the weights in this many bits, and only compute in --dtype. Take the most that fit."""
    budget: str | None = None  # type: ignore[assignment]
    """DOSA's state, if not its default: a share of AdamW's, such as 10%, or a size, as 2GiB."""
    learning_rate: float = 2e-4
    steps: int = 50
    batch_size: int = 2
    microbatches: int = 1
    """Parts of a batch that go through each layer in turn. It needs --optimizer dosa."""
    context: int = 128
    """Tokens in a window of text, and the most in a chat."""
    heldout_windows: int = 32
    """Evaluate on at most this many windows or chats, spread evenly over those held out."""
    evaluate_every: int = dataclasses.field(default=100, metadata=MAY_CHANGE)
    """Steps between reports of the held-out loss."""
    memory_gib: float | None = dataclasses.field(default=None, metadata=MAY_CHANGE)
    """The memory that a step must fit in, if not what the device reports."""
    fused_attention: bool = dataclasses.field(default=True, metadata=MAY_CHANGE)
    """Use cuDNN's attention on the cards that have it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        cli.require_positive(self, "context", "heldout_windows", "microbatches", "evaluate_every")
        if self.memory_gib is not None:
            cli.require_positive(self, "memory_gib")
        if bool(self.text) == bool(self.chats):
            raise cli.InputError("Pass at least one file to either --chats or --text, not both.")
        if self.text and (self.heldout_chats or self.chat_template):
            raise cli.InputError("--heldout-chats and --chat-template need --chats, not --text.")
        if self.chats and self.heldout_text:
            raise cli.InputError("--heldout-text needs --text. With --chats, pass --heldout-chats.")
        if self.batch_size % self.microbatches:
            raise cli.InputError("--batch-size must be a multiple of --microbatches.")
        if self.microbatches > 1 and self.optimizer != "dosa":
            raise cli.InputError("--microbatches needs --optimizer dosa. Leave one of them out.")
        if self.weight_bits and self.optimizer != "dosa":
            raise cli.InputError("--weight-bits needs --optimizer dosa. Leave one of them out.")
        if self.output and (self.output / EXPORT).resolve() == Path(self.model).resolve():
            raise cli.InputError("The export would replace --model. Choose another --output.")


Tokenize = Callable[[Path], tuple[Rows, Rows]]
"""From a model's folder to the training rows and the held-out ones."""


def read_text(options: Options) -> Tokenize:
    train_text = text.read_texts(options.text, "--text")
    heldout_text = text.read_texts(options.heldout_text, "--heldout-text")

    def tokenize(folder: Path) -> tuple[Rows, Rows]:
        train, heldout = pretrained.token_windows(folder, train_text, heldout_text, options.context)
        heldout = text.spread_evenly(heldout, options.heldout_windows)
        return Rows.all_labelled(train), Rows.all_labelled(heldout)

    return tokenize


def read_chats(options: Options, template: str | None) -> Tokenize:
    train = chats.read_chats(options.chats, "--chats")
    heldout = chats.read_chats(options.heldout_chats, "--heldout-chats")
    train, heldout = chats.split(train, heldout, options.heldout_windows)

    def tokenize(folder: Path) -> tuple[Rows, Rows]:
        tokenizer = chat_tokens.load_tokenizer(folder, template)
        return (
            chat_tokens.to_rows(tokenizer, train, options.context, "training"),
            chat_tokens.to_rows(tokenizer, heldout, options.context, "held-out"),
        )

    return tokenize


def prepare(
    config: llama.LlamaConfig, train: Rows, heldout: Rows, options: Options, done: int
) -> tuple[loop.Task, loop.Trainer]:
    """Compiles the step from shapes if any remain to take, and refuses it if it would not fit."""
    has_kernel = attention.has_fused_kernel(jax.devices()[0], options.dtype, config.head_width)
    config = dataclasses.replace(config, fused_attention=options.fused_attention and has_kernel)
    task = llama_task(config, train, heldout, options.microbatches)
    task = dataclasses.replace(task, evaluate_every=options.evaluate_every)
    trainer = loop.make_trainer(task, options)
    if done == options.steps:
        return task, trainer
    batch = next(loop.batches(train, options.batch_size, options.seed, done))
    print("Compiling the step, to see whether it fits.", flush=True)
    shapes = llama_weights.held_shapes(config, options.dtype, options.weight_bits)
    trainer, peak = fit.compile_step(trainer, shapes, batch)
    fit.check(
        peak, options.memory_gib, options, options.dtype, options.microbatches, options.weight_bits
    )
    return task, trainer


def main(options: Options) -> dict[str, Any]:
    # Whatever can be refused without the weights is refused before their long download.
    options, done = resuming(options)
    template = None
    if options.chat_template is not None:
        template = text.read_text(options.chat_template, "--chat-template")
    tokenize = read_chats(options, template) if options.chats else read_text(options)
    folder = llama_weights.find_model(options.model, weights=False)
    planned = llama_settings.read(folder)
    train, heldout = tokenize(folder)
    pretrained.require_known_tokens(planned.vocabulary, train.tokens, heldout.tokens)
    passes = options.steps * options.batch_size / len(train.tokens)
    print(f"{options.steps:,} steps make {passes:.3g} passes over the training data.")
    task, trainer = prepare(planned, train, heldout, options, done)
    if options.output is None:
        print("Nothing will be saved, since there is no --output.")

    folder = llama_weights.find_model(options.model)
    if (config := llama_weights.load_config(folder)) != planned:
        print("The stored head differs from the embedding, so the two are not tied.")
        task, trainer = prepare(config, train, heldout, options, done)
    params = llama_weights.load_params(folder, config, options.dtype, options.weight_bits)
    before = loop.evaluate(task, loop.TrainState(params, None, ()), options.batch_size)
    print(f"step 0: held-out loss {before['loss']:.4f}", flush=True)
    state = loop.train(task, params, None, options, trainer)
    results = loop.report(task, state, before, options)
    if options.output is not None:
        try:
            llama_weights.export(state.params, folder, options.output / EXPORT, template)
        except (OSError, safetensors.SafetensorError) as error:
            raise cli.InputError(
                f"--output: cannot write the export ({error}). The checkpoint is saved, so make "
                "room and repeat the command."
            ) from None
        print(f"The model is in {options.output / EXPORT}.")
    return results


if __name__ == "__main__":
    fit.claim_the_card()
    cli.run(main, Options)
