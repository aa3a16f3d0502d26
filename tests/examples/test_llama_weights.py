"""Folders as people have them, and the folder that a run leaves."""

import json
import shutil
from pathlib import Path

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from examples import llama_weights, tensors
from examples.cli import InputError

FIXTURES = Path(__file__).parents[1] / "fixtures" / "llama"
KERNEL = "model.layers.1.mlp.up_proj.weight"


def load(folder, dtype="bfloat16"):
    return llama_weights.load_params(folder, llama_weights.load_config(folder), dtype)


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


@pytest.mark.parametrize("name", ["llama-biases", "qwen3", "tied-but-another-head"])
def test_an_export_holds_the_tensors_that_transformers_wrote(tmp_path, monkeypatch, name):
    monkeypatch.setattr(llama_weights, "SHARD_BYTES", 2000)
    source, target = FIXTURES / name, tmp_path / "export"
    llama_weights.export(load(source, "float32"), source, target, None)
    index = json.loads((target / tensors.INDEX).read_text())["weight_map"]
    written = {key: load_file(target / file)[key] for key, file in index.items()}
    original = load_file(source / tensors.SINGLE)
    chex.assert_trees_all_equal(written, {k: x.astype(np.float32) for k, x in original.items()})
    changes = {"dtype": "float32", "torch_dtype": "float32", "tie_word_embeddings": name == "qwen3"}
    settings = json.loads((source / "config.json").read_text())
    assert json.loads((target / "config.json").read_text()) == settings | changes


def test_an_interrupted_export_spoils_neither_the_last_nor_the_next(folder, tmp_path, monkeypatch):
    def save_and_die(*arguments):
        save_file(*arguments)
        raise KeyboardInterrupt

    params, target = load(folder), tmp_path / "run" / "export"
    newer = params | {"norm": 2 * params["norm"]}
    llama_weights.export(params, folder, target, None)
    with monkeypatch.context() as patch:
        patch.setattr(llama_weights, "SHARD_BYTES", 2000)
        patch.setattr("safetensors.numpy.save_file", save_and_die)
        with pytest.raises(KeyboardInterrupt):
            llama_weights.export(newer, folder, target, None)
    chex.assert_trees_all_equal(load(target), params)
    llama_weights.export(newer, folder, target, None)
    chex.assert_trees_all_equal(load(target), newer)
    left = sorted(path.name for path in target.parent.rglob("*"))
    assert left == ["config.json", "export", tensors.SINGLE]
    assert len({path.stat().st_mode for path in target.iterdir()}) == 1
