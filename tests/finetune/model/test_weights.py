"""Folders as people have them."""

import json
import shutil
from pathlib import Path

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import dosa_optax as dosa
from dosa_optax.finetune import streaming
from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.model import tensors, weights
from tests.finetune import tiny

FIXTURES = Path(__file__).parents[2] / "fixtures" / "llama"
KERNEL = "model.layers.1.mlp.up_proj.weight"


def load(folder, dtype="bfloat16"):
    return weights.load_params(folder, weights.load_config(folder), dtype)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "qwen2.5", tmp_path / "model")


@pytest.fixture
def stored(folder):
    return load_file(folder / tensors.SINGLE)


def write_index(folder, names, file):
    (folder / tensors.INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(names, file)}))


@pytest.mark.parametrize("stale", ["model-0.safetensors", "model-2.safetensors", tensors.SINGLE])
def test_the_index_decides_among_shards(folder, stored, stale):
    expected = load(folder)
    (folder / tensors.SINGLE).rename(folder / "model-1.safetensors")
    save_file({KERNEL: np.zeros_like(stored[KERNEL])}, folder / stale)
    with pytest.raises(InputError, match=f"{KERNEL} is in both"):
        load(folder)
    write_index(folder, stored, "model-1.safetensors")
    chex.assert_trees_all_equal(load(folder), expected)


def test_an_index_without_its_shards(folder, stored):
    write_index(folder, stored, "model-1.safetensors")
    chex.assert_trees_all_equal(load(folder), load(FIXTURES / "qwen2.5"))
    (folder / tensors.SINGLE).rename(folder / "model-0.safetensors")
    with pytest.raises(InputError, match=r"lacks model-1\.safetensors"):
        load(folder)
    (folder / tensors.INDEX).write_text("{")
    with pytest.raises(InputError, match=r"index\.json is damaged"):
        load(folder)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn])
def test_quantised_weights_are_refused_by_name(folder, stored, dtype):
    stored[KERNEL] = stored[KERNEL].astype(dtype)
    save_file(stored | {f"{KERNEL}_scale": np.ones(1)}, folder / tensors.SINGLE)
    with pytest.raises(InputError, match=f"unread: {KERNEL}_scale"):
        load(folder)
    save_file(stored, folder / tensors.SINGLE)
    with pytest.raises(InputError, match=f"stores {KERNEL} as (I8|F8_E4M3)"):
        load(folder)


def test_a_stored_head_that_equals_the_embedding_stays_tied(tmp_path):
    folder = shutil.copytree(FIXTURES / "qwen3", tmp_path / "model")
    stored = load_file(folder / tensors.SINGLE)
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"]
    save_file(stored, folder / tensors.SINGLE)
    chex.assert_trees_all_equal(load(folder), load(FIXTURES / "qwen3"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, r"(?s)config\.json is not valid.*low_freq"),
        ({"attention_bias": True}, r"no model\.layers\.0\.self_attn\.k_proj\.bias"),
        ({"model_type": "gemma"}, "model_type='gemma'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config=.*fp8"),
        ({"hidden_size": "wide"}, r"(?s)config\.json is not valid.*hidden_size"),
        ({"num_hidden_layers": 1}, r"unread: model\.layers\.1\."),
        ({"num_hidden_layers": 3}, r"no model\.layers\.2\."),
    ],
)
def test_a_model_that_it_would_get_wrong_is_refused(tmp_path, changes, message):
    tiny.save_model(tmp_path, num_hidden_layers=2)
    given = tiny.SETTINGS | {"num_hidden_layers": 2} | changes
    (tmp_path / "config.json").write_text(json.dumps(given))
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_a_weight_that_is_not_finite_is_named(folder, stored):
    stored[KERNEL][0, 0] = np.inf
    save_file(stored, folder / tensors.SINGLE)
    with pytest.raises(InputError, match=f"{KERNEL} is not finite"):
        load(folder)


def test_packing_while_loading_gives_the_packed_model_and_reads_only_slabs(tmp_path, monkeypatch):
    config = weights.load_config(tiny.save_model(tmp_path, tie_word_embeddings=True))
    expected, read, sizes = load(tmp_path), streaming.Stored.read, []
    expected["embed"] = dosa.pack(expected["embed"], 12)

    def watched(*arguments):
        sizes.append((slab := read(*arguments)).size)
        return slab

    monkeypatch.setattr(streaming, "SLAB_ELEMENTS", 600)
    monkeypatch.setattr(streaming.Stored, "read", watched)
    chex.assert_trees_all_equal(weights.load_params(tmp_path, config, "bfloat16", 12), expected)
    assert max(sizes) <= 600 < expected["embed"].size
