"""Real data, and models sized so that a run takes seconds or minutes on one core."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import gpt, pretrained, text
from benchmarks.harness.cli import InputError
from benchmarks.quality.models import MLP, NeuralField, NGram, ViT
from benchmarks.quality.workload import Workload
from examples import train_cifar as images

HELDOUT_TOKENS = 32_768
_untied = functools.partial(gpt.GPTConfig, tie_head=False, use_bias=False)
_tiny = functools.partial(_untied, context=16, width=64, depth=2, heads=2)
Examples = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Data:
    text: tuple[Path, ...] = ()
    """Training text, for the text workloads."""
    heldout_text: tuple[Path, ...] = ()
    """Held-out text, for the text workloads."""
    arrays: Path | None = None
    """A folder with CIFAR-100 as train.npz and test.npz, for the image workloads."""


def _texts(data: Data) -> tuple[str, str]:
    if not data.text or not data.heldout_text:
        raise InputError("Text workloads need --text FILE and --heldout-text FILE.")
    train = text.read_texts(data.text, "--text")
    return train, text.read_texts(data.heldout_text, "--heldout-text")


def _tokens(
    data: Data, split: Callable[[str], Sequence[str]], vocabulary: int
) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out tokens. Token 0 stands for all but the commonest."""
    train, heldout = map(split, _texts(data))
    commonest = collections.Counter(train).most_common(vocabulary - 1)
    ids = {token: index for index, (token, _) in enumerate(commonest, start=1)}

    def encode(tokens: Sequence[str]) -> np.ndarray:
        return np.array([ids.get(token, 0) for token in tokens], np.int32)

    return encode(train), encode(heldout)


