"""GPT-2's loader reads tensors by the same rules as Llama's."""

import json

import chex
import numpy as np
import pytest
from safetensors.numpy import save_file

from examples import finetune_gpt2, pretrained
from examples.cli import InputError
from tests.examples.test_gpt2 import CONFIG, folder, options_for, random_weights  # noqa: F401


def load(place, weights):
    save_file(weights, place / "model.safetensors")
    return pretrained.load_params(place, pretrained.load_config(place))


def test_only_masks_and_a_tied_head_may_go_unread(folder):  # noqa: F811
    weights = random_weights()
    expected = load(folder, weights)
    weights |= {"lm_head.weight": weights.pop("wte.weight"), "h.0.attn.bias": np.ones(1)}
    chex.assert_trees_all_equal(load(folder, weights), expected)
    with pytest.raises(InputError, match=r"unread: lm_head\.weight"):
        load(folder, weights | {"wte.weight": -weights["lm_head.weight"]})
    with pytest.raises(InputError, match=r"unread: h\.0\.mlp\.c_fc\.SCB"):
        load(folder, weights | {"h.0.mlp.c_fc.SCB": np.ones(1)})


def test_a_tokenizer_that_outgrows_the_embedding_is_named(folder):  # noqa: F811
    (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": 5}))
    with pytest.raises(InputError, match="the tokenizer gives token 5"):
        finetune_gpt2.main(options_for(folder))
