import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

from dosa_optax.finetune import streaming
from dosa_optax.finetune.data import templates
from dosa_optax.finetune.model import settings, tensors, weights
from dosa_optax.finetune.saving import export
from tests.finetune import tiny

FIXTURES = Path(__file__).parents[2] / "fixtures" / "llama"


def read(path):
    return json.loads(path.read_text())


def exported(tmp_path, name):
    source = shutil.copytree(FIXTURES / name, tmp_path / "model")
    tiny.save_tokenizer(source)
    config = weights.load_config(source)
    params = weights.load_params(source, config, "float32")
    export.write(params, config, source, templates.load_tokenizer(source), [], tmp_path / "export")
    return tmp_path / "export"


@pytest.mark.parametrize("name", ["llama-biases", "qwen3", "tied-but-another-head"])
def test_an_export_holds_the_tensors_that_transformers_wrote(tmp_path, monkeypatch, name):
    monkeypatch.setattr(export, "SHARD_BYTES", 2000)
    monkeypatch.setattr(streaming, "SLAB_ELEMENTS", 256)
    target = exported(tmp_path, name)
    index = read(target / tensors.INDEX)["weight_map"]
    written = {key: load_file(target / file)[key] for key, file in index.items()}
    original = load_file(FIXTURES / name / tensors.SINGLE)
    chex.assert_trees_all_equal(written, {k: x.astype(np.float32) for k, x in original.items()})
    changes = {"dtype": "float32", "torch_dtype": "float32", "tie_word_embeddings": name == "qwen3"}
    expected = read(FIXTURES / name / "config.json") | changes
    kept = [key for key in expected if "rope" not in key]
    assert [read(target / "config.json")[key] for key in kept] == [expected[key] for key in kept]
    assert len({path.stat().st_mode for path in target.iterdir()}) == 1


@pytest.mark.parametrize("name", ["llama-3.2", "both-rope-settings"])
def test_a_reader_of_only_the_older_names_finds_the_same_model(tmp_path, name):
    target = exported(tmp_path, name)
    assert settings.read(target) == settings.read(FIXTURES / name)
    older = {k: x for k, x in read(target / "config.json").items() if k != "rope_parameters"}
    (target / "config.json").write_text(json.dumps(older))
    assert settings.read(target) == settings.read(FIXTURES / name)
    assert read(target / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_a_base_model_gets_one_template_and_stops_where_replies_end(finetune, options, tmp_path):
    model, target = Path(options.model), options.output / "export"
    tiny.save_tokenizer(model, tiny.FORGETTING, end="<s>")
    (model / "chat_template.json").write_text(json.dumps({"chat_template": tiny.FORGETTING}))
    (model / "special_tokens_map.json").write_text('{"eos_token": "<s>"}')
    (model / "generation_config.json").write_text('{"eos_token_id": 0, "top_k": 3}')
    (tmp_path / "mine.jinja").write_text(tiny.APPENDING)
    finetune(chat_template=tmp_path / "mine.jinja")

    end = tiny.VOCABULARY.index("</s>")
    assert read(target / "generation_config.json") == {"eos_token_id": [end, 0], "top_k": 3}
    assert read(target / "config.json")["eos_token_id"] == end
    assert read(target / "special_tokens_map.json")["eos_token"] == "</s>"
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    assert (tokenizer.eos_token_id, tokenizer.chat_template) == (end, tiny.APPENDING)
    assert read(target / "tokenizer_config.json")["chat_template"] == tiny.APPENDING
    assert not (target / "chat_template.json").exists()
