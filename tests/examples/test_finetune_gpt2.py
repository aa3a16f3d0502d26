import json

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from benchmarks.harness import gpt, pretrained
from examples import finetune_gpt2

WORDS = ["the", "cat", "sat", "on", "a", "mat"]
WIDTH, HEADS, CONTEXT = 8, 2, 5
CONFIG = {
    "model_type": "gpt2",
    "vocab_size": len(WORDS),
    "n_positions": CONTEXT,
    "n_embd": WIDTH,
    "n_layer": 1,
    "n_head": HEADS,
    "layer_norm_epsilon": 1e-5,
}


def random_weights():
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    for name, shape in {
        "h.0.ln_1": (WIDTH,),
        "h.0.attn.c_attn": (WIDTH, 3 * WIDTH),
        "h.0.attn.c_proj": (WIDTH, WIDTH),
        "h.0.ln_2": (WIDTH,),
        "h.0.mlp.c_fc": (WIDTH, 4 * WIDTH),
        "h.0.mlp.c_proj": (4 * WIDTH, WIDTH),
        "ln_f": (WIDTH,),
    }.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def reference_logits(weights, tokens):
    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(query, key, value):
        scores = np.tril(np.exp(query @ key.T / np.sqrt(WIDTH // HEADS)))
        return scores / scores.sum(-1, keepdims=True) @ value

    x = weights["wte.weight"][tokens] + weights["wpe.weight"]
    parts = np.hsplit(linear(norm(x, "h.0.ln_1"), "h.0.attn.c_attn"), 3 * HEADS)
    x += linear(np.hstack([attend(*parts[i::HEADS]) for i in range(HEADS)]), "h.0.attn.c_proj")
    y = linear(norm(x, "h.0.ln_2"), "h.0.mlp.c_fc")
    x += linear(y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))), "h.0.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    safetensors.numpy.save_file(random_weights(), tmp_path / "model.safetensors")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "story.txt").write_text("the cat sat on a mat\n" * 40)
    return tmp_path


def options_for(folder, **changes):
    settings = {"text": (folder / "story.txt",), "model": str(folder), "context": CONTEXT}
    return finetune_gpt2.Options(**settings | changes)


@pytest.mark.parametrize(
    ("config", "tensors", "parameters"),
    [(gpt.DISTILGPT2, 76, 81_912_576), (gpt.GPT2_MEDIUM, 292, 354_823_168)],
)
def test_shapes_match_the_published_models(config, tensors, parameters):
    shapes = jax.tree.leaves(gpt.param_shapes(config))
    assert (len(shapes), sum(shape.size for shape in shapes)) == (tensors, parameters)


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_loaded_weights_give_the_reference_logits(folder, prefix):
    weights, tokens = random_weights(), np.array([3, 1, 4, 1, 5])
    stored = {prefix + name: value for name, value in weights.items()}
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    variables = {"params": pretrained.load_params(folder)}
    example = finetune_gpt2.GPT2(finetune_gpt2.load_config(folder))
    for model in (example, gpt.GPT(pretrained.load_config(folder))):
        logits = jax.jit(model.apply)(variables, tokens[None])[0]
        np.testing.assert_allclose(logits, reference_logits(weights, tokens), atol=1e-4)


def test_long_text_loses_no_token_between_pieces(folder):
    tokens = pretrained.tokenize(folder, "the cat sat on a mat\n" * 50_000)
    np.testing.assert_array_equal(tokens, np.tile(np.arange(6), 50_000))


def test_fine_tuning_from_a_folder_learns_the_text(folder):
    finetune_gpt2.main(options_for(folder, optimizer="adamw", learning_rate=0.03, output=folder))
    results = json.loads((folder / "results.json").read_text())
    assert results["heldout"]["loss"] < 0.5 * results["heldout_before"]["loss"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "llama"}, "model_type='llama'"),
        ({"n_layer": 2}, r"has no h\.1\."),
        ({"n_inner": 5}, r"has no h\.0\.mlp\.c_fc\.bias of shape \(5,\)"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ({"vocab_size": 5}, "the tokenizer gives token 5"),
        ({"n_positions": 4}, "--context must be at most 4"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(folder, change, cause):
    (folder / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(SystemExit, match=cause):
        finetune_gpt2.main(options_for(folder))


def test_missing_and_damaged_weights_are_refused(folder):
    (folder / "model.safetensors").write_text("a pointer left by a clone without Git LFS")
    with pytest.raises(SystemExit, match="is damaged"):
        finetune_gpt2.main(options_for(folder))
    (folder / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"lacks model\.safetensors"):
        finetune_gpt2.main(options_for(folder))


def test_only_masks_and_a_tied_head_may_go_unread(folder):
    def load(weights):
        safetensors.numpy.save_file(weights, folder / "model.safetensors")
        return pretrained.load_params(folder)

    weights = random_weights()
    expected = load(weights)
    weights |= {"lm_head.weight": weights.pop("wte.weight"), "h.0.attn.bias": np.ones(1)}
    chex.assert_trees_all_equal(load(weights), expected)
    with pytest.raises(SystemExit, match=r"unread: lm_head\.weight"):
        load(weights | {"wte.weight": -weights["lm_head.weight"]})
    with pytest.raises(SystemExit, match=r"unread: h\.0\.mlp\.c_fc\.SCB"):
        load(weights | {"h.0.mlp.c_fc.SCB": np.ones(1)})
