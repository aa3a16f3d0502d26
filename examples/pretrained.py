"""GPT-2 weights and tokenizers from the Hugging Face Hub or from a folder."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

from dosa_optax.finetune.model.tensors import Tensors
from examples import gpt
from examples.cli import InputError
from examples.text import split_windows, windows

FILES = ("config.json", "model.safetensors", "tokenizer.json")
_HUB_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
}
# Settings that other checkpoints change and `gpt.GPT` does not implement.
_REQUIRED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
_STORED_NAMES = {
    "tokens": "wte",
    "positions": "wpe.weight",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
    "final_norm": "ln_f",
    "embedding": "weight",
    "kernel": "weight",
    "scale": "weight",
}


def find_model(name_or_folder: str) -> Path:
    """A folder that holds `FILES`, downloaded if need be."""
    folder = Path(name_or_folder)
    if not folder.is_dir():
        repository = _HUB_NAMES.get(name_or_folder, name_or_folder)
        try:
            for name in FILES:
                folder = Path(huggingface_hub.hf_hub_download(repository, name)).parent
        except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
            raise InputError(
                f"--model: {name_or_folder} is not a folder and could not be downloaded. "
                f"Pass a folder or a Hub name, such as {', '.join(_HUB_NAMES)}.\n{error}"
            ) from None
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise InputError(
            f"--model: {folder} lacks {', '.join(missing)}. "
            "Save both the model and its tokenizer there with save_pretrained."
        )
    return folder


def load_config(folder: Path) -> gpt.GPTConfig:
    stored = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    for name, required in _REQUIRED_SETTINGS.items():
        if stored.get(name, required) != required:
            raise InputError(
                f"--model has {name}={stored[name]!r}, and this example needs {required!r}. "
                "Choose a plain GPT-2 model."
            )
    return gpt.GPTConfig(
        vocabulary=stored["vocab_size"],
        context=stored["n_positions"],
        width=stored["n_embd"],
        depth=stored["n_layer"],
        heads=stored["n_head"],
        norm_epsilon=stored["layer_norm_epsilon"],
        mlp_width=stored.get("n_inner"),
    )


def load_params(folder: Path, config: gpt.GPTConfig) -> Any:
    """Float32 parameters for `gpt.GPT`. GPT-2 stores kernels as `[in, out]`, like Flax."""

    def stored_name(path: jax.tree_util.KeyPath) -> str:
        parts = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        return ".".join(_STORED_NAMES.get(part, part.replace("block_", "h.")) for part in parts)

    def load(name: str, expected: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.asarray(stored.open(name, expected.shape).read(), jnp.float32)

    shapes, stored = gpt.param_shapes(config), Tensors(folder, prefix="transformer.")
    names = jax.tree.map_with_path(lambda path, _: stored_name(path), shapes)
    stored.tie("wte.weight", "lm_head.weight")
    stored.require_only(jax.tree.leaves(names), buffers=(".attn.bias", ".attn.masked_bias"))
    return jax.tree.map(load, names, shapes)


@contextlib.contextmanager
def reading_tokenizer(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise InputError(
            f"--model: cannot read the tokenizer in {folder}. Download it again.\n{error}"
        ) from None


def tokenize(folder: Path, text: str) -> np.ndarray:
    with reading_tokenizer(folder):
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if tokenizers.__version__.startswith("0."):
        tokenizer.no_padding()
        tokenizer.no_truncation()
        encode = tokenizer.encode
    else:
        encode = functools.partial(tokenizer.compile().encode, padding=None, truncation=None)
    # In pieces, because a Python list of WikiText-103's tokens would take gigabytes.
    pieces, start = [], 0
    while start < len(text):
        end = text.find("\n", start + 1_000_000)
        end = len(text) if end < 0 else end
        encoding = encode(text[start:end], add_special_tokens=False)
        pieces.append(np.asarray(encoding.ids, np.int32))
        start = end
    return np.concatenate(pieces)


def token_windows(
    folder: Path, train_text: str, heldout_text: str, context: int
) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out windows. Without held-out text, the last tenth serves."""
    tokens = tokenize(folder, train_text)
    if not heldout_text:
        return split_windows(tokens, context, "--text")
    heldout = tokenize(folder, heldout_text)
    return windows(tokens, context, "--text"), windows(heldout, context, "--heldout-text")


def require_known_tokens(vocabulary: int, *tokens: np.ndarray) -> None:
    """JAX reads past the end of an embedding without an error."""
    if (largest := max(each.max() for each in tokens)) >= vocabulary:
        raise InputError(
            f"--model: the tokenizer gives token {largest}, but the embedding has only "
            f"{vocabulary} rows. Use the model's own tokenizer, or save the model again after "
            "resize_token_embeddings."
        )
