"""What people do to AdamW's state: differentiate it, export it, move it, wrap it."""

import pickle
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import dosa_optax as dosa
from tests.support import abstract, gradient_stream, normal_tree, run, training_step

PARAMS = normal_tree({"w": (64, 64), "b": (64,)})
TX = dosa.scale_by_dosa("40%", promotion={"interval": 1})


@pytest.fixture(scope="module")
def trained():
    return run(TX, gradient_stream({"w": (64, 64), "b": (64,)}, 3))[1]


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"budget": "6%", "momentum": "rank1"}, 0.01),
        ({"budget": "20%", "momentum": "int4", "promotion": True}, 0.1),
    ],
    ids=["floats", "integers and a pool"],
)
def test_the_derivative_by_the_rate_agrees_with_finite_differences(options, tolerance):
    start, target, curvature = (normal_tree((64, 64), seed) for seed in range(3))

    def loss(w):
        return jnp.mean(jnp.exp(curvature) * (w - target) ** 2)

    @jax.jit
    @jax.value_and_grad
    def final(rate):
        tx = dosa.dosa(rate, **options)
        step = lambda carry, _: (training_step(tx)(*carry, jax.grad(loss)(carry[0])), None)  # noqa: E731
        return loss(jax.lax.scan(step, (start, tx.init(start)), length=30)[0][0])

    slope = float(final(0.011)[0] - final(0.009)[0]) / 0.002
    assert float(final(0.01)[1]) == pytest.approx(slope, rel=tolerance)


def test_an_exported_step_survives_serialisation(trained):
    data = jax.export.export(jax.jit(TX.update))(PARAMS, trained).serialize()
    _, state = jax.eval_shape(jax.export.deserialize(data).call, PARAMS, trained)
    assert jax.tree.structure(state) == jax.tree.structure(trained)


def test_flax_serialises_an_unpickled_state_whenever_it_is_imported(trained):
    code = (
        "import pickle, sys; state = pickle.load(sys.stdin.buffer); from flax import serialization;"
        "sys.stdout.buffer.write(serialization.to_bytes(state))"
    )
    data = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(trained))
    chex.assert_trees_all_equal(serialization.from_bytes(trained, data), trained)


def test_metrics_of_offloaded_and_of_batched_states(trained):
    expected = dosa.metrics(trained)
    assert expected["pages_used"] > 0
    host = jnp.zeros(()).sharding.with_memory_kind("pinned_host")
    offloaded = jax.device_put(trained, host)
    dosa.check_state(offloaded)
    chex.assert_trees_all_equal(dosa.metrics(offloaded), expected)
    batched = jax.tree.map(lambda x: jnp.stack([jnp.zeros_like(x), x]), trained)
    assert dosa.metrics(batched)["pages_used"].tolist() == [0, expected["pages_used"]]


def test_nnx_state_is_checked_against_its_optimizer():
    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    ours, other = (
        nnx.state(
            nnx.Optimizer(model, dosa.dosa(0.1, promotion={"seed": s}, budget=0.5), wrt=nnx.Param)
        )
        for s in (0, 1)
    )
    dosa.check_state(ours)
    with pytest.raises(ValueError, match="would be misread"):
        dosa.check_state(jax.tree.unflatten(jax.tree.structure(ours), jax.tree.leaves(other)))


INNER = dosa.dosa(0.1, budget="40%", promotion=True)
WRAPPERS = {
    "flatten": lambda: optax.flatten(INNER),
    "lookahead": lambda: optax.lookahead(INNER, 5, 0.5, reset_state=True),
    "conditionally_mask": lambda: optax.conditionally_mask(INNER, lambda step: step % 2 == 0),
    "conditionally_transform": lambda: optax.conditionally_transform(INNER, lambda step: step > 2),
    "named_chain": lambda: optax.named_chain(("dosa", INNER), ("ema", optax.ema(0.9))),
    "selective_transform": lambda: optax.selective_transform(
        INNER, freeze_mask={"w": False, "b": True}
    ),
    "mechanize": lambda: optax.contrib.mechanize(INNER),
    "sam": lambda: optax.contrib.sam(INNER, optax.chain(optax.contrib.normalize(), INNER)),
    "schedule_free": lambda: optax.contrib.schedule_free(dosa.dosa(0.1, b1=0.0), 0.1),
    "split_real_and_imaginary": lambda: optax.contrib.split_real_and_imaginary(INNER),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_keep_the_states_types_as_a_scan_needs(name):
    tx = WRAPPERS[name]()
    params = optax.LookaheadParams.init_synced(PARAMS) if name == "lookahead" else PARAMS
    state = jax.eval_shape(tx.init, params)
    _, after = jax.eval_shape(tx.update, PARAMS, state, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, state)


@pytest.mark.parametrize("budget", ["30%", "100%"])
def test_a_complex_tensor_trains_as_its_two_parts_do(budget):
    pairs = gradient_stream({"w": (64, 32, 2), "b": (64, 2)}, 3)
    grads = jax.tree.map(lambda x: np.complex64(x[..., 0] + 1j * x[..., 1]), pairs)
    tx = dosa.scale_by_dosa(budget, promotion=False)
    (*_, found), state = run(tx, grads)
    for name, expected in run(tx, pairs)[0][-1].items():
        assert found[name].dtype == jnp.complex64
        np.testing.assert_allclose(found[name], expected[..., 0] + 1j * expected[..., 1], atol=0.1)
    with pytest.raises(ValueError, match="gradient of 'b'"):
        jax.eval_shape(tx.update, abstract({"w": (64, 32, 2), "b": (64, 2)}), state)
