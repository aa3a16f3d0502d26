"""The models, their data and their lengths."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import gpt, text
from benchmarks.harness.cli import InputError
from benchmarks.tuned.models import MLP, Experts, Recommender, ViT
from dosa_optax.finetune.model import attention, llama
from dosa_optax.finetune.model import weights as llama_weights
from examples import train_cifar as images

Tree = Any
CONTEXT, HELDOUT_TOKENS = 128, 65_536
_FINETUNE_HELDOUT_ROWS = 128
_LONG: dict[str, Any] = {
    "steps": 10_000,
    "search_steps": 2000,
    "rate": 0.002,
    "decay": 2.0,
    "points": 20,
}
_untied = functools.partial(gpt.GPTConfig, tie_head=False, use_bias=False)


@dataclasses.dataclass(frozen=True)
class Data:
    corpus: Path | None = None
    """For text from scratch: what `python -m benchmarks.tuned.tokens corpus` made."""
    finetune_tokens: Path | None = None
    """For the fine-tunes: what `python -m benchmarks.tuned.tokens finetune` wrote."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """For the fine-tunes: a name on the Hugging Face Hub, or a folder."""
    arrays: Path | None = None
    """For vit and autoencoder: a folder with CIFAR-100 as train.npz and test.npz."""
    ratings: Path | None = None
    """For recommender: MovieLens's ratings.csv, with the user, film, rating and time."""

    def path(self, name: str) -> Path:
        if (path := getattr(self, name)) is None or not path.exists():
            raise InputError(f"This workload needs an existing --{name.replace('_', '-')}.")
        return path


@dataclasses.dataclass(frozen=True)
class Workload:
    """`train` and each of `heldout` are trees of arrays with an example to a row.

    Attributes:
      init: `(key, pretrained) -> params`.
      heldout: by name. The search reads the one named "loss".
      decay: the search's first `Setting.decay`.
      search_steps: the length of the runs that choose all but the rate. At 0 there are none.
      points: how often a run of full length takes the held-out loss.
    """

    init: Callable[[jax.Array, Tree], Tree]
    loss: Callable[[Tree, Tree], jax.Array]
    train: Tree
    heldout: dict[str, Tree]
    batch_size: int
    steps: int
    search_steps: int
    rate: float
    decay: float
    points: int = 5
    pretrained: Tree = None
    stacked: Tree = None
    augment: Callable[[Tree, jax.Array], Tree] = lambda batch, key: batch

    @functools.cached_property
    def shapes(self) -> Tree:
        return jax.eval_shape(self.init, jax.random.key(0), self.pretrained)

    @functools.cached_property
    def setup(self) -> str:
        """A digest of the data and the shapes, so that unlike runs are never compared."""
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.shapes)]
        digest = hashlib.sha256(repr((shapes, self.batch_size)).encode())
        for array in jax.tree.leaves((self.train, self.heldout)):
            digest.update(array.tobytes())
        return digest.hexdigest()[:8]


