import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from examples import finetune_llama, llama, llama_weights, pretrained
from examples.cli import InputError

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
    with pytest.raises(InputError, match="--dtype bfloat16"):
        finetune_llama.main(dataclasses.replace(options, dtype="float32"))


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
