"""The matrices that `orthogonalize` selects."""

import ast
import re

import pytest

import dosa_optax as dosa
from tests.support import abstract


def model(names):
    """A name may end in a shape, as in `embed=1000x64`."""
    entries = (entry.partition("=") for entry in names.split())
    return abstract({k: tuple(map(int, (size or "64x64").split("x"))) for k, _, size in entries})


def test_biases_with_two_axes_are_passed_over():
    params = abstract({"layers": {"kernel": (4, 64, 32, 64), "bias": (4, 32, 64)}})
    plan = dosa.plan(params, stacked="layers/*", orthogonalize=["layers/*"])
    assert plan.orthogonalized == ("layers/kernel",)
    assert str(plan).count("orthogonalised") == 1


@pytest.mark.parametrize(
    ("hidden", "others"),
    [
        ("Dense_0/kernel Dense_9/kernel", "Dense_10/kernel"),
        ("Block_0/MultiHeadAttention_0/out/kernel Block_0/Dense_1/kernel", "Embed_0/embedding"),
        ("Block_0/Dense_1/kernel Dense_0/kernel", "Embed_0/embedding Dense_1/kernel"),
        (
            "model/layers/0/mlp/up_proj/kernel model/layers/0/self_attn/o_proj/kernel",
            "model/embed_tokens/embedding lm_head/kernel model/layers/0/self_attn/q_norm/weight",
        ),
        ("h/0/attn/c_attn/kernel", "wte/embedding wpe/weight h/0/attn/c_attn/bias"),
        ("encoder/layer/0/output/dense/kernel", "classifier/kernel embeddings/word/embedding"),
        ("model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight lm_head.weight"),
        # Haiku
        (
            "multi_head_attention/query/w multi_head_attention/linear/w linear/w linear_1/w",
            "embed/embeddings=1000x64 linear_2/w=64x1000",
        ),
        (
            "transformer/multi_head_attention/key/w transformer/multi_head_attention_1/key/w",
            "embed/embeddings=1000x64 positional_embeddings linear/w=64x1000",
        ),
        ("mlp/~/linear_0/w mlp/~/linear_1/w", "mlp/~/linear_2/w"),
        # Linen
        ("Block_0/Dense_0/kernel", "pos_emb Embed_0/embedding=1000x64 Dense_0/kernel=64x1000"),
        ("classifier/Dense_0/kernel classifier/Dense_1/kernel", "classifier/Dense_2/kernel"),
        ("MLP_0/Dense_0/kernel", "Embed_0/embedding=1000x64 MLP_0/Dense_1/kernel=64x10"),
        (
            "Decoder_0/Block_0/Dense_0/kernel Decoder_0/Block_1/Dense_0/kernel",
            "Embed_0/embedding=1000x64 Decoder_0/Dense_0/kernel=64x1000",
        ),
        ("Conv_0/kernel=3x3x64x64 Block_0/Conv_0/kernel=3x3x64x64", "Dense_0/kernel=64x10"),
        ("conv_init/kernel=7x7x3x64 Block_0/Conv_0/kernel=3x3x64x512", "Dense_0/kernel=512x10"),
        ("Conv_0/kernel=3x3x3x64 Block_0/Dense_0/kernel", "Conv_1/kernel=3x3x64x3"),
        # Equinox, whose linear layers have a bias
        ("layers/0/weight layers/2/weight", "layers/0/bias=64 layers/2/bias=64 layers/4/weight"),
    ],
)
def test_auto_picks_the_hidden_matrices(hidden, others):
    plan = dosa.plan(model(f"{hidden} {others}"), orthogonalize="auto")
    assert sorted(plan.orthogonalized) == sorted(model(hidden))


@pytest.mark.parametrize(
    ("hidden", "others", "doubt"),
    [
        (
            "layers/1/weight layers/3/weight",
            "layers/0/weight=1000x64 layers/1/bias=64 layers/3/bias=64 layers/5/weight=1000x64",
            "whether 'layers/0/weight' is an embedding",
        ),
        ("block/mlp/kernel", "encode/kernel decode/kernel", "which of .* is the output layer"),
    ],
)
def test_where_the_names_leave_doubt_it_refuses_with_a_mask_to_paste(hidden, others, doubt):
    params = model(f"{hidden} {others}")
    with pytest.raises(ValueError, match=doubt) as refusal:
        dosa.plan(params, orthogonalize="auto")
    mask = ast.literal_eval(re.search(r"orthogonalize=(\[.*?\]),", str(refusal.value))[1])
    assert sorted(dosa.plan(params, orthogonalize=mask).orthogonalized) == sorted(model(hidden))


def test_auto_never_picks_nothing_in_silence():
    with pytest.raises(ValueError, match="that it is a hidden one"):
        dosa.plan(model("embed/embedding head/kernel"), orthogonalize="auto")