def _windows(
    path: Path, heldout_tokens: int, context: int = CONTEXT
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    with np.load(path) as file:
        rows = {
            name: text.windows(file[name].astype(np.int32), context, str(path)) for name in file
        }
    train, rows["loss"] = rows.pop("train"), rows.pop("heldout")
    return train, {k: text.spread_evenly(x, heldout_tokens // context) for k, x in rows.items()}


def _lm(data: Data, config: gpt.GPTConfig, heldout_tokens: int, **settings: Any) -> Workload:
    train, heldout = _windows(data.path("corpus"), heldout_tokens, config.context)
    if len(train) < settings["batch_size"] * settings["steps"]:
        raise InputError("--corpus is too small: a run would see some of it twice. Add more text.")
    if train.max() >= config.vocabulary:
        raise InputError(
            f"--corpus has too many tokens. Make it with --vocabulary {config.vocabulary}."
        )
    loss = functools.partial(gpt.next_token_loss, config)
    return Workload(lambda key, _: gpt.init_params(config, key), loss, train, heldout, **settings)


def lm_small(data: Data) -> Workload:
    """A run takes minutes on one core."""
    config = _untied(1024, 64, width=96, depth=2, heads=2)
    return _lm(data, config, HELDOUT_TOKENS, batch_size=8, **_LONG | {"rate": 0.004, "points": 10})


def rare_words(data: Data) -> Workload:
    """The embedding, the output layer and the MLP's two kernels each have 8,192 lines."""
    config = _untied(8192, 32, width=64, depth=1, heads=2, mlp_width=8192)
    length = {"steps": 1000, "search_steps": 500, "points": 2}
    return _lm(data, config, HELDOUT_TOKENS // 4, batch_size=4, rate=0.004, decay=0.5, **length)


def lm(data: Data) -> Workload:
    config = _untied(8192, CONTEXT, width=256, depth=4, heads=4, dtype=jnp.bfloat16)
    return _lm(data, config, HELDOUT_TOKENS, batch_size=16, **_LONG)


def lm_50m(data: Data) -> Workload:
    config = _untied(8192, CONTEXT, width=768, depth=6, heads=12, dtype=jnp.bfloat16)
    return _lm(
        data,
        config,
        HELDOUT_TOKENS,
        batch_size=32,
        steps=1500,
        search_steps=0,
        rate=0.001,
        decay=0.5,
    )


def _finetune(data: Data, dtype: Any, context: int, **settings: Any) -> Workload:
    """The seed sets only the order of the data and the rounding. `dtype` is the products'."""
    train, heldout = _windows(
        data.path("finetune_tokens"), _FINETUNE_HELDOUT_ROWS * context, context
    )
    folder = llama_weights.find_model(data.model)
    config = llama_weights.load_config(folder)
    fused = attention.has_fused_kernel(jax.devices()[0], dtype, config.head_width)
    config = dataclasses.replace(config, fused_attention=fused)
    return Workload(
        lambda key, pretrained: optax.tree.cast(pretrained, jnp.float32),
        lambda params, x: llama.next_token_loss(config, optax.tree.cast(params, dtype), x),
        train,
        heldout,
        steps=300,
        search_steps=0,
        decay=0.0,
        pretrained=llama_weights.load_params(folder, config, jnp.bfloat16),
        stacked=llama.stacked,
        **settings,
    )


def finetune_small(data: Data) -> Workload:
    """A CPU has no bfloat16 products, and time for only a few tokens a step."""
    return _finetune(data, jnp.float32, 64, batch_size=1, rate=1e-4, points=1)


def finetune(data: Data) -> Workload:
    return _finetune(data, jnp.bfloat16, CONTEXT, batch_size=8, rate=2e-4, points=2)


def _supervised(
    model: nn.Module,
    train: Tree,
    heldout: Tree,
    error: Callable[..., jax.Array] = optax.softmax_cross_entropy_with_integer_labels,
    **settings: Any,
) -> Workload:
    def loss(params: Tree, batch: Tree) -> jax.Array:
        return error(model.apply({"params": params}, batch[0]), batch[1]).mean()

    def init(key: jax.Array, _: None) -> Tree:
        return model.init(key, train[0][:1])["params"]

    return Workload(init, loss, train, {"loss": heldout}, **settings)


def _images(data: Data, split: str) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = images.read_arrays(data.path("arrays") / f"{split}.npz", "--arrays")
    if pixels.shape[1:] != (32, 32, 3) or labels.max() >= 100:
        raise InputError("--arrays must hold 32x32 colour images with labels below 100.")
    return np.asarray(images.normalize(jnp.asarray(pixels))), labels


def vit(data: Data) -> Workload:
    return _supervised(
        ViT(100),
        _images(data, "train"),
        _images(data, "test"),
        batch_size=64,
        steps=1000,
        search_steps=1000,
        rate=0.004,
        decay=0.5,
        augment=lambda batch, key: (images.augment(batch[0], key), batch[1]),
    )


def autoencoder(data: Data) -> Workload:
    """On images that are averaged down to 16 pixels a side."""
    train, heldout = (
        _images(data, split)[0].reshape(-1, 16, 2, 16, 2, 3).mean((2, 4)).reshape(-1, 768)
        for split in ("train", "test")
    )
    return _supervised(
        MLP((256, 128, 256), 768),
        (train, train),
        (heldout, heldout),
        optax.squared_error,
        batch_size=128,
        steps=600,
        search_steps=600,
        rate=0.002,
        decay=0.5,
    )


def recommender(data: Data) -> Workload:
    """Only the 2,000 commonest films count, and a random tenth of the examples is held out."""
    users, films, times = np.loadtxt(
        data.path("ratings"), int, delimiter=",", skiprows=1, usecols=(0, 1, 3)
    ).T
    common = np.isin(films, np.argsort(-np.bincount(films), stable=True)[:2000])
    order = np.lexsort((times[common], users[common]))
    users, films = (np.unique(x[common][order], return_inverse=True)[1] for x in (users, films))
    count, (users, films) = (
        films.max() + 1,
        (np.lib.stride_tricks.sliding_window_view(x, 4) for x in (users, films)),
    )
    rows = np.c_[users[:, 0] + count, films][users[:, 0] == users[:, -1]].astype(np.int32)
    heldout, train = np.split(np.random.default_rng(0).permutation(rows), [len(rows) // 10])
    return _supervised(
        Recommender(int(rows.max()) + 1, int(count)),
        (train[:, :-1], train[:, -1]),
        (heldout[:, :-1], heldout[:, -1]),
        batch_size=128,
        steps=1500,
        search_steps=1500,
        rate=0.004,
        decay=2.0,
    )


def experts(data: Data) -> Workload:
    """DOSA is not told of the experts' axis, and reads it from their shape."""
    train, heldout = _windows(data.path("corpus"), HELDOUT_TOKENS, context=4)
    return _supervised(
        Experts(int(train.max()) + 1),
        (train[:, :-1], train[:, -1]),
        (heldout["loss"][:, :-1], heldout["loss"][:, -1]),
        batch_size=128,
        steps=1500,
        search_steps=1500,
        rate=0.008,
        decay=0.5,
    )


WORKLOADS = {
    "lm-small": lm_small,
    "rare-words": rare_words,
    "vit": vit,
    "autoencoder": autoencoder,
    "recommender": recommender,
    "experts": experts,
    "finetune-small": finetune_small,
    # For a GPU.
    "lm": lm,
    "lm-50m": lm_50m,
    "finetune": finetune,
}