def _images(data: Data, side: int) -> tuple[Examples, Examples]:
    """Training and held-out images, averaged down to `side` pixels, with their labels."""

    def read(split: str) -> Examples:
        if data.arrays is None:
            raise InputError("Image workloads need --arrays FOLDER.")
        pixels, labels = images.read_arrays(data.arrays / f"{split}.npz", "--arrays")
        if pixels.shape[1:] != (32, 32, 3) or labels.max() >= 100:
            raise InputError("--arrays must hold 32x32 colour images with labels below 100.")
        blocks = pixels.reshape(-1, side, 32 // side, side, 32 // side, 3)
        return np.asarray(images.normalize(blocks.mean((2, 4), np.float32))), labels

    return read("train"), read("test")


def _squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.square(outputs - targets.reshape(outputs.shape))


def _supervised(
    name: str,
    model: nn.Module,
    train: Examples,
    heldout: Examples,
    error: Callable[..., jax.Array] = optax.softmax_cross_entropy_with_integer_labels,
    **settings: Any,
) -> Workload:
    @jax.jit
    def init(key: jax.Array) -> Any:
        return model.init(key, train[0][:1])["params"]

    def loss(params: Any, batch: Examples) -> jax.Array:
        return error(model.apply({"params": params}, batch[0]), batch[1]).mean()

    return Workload(name, init, loss, train, heldout, **settings)


def _gpt(
    name: str, tokens: tuple[np.ndarray, np.ndarray], config: gpt.GPTConfig, **settings: Any
) -> Workload:
    train = text.windows(tokens[0], config.context, "--text")
    heldout = text.windows(tokens[1], config.context, "--heldout-text")
    return Workload(
        name,
        jax.jit(functools.partial(gpt.init_params, config)),
        functools.partial(gpt.next_token_loss, config),
        train,
        text.spread_evenly(heldout, HELDOUT_TOKENS // config.context),
        **settings,
    )


def autoencoder(name: str, data: Data) -> Workload:
    (train, _), (heldout, _) = _images(data, side=16)
    model = MLP(hidden=(256, 128, 256), outputs=train[0].size)
    return _supervised(
        name, model, (train, train), (heldout, heldout), _squared_error, batch_size=128, steps=600
    )


def neural_field(name: str, data: Data) -> Workload:
    """Colour from random Fourier features of position, on a mosaic with a tenth of it held out."""
    (photographs, _), _ = _images(data, side=32)
    tiles = 6
    if len(photographs) < tiles**2:
        raise InputError(f"--arrays must hold at least {tiles**2} training images.")
    mosaic = text.spread_evenly(photographs, tiles**2).reshape(tiles, tiles, 32, 32, 3)
    colours = mosaic.swapaxes(1, 2).reshape(-1, 3)
    positions = np.indices((32 * tiles, 32 * tiles)).reshape(2, -1).T
    rng = np.random.default_rng(0)
    frequencies = rng.normal(scale=0.2, size=(2, 128))
    order = rng.permutation(len(colours))
    train, heldout = order[len(order) // 10 :], order[: len(order) // 10]
    return _supervised(
        name,
        NeuralField(frequencies.astype(np.float32), hidden=(192, 192, 192)),
        (positions[train].astype(np.float32), colours[train]),
        (positions[heldout].astype(np.float32), colours[heldout]),
        _squared_error,
        batch_size=1024,
        steps=500,
        rate_guess=0.016,
    )


def image_mlp(name: str, data: Data) -> Workload:
    model = MLP(hidden=(256, 256), outputs=100)
    return _supervised(name, model, *_images(data, side=16), batch_size=32, steps=900)


def vit(name: str, data: Data) -> Workload:
    examples = _images(data, side=32)
    return _supervised(name, ViT(100), *examples, batch_size=128, steps=250, rate_guess=0.008)


def character_gpt(name: str, data: Data) -> Workload:
    tokens = _tokens(data, list, 96)
    return _gpt(name, tokens, _tiny(96), batch_size=96, steps=400, rate_guess=0.004)


def word_gpt(name: str, data: Data) -> Workload:
    return _gpt(name, _tokens(data, str.split, 2048), _tiny(2048), batch_size=64, steps=200)


def word_ngram(name: str, data: Data) -> Workload:
    tokens = _tokens(data, str.split, 2048)
    train, heldout = (np.lib.stride_tricks.sliding_window_view(stream, 5) for stream in tokens)
    heldout = text.spread_evenly(heldout, HELDOUT_TOKENS)
    examples = [(rows[:, :-1], rows[:, -1]) for rows in (train, heldout)]
    return _supervised(
        name, NGram(2048), examples[0], examples[1], batch_size=512, steps=600, rate_guess=0.016
    )


def gpt_5m(name: str, data: Data) -> Workload:
    config = _untied(4096, context=32, width=256, depth=4, heads=4)
    tokens = _tokens(data, str.split, config.vocabulary)
    return _gpt(name, tokens, config, batch_size=16, steps=300, rate_guess=0.001, seeds=1)


def gpt_50m(name: str, data: Data) -> Workload:
    """On characters, so that two megabytes of text last for the whole run."""
    config = _untied(96, context=128, width=1024, depth=4, heads=16)
    tokens = _tokens(data, list, config.vocabulary)
    return _gpt(name, tokens, config, batch_size=32, steps=500, rate_guess=0.0005)


def _finetune(
    name: str, data: Data, model: str, context: int, heldout_windows: int, **settings: Any
) -> Workload:
    """The seed sets only the order of the data."""
    texts, folder = _texts(data), pretrained.find_model(model)
    config = pretrained.load_config(folder)
    train, heldout = pretrained.token_windows(folder, *texts, context)
    return Workload(
        name,
        lambda key: pretrained.load_params(folder),
        functools.partial(gpt.next_token_loss, config),
        train,
        text.spread_evenly(heldout, heldout_windows),
        rate_guess=2e-4,
        output_layer="tokens",
        seeds=1,
        **settings,
    )


def distilgpt2(name: str, data: Data) -> Workload:
    return _finetune(name, data, "distilgpt2", 64, 64, batch_size=4, steps=30)


def gpt2(name: str, data: Data) -> Workload:
    return _finetune(name, data, "gpt2", 128, 512, batch_size=32, steps=1000)


# The workloads for each kind of machine.
PRESETS: dict[str, dict[str, Callable[[str, Data], Workload]]] = {
    "cpu": {
        "autoencoder": autoencoder,
        "character-gpt": character_gpt,
        "image-mlp": image_mlp,
        "neural-field": neural_field,
        "vit": vit,
        "word-gpt": word_gpt,
        "word-ngram": word_ngram,
        "gpt-5m": gpt_5m,
        "distilgpt2": distilgpt2,
    },
    "gpu": {"gpt-50m": gpt_50m, "gpt2": gpt2},
}
WORKLOADS = PRESETS["cpu"] | PRESETS["gpu"]


def load_workload(name: str, data: Data) -> Workload:
    if name not in WORKLOADS:
        raise InputError(f"Unknown workload {name}. Choose from {', '.join(WORKLOADS)}.")
    return WORKLOADS[name](name, data)
