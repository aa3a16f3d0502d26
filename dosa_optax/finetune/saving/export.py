"""Writes the trained model as a Hugging Face folder that serves as it was trained."""

import functools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
import jax
import transformers

import dosa_optax as dosa
from dosa_optax.finetune import streaming
from dosa_optax.finetune.data.files import Json
from dosa_optax.finetune.model import llama, settings, tensors, weights

SHARD_BYTES = 4 * 10**9


def write(
    params: llama.Params,
    config: llama.LlamaConfig,
    source: Path,
    tokenizer: transformers.PreTrainedTokenizerBase,
    stop_tokens: Sequence[int],
    target: Path,
) -> None:
    """`stop_tokens` are those that ended the replies, the commonest first."""
    target.mkdir()
    for pattern in weights.COMPANIONS:
        for path in filter(Path.is_file, source.glob(pattern)):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    model = _read(source / "config.json") | _rotary_settings(source)
    # Versions of `transformers` differ in what they call the dtype.
    model |= dict.fromkeys(("dtype", "torch_dtype"), params["norm"].dtype.name)
    model["tie_word_embeddings"] = config.tie_head
    if stop_tokens:
        generation = _read(target / "generation_config.json")
        former = _listed(generation.get("eos_token_id", model.get("eos_token_id")))
        generation["eos_token_id"] = list(dict.fromkeys([*stop_tokens, *former]))
        _write(target / "generation_config.json", generation)
        if not set(stop_tokens) & set(_listed(model.get("eos_token_id"))):
            model["eos_token_id"] = stop_tokens[0]
    _write(target / "config.json", model)
    _write_tokenizer_settings(tokenizer, stop_tokens, target)
    _write_weights(params, config, target)


def _rotary_settings(source: Path) -> Json:
    """`transformers` 5 saves only `rope_parameters`, which version 4 and other servers ignore."""
    rope = settings.resolved(source).rope_parameters
    scaling = {name: value for name, value in rope.items() if name != "rope_theta"}
    return {
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }


def _write_tokenizer_settings(
    tokenizer: transformers.PreTrainedTokenizerBase, stop_tokens: Sequence[int], target: Path
) -> None:
    stored, template = _read(target / "tokenizer_config.json"), tokenizer.chat_template
    if isinstance(template, str):
        # Readers differ in where they look first.
        stored["chat_template"] = template
        (target / "chat_template.jinja").write_text(template, encoding="utf-8", newline="")
        (target / "chat_template.json").unlink(missing_ok=True)
        shutil.rmtree(target / "additional_chat_templates", ignore_errors=True)
    # Some servers stop only at `eos_token`. It must stay if the template prints it.
    is_free = "eos_token" not in str(template)
    if stop_tokens and tokenizer.eos_token_id not in stop_tokens and is_free:
        end = {"eos_token": tokenizer.convert_ids_to_tokens(stop_tokens[0])}
        stored |= end
        if (path := target / "special_tokens_map.json").exists():
            _write(path, _read(path) | end)
    # Version 5 reads version 4's names for these, but not the other way round.
    if stored.get("tokenizer_class") == "TokenizersBackend":
        stored["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(stored.get("extra_special_tokens"), list):
        stored["additional_special_tokens"] = stored.pop("extra_special_tokens")
    _write(target / "tokenizer_config.json", stored)


def _write_weights(params: llama.Params, config: llama.LlamaConfig, target: Path) -> None:
    pending = {
        piece.name: streaming.Pending(
            jax.ShapeDtypeStruct(piece.shape, params["norm"].dtype),
            functools.partial(_stored, piece.home(params)[piece.key], piece.layer, piece.is_turned),
        )
        for piece in weights.pieces(config)
    }
    split = huggingface_hub.split_state_dict_into_shards_factory(
        pending,
        get_storage_size=lambda tensor: streaming.nbytes(tensor.like),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        streaming.write(target / file, {name: pending[name] for name in names})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        _write(target / tensors.INDEX, index)


@functools.partial(jax.jit, static_argnums=2)
def _stored(held: weights.Held, layer: int | None, is_turned: bool) -> jax.Array:
    tensor = dosa.unpack(held if layer is None else jax.tree.map(lambda x: x[layer], held))
    return tensor.T if is_turned else tensor


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else tokens or []


def _read(path: Path) -> Json:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write(path: Path, values: Json) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
