"""What `peak_memory` counts, and what it advises."""

import functools
import importlib.metadata
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from tests.backward.steps import in_parts
from tests.support import abstract, state_bytes

PARAMS = abstract({"embed": (2000, 16), "layers": (16, 16, 16)})
TOKENS = abstract((2, 256), jnp.int32)
SGD = optax.sgd(0.1, momentum=0.9)


def decoder(params, tokens, *, wrap=jax.checkpoint, chunk=None):
    def layer(x, w):
        return jax.nn.dot_product_attention(*[(x @ w).reshape(-1, 256, 2, 8)] * 3).reshape(x.shape)

    x = params["embed"][tokens]
    x = jax.lax.scan(wrap(lambda x, w: (layer(x, w), None)), x, params["layers"])[0]
    if chunk:
        return dosa.chunked_cross_entropy(x, params["embed"].T, tokens, chunk=chunk)
    return optax.softmax_cross_entropy_with_integer_labels(x @ params["embed"].T, tokens).mean()


def sizes(peaks):
    return {buffer.name: buffer.nbytes for buffer in peaks.buffers}


def test_a_step_that_does_not_fit_names_its_largest_arrays():
    peaks = dosa.peak_memory(decoder, PARAMS, TOKENS, tx=SGD, memory="1MiB")
    assert peaks.dosa.state == state_bytes(PARAMS)
    assert peaks.fits is False
    assert list(sizes(peaks).items())[:3] == [
        ("logits", 4 * 512 * 2000),
        ("attention scores", 4 * 2 * 2 * 256 * 256),
        ("saved layer inputs", 4 * 16 * 512 * 16),
    ]
    assert "more than 1.0 MiB" in str(peaks)
    assert "logits, 3.9 MiB. Use dosa.chunked_cross_entropy" in str(peaks)
    with pytest.raises(ValueError, match=r"`largest_budget`.*in place of `tx`"):
        _ = peaks.largest_budget

    chunked = functools.partial(decoder, chunk=50)
    mended = dosa.peak_memory(chunked, PARAMS, TOKENS, tx=SGD, **in_parts(2), offload=True)
    assert mended.dosa.total < peaks.dosa.total - sizes(peaks)["logits"]
    assert (
        mended.host == sizes(peaks)["saved layer inputs"] == 2 * sizes(mended)["saved layer inputs"]
    )


def test_layers_without_a_checkpoint_and_whole_gradients_are_named():
    def loss(stack, x):
        layer = lambda x, w: (jnp.sin(jnp.tanh(x @ w)), None)  # noqa: E731
        return jax.lax.scan(layer, x, stack)[0].sum()

    tx = optax.chain(optax.clip_by_block_rms(1.0), optax.sgd(0.1))
    saved, *others = dosa.peak_memory(loss, PARAMS["layers"], abstract((16, 16)), tx=tx).buffers
    assert "jax.checkpoint" in saved.remedy
    assert "clip_by_block_rms mixes its layers" in {x.remedy[16:-1] for x in others}


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, lambda f: functools.partial(jax.lax.map, jax.jit(f))],
    ids=["plain", "jit", "jit in a scan"],
)
def test_what_the_loss_closes_over_is_counted_once(wrap):
    frozen = jnp.asarray(np.ones((1024, 1024), "f4"))
    through = wrap(lambda x: jnp.tanh(x @ frozen))
    peaks = dosa.peak_memory(lambda x: through(x).sum(), abstract((2, 1024)), tx=SGD)
    assert frozen.nbytes < peaks.dosa.weights < 1.01 * frozen.nbytes


def test_adamw_is_compiled_only_on_request():
    traces = []
    peaks = dosa.peak_memory(lambda w: traces.append(w) or w.sum(), abstract((8, 8)), tx=SGD)
    assert "AdamW" not in str(peaks)
    traces.clear()
    assert peaks.adamw.state == 2 * 256 + 4
    assert "AdamW" in str(peaks)
    assert len(traces) == 1


def test_options_are_for_the_optimizer_that_it_makes():
    def loss(stack, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, stack)[0].sum()

    arguments = loss, PARAMS["layers"], abstract((2, 16))
    assert dosa.peak_memory(*arguments, budget="100%").dosa.gradients == 4 * 16 * 16
    with pytest.raises(TypeError, match=r"`budget`.*leave `tx` out"):
        dosa.peak_memory(*arguments, tx=SGD, budget=0.0)


@pytest.mark.slow
@pytest.mark.skipif(
    not any("cuda" in x.name for x in importlib.metadata.entry_points(group="jax_plugins")),
    reason="needs the gpu-compiler extra",
)
def test_an_h100_needs_no_setting_and_holds_one_microbatchs_layer_inputs():
    code = """
import dosa_optax as dosa, jax, optax
def loss(stack, x):
    return jax.lax.scan(jax.checkpoint(lambda x, w: (x @ w, None)), x, stack)[0].sum()
for count in 2, 8:
    stack, x = (jax.ShapeDtypeStruct((n, 1024, 1024), "f4") for n in (64, count))
    options = {"tx": optax.sgd(0.1), "microbatches": count, "batch_argnums": 1, "weigh": "equally"}
    options["accelerator"] = "h100"
    print(dosa.peak_memory(loss, stack, x, **options).dosa.total / 2**20)
"""
    environment = {k: v for k, v in os.environ.items() if k not in ("JAX_PLATFORMS", "XLA_FLAGS")}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, timeout=300)
    few, many = map(float, printed.split())
    # One microbatch saves 256 MiB.
    assert 0 <= many - few < 128


@pytest.mark.slow
@pytest.mark.optimized
def test_the_peak_is_below_sgds_and_the_largest_budget_fits():
    params, x = abstract((16, 512, 512)), abstract((8, 512))

    def loss(stack, x):
        return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0] ** 2)

    def state(budget):
        return state_bytes(jax.eval_shape(dosa.dosa(0.1, budget=budget, **options).init, params))

    options = {"stacked": True, "promotion": True}
    peaks = dosa.peak_memory(loss, params, x, **options, budget="10%", memory="28MiB", max_norm=1.0)
    weights = state_bytes(params)
    assert peaks.dosa[:3] == (weights, state("10%"), weights // 16)
    # SGD holds the weights and their gradients.
    assert peaks.dosa.total < 2 * weights < 4 * weights <= peaks.adamw.total
    assert peaks.dosa.activations < 5 * peaks.dosa.gradients
    room = 28 * 2**20 - (peaks.dosa.total - peaks.dosa.state)
    assert 0.9 * room < state(peaks.largest_budget) <= room
    assert f"budget={peaks.largest_budget!r} fits 28.0 MiB" in str(peaks)


def test_a_memory_needs_its_unit():
    with pytest.raises(ValueError, match=r"`memory`.*24GiB"):
        dosa.peak_memory(decoder, PARAMS, TOKENS, memory=24)
