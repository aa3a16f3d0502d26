"""Reads and writes the decoder as a Hugging Face folder."""

import dataclasses
import functools
import json
import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike

import dosa_optax as dosa
from examples import llama, llama_settings, tensors
from examples.cli import InputError

SHARD_BYTES = 4 * 10**9
_REQUIRED = ("config.json", "tokenizer.json")
# An export keeps these as they are.
_COMPANIONS = (
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
)
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ENDS = {"embed": _EMBEDDING, "norm": "model.norm.weight", "head": _HEAD}
_MODULES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


class _Piece(NamedTuple):
    """One stored tensor is `array[layer]`, transposed unless it is the embedding."""

    name: str
    layer: tuple[int, ...]

    def turn(self, array: np.ndarray) -> np.ndarray:
        return array if self.name == _EMBEDDING else array.T


def _pieces(path: jax.tree_util.KeyPath, shape: tuple[int, ...]) -> list[_Piece]:
    key = path[-1].key
    if len(path) == 1:
        return [_Piece(_ENDS[key], ())]
    name = f"{_MODULES[key.removesuffix('_bias')]}.{'bias' if key.endswith('_bias') else 'weight'}"
    return [_Piece(f"model.layers.{layer}.{name}", (layer,)) for layer in range(shape[0])]


def _by_name(params: llama.Params) -> dict[str, tuple[_Piece, Any]]:
    """Each stored tensor's array, which may be packed."""
    found: dict[str, tuple[_Piece, Any]] = {}

    def add(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct, array: Any) -> None:
        found.update({piece.name: (piece, array) for piece in _pieces(path, like.shape)})

    jax.tree.map_with_path(add, jax.eval_shape(dosa.unpack, params), params)
    return found


def find_model(name_or_folder: str, weights: bool = True) -> Path:
    """The model's folder, downloaded if need be, with or without its weights."""
    folder = Path(name_or_folder)
    required = [*_REQUIRED, tensors.SHARDS] if weights else [*_REQUIRED]
    if not folder.is_dir():
        wanted = [*required, *_COMPANIONS, *([tensors.INDEX] if weights else [])]
        try:
            folder = Path(huggingface_hub.snapshot_download(name_or_folder, allow_patterns=wanted))
        except (OSError, ValueError) as error:
            raise InputError(
                f"--model: {name_or_folder} is not a folder and could not be downloaded. Pass a "
                "folder or a name on the Hugging Face Hub. For a gated model, run `hf auth login` "
                f"first.\n{error}"
            ) from None
    if missing := [pattern for pattern in required if not any(folder.glob(pattern))]:
        raise InputError(
            f"--model: {folder} lacks {', '.join(missing)}. "
            "Save both the model and its tokenizer there with save_pretrained."
        )
    return folder


def load_config(folder: Path) -> llama.LlamaConfig:
    """As `config.json` has it, except that a stored head which differs is not tied."""
    config = llama_settings.read(folder)
    tied = config.tie_head and tensors.Tensors(folder).tie(_EMBEDDING, _HEAD)
    return dataclasses.replace(config, tie_head=tied)


def load_params(
    folder: Path, config: llama.LlamaConfig, dtype: DTypeLike, bits: int | None = None
) -> llama.Params:
    """Fills one stack at a time on the host, packing each layer as it is read if given `bits`.

    So neither side holds the model twice, or all of it unpacked.
    """

    def load(path: jax.tree_util.KeyPath, expected: jax.ShapeDtypeStruct, held: Any) -> Any:
        stack = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), held)
        for piece in _pieces(path, expected.shape):
            part = np.empty(expected.shape[len(piece.layer) :], dtype)
            piece.turn(part)[...] = stored.read(piece.name, piece.turn(part).shape)
            arrays = jax.tree.leaves(_packed(piece.name, part, bits) if bits else part)
            for target, array in zip(jax.tree.leaves(stack), arrays, strict=True):
                target[piece.layer] = array
        return jax.block_until_ready(jax.device_put(stack))

    shapes, stored = llama.param_shapes(config, dtype), tensors.Tensors(folder)
    if config.tie_head:
        stored.tie(_EMBEDDING, _HEAD)
    stored.require_only(_by_name(shapes), buffers=("rotary_emb.inv_freq",))
    return jax.tree.map_with_path(load, shapes, held_shapes(config, dtype, bits))


def held_shapes(config: llama.LlamaConfig, dtype: DTypeLike, bits: int | None) -> llama.Params:
    """The shapes of what `load_params` returns."""
    shapes = llama.param_shapes(config, dtype)
    if bits is None:
        return shapes
    pack = functools.partial(jax.eval_shape, functools.partial(dosa.pack, bits=bits))

    def held(path: jax.tree_util.KeyPath, whole: jax.ShapeDtypeStruct) -> Any:
        piece = whole.update(shape=whole.shape[len(path) - 1 :])
        return whole if isinstance(pack(piece), jax.ShapeDtypeStruct) else pack(whole)

    return jax.tree.map_with_path(held, shapes)


def _packed(name: str, weights: np.ndarray, bits: int) -> Any:
    try:
        return dosa.pack(weights, bits)
    except ValueError:
        raise InputError(f"--model: {name} is not finite. Download the model again.") from None


def export(params: llama.Params, source: Path, target: Path, chat_template: str | None) -> None:
    """Writes `params` with the configuration and tokenizer of `source`.

    `target` appears by a rename, so it is never half written.
    """
    draft, former = target.with_suffix(".partial"), target.with_suffix(".former")
    for leftover in (draft, former):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)
    for pattern in _COMPANIONS:
        for path in filter(Path.is_file, source.glob(pattern)):
            copy = draft / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    if chat_template is not None:
        (draft / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
    settings = json.loads((source / "config.json").read_bytes())
    # Versions of `transformers` differ in what they call the dtype.
    settings |= dict.fromkeys(("dtype", "torch_dtype"), params["embed"].dtype.name)
    settings["tie_word_embeddings"] = "head" not in params
    (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    _write_weights(params, draft)
    if target.exists():
        target.rename(former)
    draft.rename(target)
    shutil.rmtree(former, ignore_errors=True)


def _write_weights(params: llama.Params, folder: Path) -> None:
    """The host holds one shard at a time."""

    def nbytes(entry: tuple[_Piece, Any]) -> int:
        piece, array = entry
        return math.prod(array.shape[len(piece.layer) :]) * array.dtype.itemsize

    def fetch(piece: _Piece, array: Any) -> np.ndarray:
        part = dosa.unpack(jax.tree.map(lambda x: x[piece.layer], array))
        return np.ascontiguousarray(piece.turn(np.asarray(part)))

    entries = _by_name(params)
    split = huggingface_hub.split_state_dict_into_shards_factory(
        entries,
        get_storage_size=nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        safetensors.numpy.save_file(
            {name: fetch(*entries[name]) for name in names}, folder / file, {"format": "pt"}
        )
        # safetensors lets only the owner read, and a server often runs as another user.
        shutil.copymode(folder / "config.json", folder / file)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / tensors.INDEX).write_text(json.dumps(index, indent=2) + "\n")
