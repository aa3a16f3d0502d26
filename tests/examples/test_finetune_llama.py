import contextlib
import dataclasses
import json
import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import nbclient
import nbformat
import numpy as np
import optax
import pytest
import safetensors.numpy

import dosa_optax as dosa
from examples import (
    chat_tokens,
    checkpoints,
    finetune_llama,
    llama,
    llama_weights,
    loop,
    pretrained,
)
from examples.cli import InputError
from examples.llama_task import Rows, llama_task
from tests.examples import tiny_chat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
}
LAYER = {
    "input_layernorm": (64,),
    "post_attention_layernorm": (64,),
    **{
        f"self_attn.{name}_proj": (rows, 64)
        for name, rows in zip("qkvo", (64, 32, 32, 64), strict=True)
    },
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
}


@pytest.fixture
def folder(tmp_path):
    """A tiny model with its own head, in two bfloat16 files."""
    rng = np.random.default_rng(0)
    ends = {"model.embed_tokens": (300, 64), "model.norm": (64,), "lm_head": (300, 64)}
    layers = {f"model.layers.{k}.{name}": shape for k in (0, 1) for name, shape in LAYER.items()}
    for index, shapes in enumerate((ends, layers)):
        arrays = {
            f"{name}.weight": ((len(shape) == 1) + 0.1 * rng.normal(size=shape)).astype(
                jnp.bfloat16
            )
            for name, shape in shapes.items()
        }
        safetensors.numpy.save_file(arrays, tmp_path / f"model-{index}.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS))
    (tmp_path / "tokenizer.json").touch()
    return tmp_path


def test_it_learns_and_resumes(folder, monkeypatch, capsys):
    monkeypatch.setattr(pretrained, "tokenize", lambda _, text: np.int32(list(text.encode())))
    (folder / "text").write_text("a small text, said again. " * 200)
    options = finetune_llama.Options(
        text=(folder / "text",),
        model=str(folder),
        output=folder / "run",
        budget="20%",
        learning_rate=0.01,
        steps=20,
        context=16,
        microbatches=2,
    )
    results = finetune_llama.main(options)
    assert results["heldout"]["loss"] < results["heldout_before"]["loss"] / 2
    assert "layers/" in capsys.readouterr().out
    assert finetune_llama.main(options) == results
    assert "Compiling" not in capsys.readouterr().out
    assert checkpoints.resuming(dataclasses.replace(options, budget=None)) == (options, 20)
    with pytest.raises(InputError, match="--dtype bfloat16"):
        finetune_llama.main(dataclasses.replace(options, dtype="float32"))


@pytest.fixture
def chat_options(folder):
    tiny_chat.save_tokenizer(folder, tiny_chat.FORGETTING)
    (folder / "mine.jinja").write_text(tiny_chat.APPENDING)
    records = (tiny_chat.chat(str(k), "yes" * (1 + k % 3)) for k in range(40))
    return finetune_llama.Options(
        chats=(tiny_chat.write_lines(folder / "chats.jsonl", *records),),
        chat_template=folder / "mine.jinja",
        model=str(folder),
        output=folder / "run",
        budget="0%",
        learning_rate=0.01,
        steps=20,
        evaluate_every=10,
        memory_gib=1,
    )


def test_chats_end_in_a_folder_that_holds_what_was_learned(chat_options, capsys, caplog):
    with jax.log_compiles():
        results = finetune_llama.main(chat_options)
    # The check of memory compiles the step that trains.
    assert len(re.findall(r"Finished XLA compilation of jit\(advance\)", caplog.text)) == 1
    assert results["heldout"]["loss"] < results["heldout_before"]["loss"] / 4
    printed = capsys.readouterr().out
    assert "which fits in 1.00 GiB" in printed
    assert re.search(r"step 10: held-out loss [\d.]+, [\d,]+ tokens a second", printed)

    export = chat_options.output / "export"
    assert chat_tokens.load_tokenizer(export, None).chat_template == tiny_chat.APPENDING
    config = llama_weights.load_config(export)
    params = llama_weights.load_params(export, config, "bfloat16")
    heldout = finetune_llama.read_chats(chat_options, None)(export)[1]
    loss = jax.jit(llama.next_token_loss, static_argnums=0)(config, params, *heldout)
    assert loss == pytest.approx(results["heldout"]["loss"], rel=2e-3)


def test_a_job_that_cannot_fit_is_refused_without_the_weights(folder, chat_options):
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    options = dataclasses.replace(chat_options, optimizer="adamw", memory_gib=1e-4)
    with pytest.raises(InputError, match=r"(?s)more than the .*--optimizer dosa"):
        finetune_llama.main(options)


def test_a_tokenizer_that_outgrows_the_embedding_is_named(folder, chat_options):
    largest = tiny_chat.VOCABULARY.index("\n")
    (folder / "config.json").write_text(json.dumps(SETTINGS | {"vocab_size": largest}))
    with pytest.raises(InputError, match=f"tokenizer gives token {largest}, .* {largest} rows"):
        finetune_llama.main(chat_options)


def test_a_damaged_tokenizer_is_named(folder, chat_options):
    (folder / "tokenizer.json").write_text("{}")
    for options in (
        chat_options,
        finetune_llama.Options(text=chat_options.chats, model=str(folder)),
    ):
        with pytest.raises(InputError, match="cannot read the tokenizer"):
            finetune_llama.main(options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chats": ()}, "--chats or --text"),
        ({"text": ("notes",)}, "not both"),
        ({"chats": (), "text": ("notes",)}, "--chat-template need --chats"),
        ({"heldout_text": ("notes",)}, "--heldout-text needs --text"),
        ({"memory_gib": 0}, "--memory-gib must be positive"),
        ({"model": "run/export", "output": Path("run")}, "would replace --model"),
    ],
)
def test_options_that_conflict_are_refused(chat_options, changes, message):
    with pytest.raises(InputError, match=message):
        dataclasses.replace(chat_options, **changes)


