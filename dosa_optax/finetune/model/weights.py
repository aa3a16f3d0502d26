"""The decoder's weights, from a Hugging Face folder to the devices."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import huggingface_hub
import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

import dosa_optax as dosa
from dosa_optax.finetune import streaming
from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.model import llama, settings, tensors

_REQUIRED = ("config.json", "tokenizer.json")
COMPANIONS = (
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
)
"""The files that an export takes over."""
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


Held: TypeAlias = optax.Params
"""One of the parameters: an array, or the tree of arrays that packs it."""


class Piece(NamedTuple):
    """A stored tensor. In the parameters it is transposed, unless it is the embedding."""

    name: str
    key: str
    layer: int | None
    shape: tuple[int, ...]

    @property
    def is_turned(self) -> bool:
        return self.key != "embed"

    def home(self, params: llama.Params) -> llama.Params:
        """The dictionary that has it under `key`."""
        return params if self.layer is None else params["layers"]


def pieces(config: llama.LlamaConfig) -> Iterator[Piece]:
    shapes = llama.param_shapes(config)
    for key, stack in sorted(shapes.pop("layers").items()):
        module, kind = key.removesuffix("_bias"), "bias" if key.endswith("_bias") else "weight"
        for layer in range(config.depth):
            name = f"model.layers.{layer}.{_MODULES[module]}.{kind}"
            yield Piece(name, key, layer, stack.shape[:0:-1])
    for key, end in shapes.items():
        yield Piece(_ENDS[key], key, None, end.shape if key == "embed" else end.shape[::-1])


def find_model(name_or_folder: str, weights: bool = True) -> Path:
    """The model's folder, downloaded if need be, with or without its weights."""
    folder = Path(name_or_folder)
    required = [*_REQUIRED, tensors.SHARDS] if weights else [*_REQUIRED]
    if not folder.is_dir():
        wanted = [*required, *COMPANIONS, *([tensors.INDEX] if weights else [])]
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
    config = settings.read(folder)
    tied = config.tie_head and tensors.Tensors(folder).tie(_EMBEDDING, _HEAD)
    return dataclasses.replace(config, tie_head=tied)


def digest(folder: Path) -> str:
    """Of the weights and the configuration."""
    stored_settings = json.loads((folder / "config.json").read_bytes())
    whole = hashlib.sha256(json.dumps(stored_settings, sort_keys=True).encode())
    for path in tensors.Tensors(folder).files():
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def held_shapes(config: llama.LlamaConfig, dtype: DTypeLike, bits: int | None) -> llama.Params:
    """The shapes of the parameters. A stack is packed if one of its layers would be."""
    shapes = llama.param_shapes(config, dtype)
    if bits is None:
        return shapes
    pack = functools.partial(jax.eval_shape, functools.partial(dosa.pack, bits=bits))

    def held(path: jax.tree_util.KeyPath, whole: jax.ShapeDtypeStruct) -> Held:
        piece = whole.update(shape=whole.shape[len(path) - 1 :])
        return whole if isinstance(pack(piece), jax.ShapeDtypeStruct) else pack(whole)

    return jax.tree.map_with_path(held, shapes)


def load_params(
    folder: Path,
    config: llama.LlamaConfig,
    dtype: DTypeLike,
    bits: int | None = None,
    shardings: llama.Params | None = None,
) -> llama.Params:
    """Fills the parameters in place, packing each tensor as it is read if given `bits`.

    They are allocated first, so that what loading frees is one block, which a step needs.
    """
    stored = tensors.Tensors(folder)
    if config.tie_head:
        stored.tie(_EMBEDDING, _HEAD)
    stored.require_only([x.name for x in pieces(config)], buffers=("rotary_emb.inv_freq",))
    sources = [(piece, stored.open(piece.name, piece.shape)) for piece in pieces(config)]
    params = streaming.zeros(held_shapes(config, dtype, bits), shardings)
    for piece, source in sources:
        held = piece.home(params)[piece.key]
        placement = tuple(x.sharding for x in jax.tree.leaves(held))
        like = jax.ShapeDtypeStruct(piece.shape, dtype, sharding=_everywhere(placement[0]))
        tensor = streaming.to_device(source, like)
        piece.home(params)[piece.key], is_finite = _insert(
            held, tensor, piece.layer, piece.is_turned, bits, placement
        )
        if not is_finite:
            raise InputError(f"--model: {piece.name} is not finite. Download the model again.")
    return params


def _everywhere(sharding: jax.sharding.Sharding) -> jax.sharding.Sharding:
    return sharding.update(spec=jax.P()) if isinstance(sharding, jax.NamedSharding) else sharding


@functools.partial(jax.jit, static_argnums=(3, 4, 5), donate_argnums=0, keep_unused=True)
def _insert(
    held: Held,
    tensor: jax.Array,
    layer: int | None,
    is_turned: bool,
    bits: int | None,
    placement: tuple[jax.sharding.Sharding, ...],
) -> tuple[Held, jax.Array]:
    part = tensor.T if is_turned else tensor
    old, structure = jax.tree.flatten(held)
    new = jax.tree.leaves(dosa.pack(part, bits) if bits else part)
    place = ... if layer is None else layer
    arrays = [whole.at[place].set(array) for whole, array in zip(old, new, strict=True)]
    arrays = jax.lax.with_sharding_constraint(arrays, list(placement))
    return jax.tree.unflatten(structure, arrays), jnp.isfinite(tensor).all()
