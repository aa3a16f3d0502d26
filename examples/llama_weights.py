"""Llama-style checkpoints in Hugging Face's format."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import safetensors
from jax.typing import DTypeLike

from examples import llama
from examples.cli import InputError

_FILES = ("config.json", "tokenizer.json", "model*.safetensors")
# Settings that other checkpoints change and `llama.logits` does not implement.
_REQUIRED_SETTINGS = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_type": "default",
}
_STORED_NAMES = {
    "embed": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def find_model(name_or_folder: str) -> Path:
    """A folder with the configuration, the tokenizer and the weights, downloaded if need be."""
    folder = Path(name_or_folder)
    if not folder.is_dir():
        try:
            folder = Path(
                huggingface_hub.snapshot_download(name_or_folder, allow_patterns=[*_FILES])
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"--model: {name_or_folder} is not a folder and could not be downloaded. "
                f"Pass a folder or a name on the Hugging Face Hub.\n{error}"
            ) from None
    if missing := [pattern for pattern in _FILES if not any(folder.glob(pattern))]:
        raise InputError(
            f"--model: {folder} lacks {', '.join(missing)}. "
            "Save both the model and its tokenizer there with save_pretrained."
        )
    return folder


def load_config(folder: Path) -> llama.LlamaConfig:
    stored = json.loads((folder / "config.json").read_bytes())
    # Versions of `transformers` keep the rotary settings in different places.
    rope = stored.get("rope_parameters") or stored.get("rope_scaling") or {}
    stored |= rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}
    for name, required in _REQUIRED_SETTINGS.items():
        if stored.get(name, required) != required:
            raise InputError(
                f"--model has {name}={stored[name]!r}, and this example needs {required!r}. "
                "Choose another model, or add that to examples/llama.py."
            )
    width, heads = stored["hidden_size"], stored["num_attention_heads"]
    return llama.LlamaConfig(
        vocabulary=stored["vocab_size"],
        width=width,
        hidden=stored["intermediate_size"],
        depth=stored["num_hidden_layers"],
        heads=heads,
        key_heads=stored.get("num_key_value_heads") or heads,
        head_width=stored.get("head_dim") or width // heads,
        tie_head=stored.get("tie_word_embeddings", False),
        norm_epsilon=stored["rms_norm_eps"],
        rope_base=float(stored.get("rope_theta", 10_000)),
    )


def load_params(folder: Path, config: llama.LlamaConfig, dtype: DTypeLike) -> Any:
    """Stacks each tensor on the host, so that the device never holds it twice."""

    def read(name: str, shape: tuple[int, ...], transposed: bool) -> np.ndarray:
        array = files[name].get_tensor(name) if name in files else np.empty(0)
        array = array.T if transposed else array
        if array.shape != shape:
            raise InputError(
                f"--model: the weights have no {name} of the shape that config.json calls for. "
                "Take all files from one model."
            )
        return array.astype(dtype)

    def load(path: jax.tree_util.KeyPath, expected: jax.ShapeDtypeStruct) -> jax.Array:
        key = path[-1].key
        name = f"{_STORED_NAMES[key]}.weight"
        if len(path) == 1:
            return jax.device_put(read(name, expected.shape, key == "head"))
        layers = (f"model.layers.{index}.{name}" for index in range(config.depth))
        return jax.device_put(np.stack([read(each, expected.shape[1:], True) for each in layers]))

    try:
        opened = [safetensors.safe_open(path, "numpy") for path in folder.glob(_FILES[-1])]
        files = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
        return jax.tree.map_with_path(load, llama.param_shapes(config, dtype))
    except safetensors.SafetensorError as error:
        raise InputError(
            f"--model: the weights in {folder} are damaged ({error}). Download them again."
        ) from None