def test_microbatches_are_weighed_by_their_labels(folder, chat_options, monkeypatch):
    # SGD's step shows the gradient. `max_norm` needs DOSA's state.
    monkeypatch.setattr(loop, "MAX_GRADIENT_NORM", None)
    monkeypatch.setattr(loop, "make_optimizer", lambda *_: optax.sgd(1.0))
    config = llama_weights.load_config(folder)
    params = llama_weights.load_params(folder, config, "float32")
    tokens = np.random.default_rng(0).integers(300, size=(2, 9), dtype=np.int32)
    rows = Rows(tokens, np.array([[0, 0, 1, 0, 0, 0, 0, 0], [0, 1, 1, 1, 1, 1, 1, 1]], bool))
    assert rows.token_count() == 3 + 8
    whole = jax.jit(jax.value_and_grad(llama.next_token_loss, 1), static_argnums=0)
    loss, grads = whole(config, params, *rows)
    expected = params["layers"]["up"] - grads["layers"]["up"]

    task = llama_task(config, rows, rows, microbatches=2)
    trainer = loop.make_trainer(task, chat_options)
    state = loop.TrainState(params, None, trainer.init(params))
    assert loop.evaluate(task, state, 2)["loss"] == pytest.approx(float(loss), rel=1e-5)
    state, _ = trainer.step(state, rows, 1)
    np.testing.assert_allclose(state.params["layers"]["up"], expected, atol=1e-5)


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
def test_a_model_that_it_would_get_wrong_is_refused(folder, changes, message):
    (folder / "config.json").write_text(json.dumps(SETTINGS | changes))
    with pytest.raises(InputError, match=message):
        llama_weights.load_params(folder, llama_weights.load_config(folder), "float32")


def test_pretrained_logits_are_those_of_transformers():
    try:
        folder = llama_weights.find_model(MODEL)
    except InputError:
        pytest.skip("the model cannot be downloaded")
    config = llama_weights.load_config(folder)
    tokens = pretrained.tokenize(folder, "The capital of France is")
    params = llama_weights.load_params(folder, config, "float32")
    logits = jax.jit(llama.logits, static_argnums=0)(config, params, tokens[None])[0]
    # From `transformers` 5.27.1, in float32.
    assert logits.argmax(-1).tolist() == [198, 282, 260, 28, 7042]
    np.testing.assert_allclose(logits.max(-1), [23.201, 20.431, 11.346, 25.51, 15.965], atol=2e-3)


def test_packed_weights_learn_resume_and_export_as_ordinary_ones(chat_options):
    options = dataclasses.replace(chat_options, weight_bits=10)
    results = finetune_llama.main(options)
    assert results["heldout"]["loss"] < results["heldout_before"]["loss"] / 4
    assert finetune_llama.main(options) == results
    with pytest.raises(InputError, match="--weight-bits 10, not 8"):
        finetune_llama.main(dataclasses.replace(options, weight_bits=8))
    with pytest.raises(InputError, match="--weight-bits needs --optimizer dosa"):
        dataclasses.replace(options, optimizer="adamw")

    export = options.output / "export"
    config = llama_weights.load_config(export)
    params = llama_weights.load_params(export, config, "bfloat16")
    heldout = finetune_llama.read_chats(options, None)(export)[1]
    loss = jax.jit(llama.next_token_loss, static_argnums=0)(config, params, *heldout)
    assert loss == pytest.approx(results["heldout"]["loss"], rel=2e-3)


def test_loading_packs_one_stored_tensor_at_a_time(folder, monkeypatch):
    config, pack, seen = llama_weights.load_config(folder), dosa.pack, []
    expected = pack(llama_weights.load_params(folder, config, "bfloat16"), 12)

    def watched(weights, bits):
        seen.extend([weights.ndim] * isinstance(weights, np.ndarray))
        return pack(weights, bits)

    monkeypatch.setattr(dosa, "pack", watched)
    chex.assert_trees_all_equal(llama_weights.load_params(folder, config, "bfloat16", 12), expected)
    assert max(seen) == 2


@pytest.mark.slow
def test_the_notebook_exports_a_tiny_model(folder, monkeypatch):
    tiny_chat.save_tokenizer(folder)
    monkeypatch.setenv("DOSA_NOTEBOOK_MODEL", str(folder))
    monkeypatch.setenv("DOSA_NOTEBOOK_STEPS", "4")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    root = Path(__file__).parents[2]
    notebook = nbformat.read(root / "notebooks" / "finetune.ipynb", as_version=4)
    with pytest.raises(RuntimeError, match="Set CHECKOUT"), contextlib.chdir(folder):
        exec(notebook.cells[2].source, {})
    notebook.cells[2].source = notebook.cells[2].source.replace('Path(".")', f"Path({str(root)!r})")
    nbclient.execute(notebook, cwd=folder, timeout=300)
    assert "model.safetensors" in notebook.cells[-1].outputs[0].text
    assert (
        json.loads((folder / "run" / "results.json").read_text())["settings"]["weight_bits"] == 10
    )
