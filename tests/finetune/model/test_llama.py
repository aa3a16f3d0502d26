"""The decoder against `transformers`, and the memory that its attention takes."""

import functools
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dosa_optax.finetune.data import templates
from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.model import attention, llama, weights

FIXTURES = Path(__file__).parents[2] / "fixtures" / "llama"
EXPECTED = dict(np.load(FIXTURES / "logits.npz"))
TOKENS = EXPECTED.pop("tokens")
PLACES = np.arange(TOKENS.size)


@pytest.mark.parametrize("name", EXPECTED)
def test_logits_are_those_of_transformers(name, monkeypatch):
    # Three blocks, the last of them short.
    monkeypatch.setattr(attention, "QUERY_BLOCK", 8)
    config = weights.load_config(FIXTURES / name)
    params = weights.load_params(FIXTURES / name, config, "float32")
    logits = jax.jit(functools.partial(llama.logits, config))(
        params, llama.Rows(TOKENS, TOKENS, PLACES[None]), PLACES
    )
    np.testing.assert_allclose(logits, EXPECTED[name], atol=1e-5 * np.abs(EXPECTED[name]).max())


def test_the_loss_counts_only_the_marked_tokens():
    config = weights.load_config(FIXTURES / "qwen3")
    params = weights.load_params(FIXTURES / "qwen3", config, "float32")
    where = np.arange(TOKENS.size - 1)[None] % 3 == 1
    rows = llama.Rows(TOKENS[:, :-1], np.where(where, TOKENS[:, 1:], -100), PLACES[None, :-1])
    loss = jax.jit(functools.partial(llama.loss, config))(params, rows)
    logits = EXPECTED["qwen3"][:, :-1][where]
    own = logits[np.arange(len(logits)), TOKENS[:, 1:][where]]
    assert loss == pytest.approx(np.mean(np.log(np.exp(logits).sum(-1)) - own), rel=1e-5)


@pytest.mark.parametrize("name", ["llama-3.1", "mistral", "qwen2.5"])
def test_a_packed_example_has_the_loss_and_the_gradient_that_it_has_alone(name, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 8)
    config = weights.load_config(FIXTURES / name)
    assert name.startswith("llama") or min(filter(None, config.windows)) < 11
    params = weights.load_params(FIXTURES / name, config, "float32")
    both = jax.jit(jax.value_and_grad(functools.partial(llama.loss, config)))
    own = TOKENS[0, :12]
    alone = both(params, llama.Rows(own[None, :-1], own[None, 1:], np.arange(11)[None]))
    for start in (0, 5, 13):
        tokens = np.random.default_rng(start).integers(config.vocabulary, size=24)
        labels, positions = np.full(24, -100), np.r_[:start, :11, : 13 - start]
        tokens[start : start + 11], labels[start : start + 11] = own[:-1], own[1:]
        packed = both(params, llama.Rows(tokens[None], labels[None], positions[None]))
        for ours, expected in zip(*map(jax.tree.leaves, (packed, alone)), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-5 * np.abs(expected).max())


def gradients(attend):
    return jax.jit(jax.grad(lambda *inputs: jnp.sum(jnp.sin(attend(*inputs))), (0, 1, 2)))


def test_blocks_give_the_gradients_of_whole_attention(monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 8)
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(2, 19, heads, 4)).astype(np.float32) for heads in (4, 2, 2)]
    whole = functools.partial(jax.nn.dot_product_attention, local_window_size=(4, 0))
    ours = gradients(functools.partial(attention.in_blocks, reach=np.full((1, 19), 4)))(*inputs)
    for actual, expected in zip(ours, gradients(whole)(*inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_backward_pass_holds_less_than_one_matrix_of_scores():
    length = 8192
    config = llama.LlamaConfig(32, 8, 8, 2, 1, 1, 8)
    shapes = llama.param_shapes(config, "float32"), jax.ShapeDtypeStruct((1, length + 1), "int32")
    backward = jax.jit(jax.grad(functools.partial(llama.next_token_loss, config)))
    assert backward.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < length**2


def test_the_fused_kernel_gets_a_length_that_it_takes_and_the_examples_bounds(monkeypatch):
    plain = jax.nn.dot_product_attention

    def cudnn(query, *rest, implementation, **options):
        assert (implementation, query.shape[1] % 2) == ("cudnn", 0)
        return plain(query, *rest, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", cudnn)
    inputs = np.random.default_rng(0).normal(size=(3, 1, 5, 2, 8)).astype(np.float32)
    causal = jax.jit(functools.partial(plain, is_causal=True))
    expected = np.concatenate([causal(*inputs[:, :, :2]), causal(*inputs[:, :, 2:])], axis=1)
    attended = jax.jit(attention.fused)(*inputs, np.array([[0, 1, 0, 1, 2]]))
    np.testing.assert_allclose(attended, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("platform", "capability", "dtype", "width", "fused"),
    [
        ("PJRT C API\ncuda 13000", "8.9", "bfloat16", 128, True),
        ("PJRT C API\ncuda 13000", "12.0", "bfloat16", 64, True),
        ("PJRT C API\ncuda 13000", "7.5", "bfloat16", 128, False),
        ("PJRT C API\ncuda 13000", "8.9", "float32", 128, False),
        ("PJRT C API\ncuda 13000", "8.9", "bfloat16", 100, False),
        ("PJRT C API\nrocm 60400", "gfx942", "bfloat16", 128, False),
    ],
)
def test_which_cards_have_a_fused_kernel(platform, capability, dtype, width, fused):
    client = types.SimpleNamespace(platform_version=platform)
    card = types.SimpleNamespace(client=client, compute_capability=capability)
    assert attention.has_fused_kernel(card, dtype, width) == fused


def test_a_repeated_tokens_gradient_is_summed_in_float32():
    tokens = np.array([[3] * 2048 + [0, 5]])
    slopes = np.random.default_rng(0).uniform(size=(*tokens.shape, 8)).astype(jnp.bfloat16)
    table = jnp.ones((6, 8), jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda table: jnp.sum(llama.embed(table, tokens) * slopes)))(table)
    expected = np.zeros(table.shape)
    np.add.at(expected, tokens, slopes.astype(float))
    np.testing.assert_allclose(np.asarray(gradient, float), expected, rtol=2**-8)


@pytest.mark.slow
def test_pretrained_logits_are_those_of_transformers():
    try:
        folder = weights.find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    except InputError:
        pytest.skip("the model cannot be downloaded")
    config = weights.load_config(folder)
    tokens = np.array([templates.load_tokenizer(folder)("The capital of France is")["input_ids"]])
    params = weights.load_params(folder, config, "float32")
    rows = llama.Rows(tokens, tokens, np.arange(5)[None])
    logits = jax.jit(llama.logits, static_argnums=0)(config, params, rows, np.arange(5))[0]
    # From `transformers` 5.27.1, in float32.
    assert logits.argmax(-1).tolist() == [198, 282, 260, 28, 7042]
    np.testing.assert_allclose(logits.max(-1), [23.201, 20.431, 11.346, 25.51, 15.965], atol=2e-3)
