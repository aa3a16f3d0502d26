"""From a Hugging Face `config.json` to the decoder's configuration."""

import json
from pathlib import Path

import huggingface_hub
import transformers

from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.model import llama, rotary

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def read(folder: Path) -> llama.LlamaConfig:
    given = resolved(folder)
    try:
        return _translate(given)
    except (KeyError, TypeError) as error:
        raise _invalid(folder, error) from None


def resolved(folder: Path) -> transformers.PreTrainedConfig:
    """`transformers` supplies each family's defaults, and settles old names against new ones."""
    try:
        stored = {"model_type": "llama"} | json.loads((folder / "config.json").read_bytes())
        _require("model_type", stored["model_type"], FAMILIES)
        _require("quantization_config", stored.get("quantization_config"), (None,))
        return transformers.AutoConfig.for_model(**stored)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, huggingface_hub.errors.StrictDataclassError) as error:
        raise _invalid(folder, error) from None


def _invalid(folder: Path, error: Exception) -> InputError:
    return InputError(
        f"--model: {folder / 'config.json'} is not valid. Correct it or download it again.\n{error}"
    )


def _translate(given: transformers.PreTrainedConfig) -> llama.LlamaConfig:
    rope = given.rope_parameters
    _require("hidden_act", given.hidden_act, ("silu",))
    _require("rope_type", rope.get("rope_type"), tuple(rotary.SCALINGS))
    _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    heads = given.num_attention_heads
    head_width = getattr(given, "head_dim", None) or given.hidden_size // heads
    return llama.LlamaConfig(
        vocabulary=given.vocab_size,
        width=given.hidden_size,
        hidden=given.intermediate_size,
        depth=given.num_hidden_layers,
        heads=heads,
        key_heads=given.num_key_value_heads,
        head_width=head_width,
        tie_head=given.tie_word_embeddings,
        norm_epsilon=given.rms_norm_eps,
        rope_base=float(rope["rope_theta"]),
        rope_scaling=rotary.SCALINGS[rope["rope_type"]](rope, head_width),
        biased=_biased(given),
        head_norms=given.model_type == "qwen3",
        windows=_windows(given),
        longest=_longest(given),
    )


def _longest(given: transformers.PreTrainedConfig) -> int:
    """Qwen's YaRN settings stretch the context and leave `max_position_embeddings` as it was."""
    rope = given.rope_parameters
    stretched = rope.get("original_max_position_embeddings", 0) * rope.get("factor", 1)
    return max(given.max_position_embeddings, int(stretched))


def _biased(given: transformers.PreTrainedConfig) -> tuple[str, ...]:
    names = ["query", "key", "value"] if given.model_type == "qwen2" else []
    if given.model_type in ("llama", "qwen3") and given.attention_bias:
        names += ["query", "key", "value", "out"]
    if given.model_type == "llama" and given.mlp_bias:
        names += ["gate", "up", "down"]
    return tuple(names)


def _windows(given: transformers.PreTrainedConfig) -> tuple[int | None, ...]:
    if given.model_type == "llama" or given.sliding_window is None:
        return ()
    kinds = getattr(given, "layer_types", None) or ["sliding_attention"] * given.num_hidden_layers
    return tuple(given.sliding_window if kind == "sliding_attention" else None for kind in kinds)


def _require(name: str, value: object, known: tuple[object, ...]) -> None:
    if value not in known:
        raise InputError(
            f"--model has {name}={value!r}, and the fine-tuner needs "
            f"{' or '.join(map(repr, known))}. Choose another model."
        )
