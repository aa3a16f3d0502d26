"""The language models: a pretrained GPT-2, and a small GPT for sweeps."""

import collections
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.harness import gpt, pretrained, text
from benchmarks.harness.cli import InputError
from benchmarks.harness.loop import Task
from benchmarks.paper.options import TextOptions
from benchmarks.paper.training import Problem


class Length(NamedTuple):
    steps: int
    batch_size: int
    context: int
    heldout_windows: int


# The paper gives its steps, but no batch size or context.
PAPER_LENGTH = Length(steps=5000, batch_size=8, context=256, heldout_windows=1024)
SMALL_LENGTH = Length(steps=400, batch_size=16, context=16, heldout_windows=1024)
SMALL_GPT = gpt.GPTConfig(2048, SMALL_LENGTH.context, width=64, depth=2, heads=2, use_bias=False)


def language_task(config: gpt.GPTConfig, train: np.ndarray, heldout: np.ndarray) -> Task:
    def loss(params: Any, model_state: None, windows: jax.Array, key: Any) -> tuple[Any, None]:
        return gpt.next_token_loss(config, params, windows), model_state

    def evaluate(params: Any, model_state: None, windows: jax.Array) -> dict[str, jax.Array]:
        return {"loss": gpt.next_token_loss(config, params, windows)}

    return Task(loss, evaluate, train, heldout)


def pretrained_gpt(options: TextOptions, model: str, length: Length) -> Problem:
    """Fine-tuning, in which the seed sets only the order of the data."""
    # Read the text first, so that a wrong path fails before a long download.
    train_text = text.read_texts(options.text, "--text")
    heldout_text = text.read_texts(options.heldout_text, "--heldout-text")
    folder = pretrained.find_model(model)
    config = pretrained.load_config(folder)
    if config.context < length.context:
        raise InputError(
            f"--model reads {config.context} tokens at most, and this preset needs "
            f"{length.context}. Choose another model."
        )
    train = text.windows(pretrained.tokenize(folder, train_text), length.context, "--text")
    heldout_tokens = pretrained.tokenize(folder, heldout_text)
    heldout = text.windows(heldout_tokens, length.context, "--heldout-text")
    return Problem(
        options.problem_name(model),
        language_task(config, train, text.spread_evenly(heldout, length.heldout_windows)),
        lambda seed: (pretrained.load_params(folder), None),
        gpt.param_shapes(config),
        length.steps,
        length.batch_size,
        heldout_batch_size=8,
        rate_guess=2e-4,
    )


def small_gpt(options: TextOptions) -> Problem:
    """Training from scratch on the commonest words. Like GPT-2, it ties its output layer."""
    train = text.read_texts(options.text, "--text").split()
    commonest = collections.Counter(train).most_common(SMALL_GPT.vocabulary - 1)
    ids = {word: index for index, (word, _) in enumerate(commonest, start=1)}

    def windows(words: list[str], option: str) -> np.ndarray:
        tokens = np.array([ids.get(word, 0) for word in words], np.int32)
        return text.windows(tokens, SMALL_GPT.context, option)

    words = text.read_texts(options.heldout_text, "--heldout-text").split()
    # The recorded runs hold out this choice of windows.
    heldout = text.spread_evenly(windows(words, "--heldout-text"), 2 * SMALL_LENGTH.heldout_windows)
    heldout = text.spread_evenly(heldout, SMALL_LENGTH.heldout_windows)
    init = jax.jit(functools.partial(gpt.init_params, SMALL_GPT))
    return Problem(
        "small-gpt",
        language_task(SMALL_GPT, windows(train, "--text"), heldout),
        lambda seed: (init(jax.random.key(seed)), None),
        gpt.param_shapes(SMALL_GPT),
        SMALL_LENGTH.steps,
        SMALL_LENGTH.batch_size,
        heldout_batch_size=32,
        rate_guess=4e-3,
    )
