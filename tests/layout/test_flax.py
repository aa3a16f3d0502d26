"""Linen and NNX, with and without partitioning metadata."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import dosa_optax as dosa
from tests.support import EVERY_OTHER_STEP, normal_tree, state_bytes

INPUTS, TARGETS = normal_tree((32, 256)), normal_tree((32, 512), seed=1)
needs_devices = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")


def optimizer(**options):
    return dosa.dosa(3e-3, **{"budget": "20%", "promotion": EVERY_OTHER_STEP} | options)


def error(outputs):
    return jnp.mean((outputs - np.asarray(TARGETS)[:, : outputs.shape[1]]) ** 2)


def fit_linen(state, steps=12):
    @jax.jit
    def step(state):
        loss = lambda params: error(state.apply_fn({"params": params}, np.asarray(INPUTS)))  # noqa: E731
        value, grads = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads), value

    losses = []
    for _ in range(steps):
        state, loss = step(state)
        losses.append(float(loss))
    assert losses[-1] < 0.8 * losses[0]
    return state


def fit_nnx(model, trainer, wrt=nnx.Param):
    @nnx.jit
    def step(model, trainer):
        loss = lambda model: error(model(np.asarray(INPUTS)))  # noqa: E731
        value, grads = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, wrt))(model)
        trainer.update(model, grads)
        return value

    losses = [float(step(model, trainer)) for _ in range(12)]
    assert losses[-1] < 0.9 * losses[0]


def linen_state(model, tx):
    params = model.init(jax.random.key(0), np.asarray(INPUTS))["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=tx)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.Dense(256)(x)), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        layers = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return layers(name="layers")(x, None)[0]


@pytest.mark.parametrize("stacked", [{"layers": True}, None], ids=["marked", "unmarked"])
def test_scanned_layers_train_and_serialise(stacked):
    start = linen_state(Scanned(), optimizer(stacked=stacked))
    state = fit_linen(start)
    assert state_bytes(state.opt_state) <= 0.2 * 2 * state_bytes(state.params)
    assert "kernel[2]" in str(dosa.report(state).rows)
    restored = serialization.from_bytes(start, serialization.to_bytes(state))
    chex.assert_trees_all_equal(restored.opt_state, state.opt_state)


def eight_devices():
    return jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))


def assert_large_state_is_sharded(state):
    large = [leaf for leaf in jax.tree.leaves(state) if leaf.nbytes > 2**15]
    assert large
    assert all(leaf.addressable_shards[0].data.size * 8 == leaf.size for leaf in large)


@needs_devices
@pytest.mark.parametrize("budget", ["20%", "100%"])
def test_partitioned_linen(budget):
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "x"))
    with jax.set_mesh(eight_devices()) as _:
        state = linen_state(nn.Dense(512, kernel_init=init), optimizer(budget=budget))
        params = jax.tree.map(
            jax.device_put, nn.unbox(state.params), nn.get_partition_spec(state.params)
        )
        state = fit_linen(state.replace(params=nn.meta.replace_boxed(state.params, params)))
    assert state.params["kernel"].value.sharding.spec == jax.P(None, "x")
    assert_large_state_is_sharded(state.opt_state)


@needs_devices
@pytest.mark.parametrize("budget", ["20%", "100%"])
def test_partitioned_nnx(budget):
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "x"))
    with jax.set_mesh(eight_devices()):
        model = nnx.Linear(256, 512, kernel_init=init, rngs=nnx.Rngs(0))
        trainer = nnx.Optimizer(model, optimizer(budget=budget), wrt=nnx.Param)
        fit_nnx(model, trainer)
    assert model.kernel[...].sharding.spec == jax.P(None, "x")
    assert_large_state_is_sharded(trainer.opt_state)


def test_partition_inside_nnx_has_the_layout_of_bare_parameters():
    model = nnx.Linear(256, 512, rngs=nnx.Rngs(0))
    inner = optimizer(
        alpha=0.5, pins=dosa.Pins(exact=lambda p: jax.tree.map(lambda x: x.ndim == 1, p))
    )
    labels = lambda tree: jax.tree.map(lambda x: "all", tree)  # noqa: E731
    trainer = nnx.Optimizer(model, optax.partition({"all": inner}, labels), wrt=nnx.Param)
    fit_nnx(model, trainer)
    bare = inner.init({"bias": model.bias[...], "kernel": model.kernel[...]})

    def headers(state):
        return [leaf.tolist() for leaf in jax.tree.leaves(state) if leaf.dtype == jnp.uint8]

    assert headers(trainer.opt_state) == headers(bare) != []
    dosa.check_state(trainer.opt_state)
    assert "kernel" in dosa.report(trainer.opt_state)
    assert dosa.metrics(trainer.opt_state)["promotions"] > 0


def test_lora_pays_only_for_its_adapters():
    model = nnx.LoRALinear(256, 512, lora_rank=16, rngs=nnx.Rngs(0))
    frozen = np.asarray(model.kernel[...])
    trainer = nnx.Optimizer(model, optimizer(budget="30%"), wrt=nnx.LoRAParam)
    fit_nnx(model, trainer, wrt=nnx.LoRAParam)
    np.testing.assert_array_equal(model.kernel[...], frozen)
    assert state_bytes(trainer.opt_state) <= 0.3 * 8 * 16 * (256 + 512)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_the_usual_recipes_shard_the_state_unaided(library):
    mesh = jax.make_mesh((8,), ("d",), (jax.sharding.AxisType.Auto,))
    tx = dosa.dosa(1e-3, budget="25%", promotion=True)

    def linen():
        dense = nn.Dense(2048, kernel_init=nn.with_partitioning(nn.initializers.zeros, ("d", None)))
        return tx.init(dense.init(jax.random.key(0), jnp.ones((1, 1024))))

    def with_nnx():
        init = nnx.with_partitioning(nnx.initializers.zeros, ("d", None))
        model = nnx.Linear(1024, 2048, kernel_init=init, rngs=nnx.Rngs(0))
        return nnx.state(nnx.Optimizer(model, tx, wrt=nnx.Param))

    with jax.set_mesh(mesh):
        init = linen if library == "linen" else with_nnx
        recipe = nn.get_sharding if library == "linen" else nnx.get_named_sharding
        state = jax.jit(init, out_shardings=recipe(jax.eval_shape(init), mesh))()
    leaves = jax.tree.leaves(state)
    on_one = sum(leaf.addressable_data(0).nbytes for leaf in leaves)
    assert on_one < 1.25 / 8 * sum(leaf.nbytes for leaf in leaves)
