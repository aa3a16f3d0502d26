"""Compiled memory, fast paths against plain ones, and lowering for accelerators."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from benchmarks.harness import gpt
from tests.support import abstract, gradient_stream, run, stages_of, state_bytes, training_step

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="figures of XLA's CPU back end")
# The suite as a whole uses an older code generator, which compiles sooner.
AS_USERS = {"xla_cpu_use_fusion_emitters": True} if jax.__version__.startswith("0.10.") else {}
# These programs never run, and LLVM's effort changes no buffer.
AS_USERS |= {"xla_backend_optimization_level": 0}


def temporaries(tx, params):
    """Beyond the gradients, which all exist and may be overwritten, as after a backward pass."""

    def step(params, state, grads, flip):
        grads = jax.lax.cond(flip, *(partial(optax.tree.scale, k, grads) for k in (-1, 2)))
        return training_step(tx)(params, state, grads)

    step = jax.jit(step, donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params, False).compile(AS_USERS)
    return compiled.memory_analysis().temp_size_in_bytes - state_bytes(params)


@on_cpu
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("shapes", "options", "limit"),
    [
        ((4096, 4096), {"budget": None, "promotion": False}, 0.1),
        ((4096, 4096), {}, 0.3),
        ((4096, 4096), {"budget": 0.0}, 0.02),
        ((4096, 4096), {"budget": "100%"}, 0.01),
        ((4096, 4096), {"alpha": 0.75}, 0.5),
        ((8, 1024, 1024), {"stacked": True}, 0.3),
        ([(512, 1024)] * 25, {}, 0.3),
        ({"head": (256, 50257), "stack": (8, 3, 3, 256, 256)}, {}, 0.4),
    ],
    ids=["no pool", "one leaf", "floor", "full", "blend", "stack", "many leaves", "awkward shapes"],
)
def test_temporaries_are_a_fraction_of_the_model(shapes, options, limit):
    params = abstract(shapes)
    tx = dosa.dosa(1e-3, **{"budget": "10%", "promotion": True} | options)
    assert temporaries(tx, params) <= limit * state_bytes(params) / 4


@on_cpu
@pytest.mark.optimized
def test_gradients_that_are_not_donated_are_not_copied():
    params = abstract({"embed": (8191, 768), "up": (768, 3072), "down": (3072, 768)})
    tx = dosa.dosa(1e-3, budget="10%", promotion=True)
    state, step = jax.eval_shape(tx.init, params), jax.jit(training_step(tx), donate_argnums=(0, 1))
    used = step.lower(params, state, params).compile(AS_USERS).memory_analysis().temp_size_in_bytes
    assert used + state_bytes(state) <= 1.1 * state_bytes(params) / 4


@on_cpu
@pytest.mark.optimized
@pytest.mark.slow
def test_a_whole_step_peaks_at_sgd_plus_the_budget():
    config = gpt.GPTConfig(vocabulary=32768, context=64, width=512, depth=1, heads=4)
    params, tokens = gpt.param_shapes(config), jax.ShapeDtypeStruct((1, 65), jnp.int32)

    def peak(tx):
        def step(params, state, tokens):
            grads = jax.grad(gpt.next_token_loss, argnums=1)(config, params, tokens)
            return training_step(tx)(params, state, grads)

        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
            params, jax.eval_shape(tx.init, params), tokens
        )
        memory = lowered.compile(AS_USERS).memory_analysis()
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes

    allowed = 1.03 * (peak(optax.sgd(1e-3)) + dosa.plan(params, "10%").budget_bytes)
    assert peak(dosa.dosa(1e-3, budget="10%", promotion=True)) <= allowed
    assert peak(dosa.dosa(1e-3, budget="10%", alpha=0.75)) <= allowed


def test_the_program_is_flat_in_the_depth_of_a_stack():
    def operations(depth):
        tx, params = dosa.scale_by_dosa(stacked=True), abstract((depth, 1024, 1024))
        return (
            jax.jit(tx.update).lower(params, jax.eval_shape(tx.init, params)).as_text().count(" = ")
        )

    assert operations(160) < 1.02 * operations(16)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"alpha": 0.5, "widths": 640}, marks=pytest.mark.slow)],
    ids=["dense", "blend"],
)
def test_each_accelerators_path_gives_the_cpus_results(platform, options, monkeypatch):
    shapes = {"rows": (100, 64), "long": (3, 1111), "stack": (8, 40, 40), "kernel": (3, 3, 16, 32)}
    grads = gradient_stream(shapes, 8)
    tx = dosa.scale_by_dosa(
        "40%" if options else "25%",
        momentum="int4",
        stacked={key: key == "stack" for key in shapes},
        promotion=dosa.Promotion(interval=3),
        clipping_threshold=0.3,
        **options,
    )
    ours, our_state = run(tx, grads)
    monkeypatch.setattr(
        jax.lax, "platform_dependent", lambda default, **paths: paths.get(platform, default)()
    )
    jax.clear_caches()
    theirs, their_state = run(tx, grads)
    jax.clear_caches()
    found = dosa.metrics(our_state)
    assert found["v_share"] > 0.3
    np.testing.assert_array_equal(
        *(stages_of(each).select.ledger.pages for each in (our_state, their_state))
    )
    differences = np.concatenate(
        [np.ravel(x) for x in jax.tree.leaves(optax.tree.sub(ours, theirs))]
    )
    # A last bit in a sum can flip a rounding, by one level.
    assert np.quantile(np.abs(differences), 0.999) < 1e-5
    assert np.abs(differences).max() < 0.03
