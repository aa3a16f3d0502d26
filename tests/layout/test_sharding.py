"""Many devices give one device's results, with the state sharded and nothing large gathered."""

import functools
import math
import os
import re
import socket
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import dosa_optax as dosa
from tests import reference
from tests.support import EVERY_OTHER_STEP, abstract, gradient_stream, run, stages_of, training_step

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")

SHAPES = {"up": (256, 512), "heads": (64, 8, 64), "bias": (512,)}
GRADS = gradient_stream(SHAPES, 4)
LAYOUTS = {
    "fsdp": ({"x": 8}, {"up": P("x"), "heads": P("x"), "bias": P("x")}),
    "tensor": ({"x": 8}, {"up": P(None, "x"), "heads": P(None, "x"), "bias": P()}),
    "both": ({"x": 2, "y": 4}, {"up": P("x", "y"), "heads": P("y", "x"), "bias": P("y")}),
}
BLEND = {"alpha": 0.5}


def make_mesh(sizes, kind=AxisType.Auto):
    devices = jax.devices()[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def put(tree, specs, mesh):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def optimizer(specs=None, **options):
    sharding = None if specs is None else dosa.Sharding(specs)
    options = {"promotion": EVERY_OTHER_STEP} | options
    return dosa.dosa(0.01, budget="25%", sharding=sharding, **options)


def train(tx, grads, step=None):
    step = step or jax.jit(training_step(tx))
    params, state = grads[0], tx.init(grads[0])
    for grad in grads:
        params, state = step(params, state, grad)
    return params, state


def assert_same_run(found, expected):
    (params, state), (expected_params, expected_state) = jax.device_get((found, expected))
    assert dosa.metrics(state)["promotions"] > 0
    np.testing.assert_array_equal(
        stages_of(state).select.ledger.pages, stages_of(expected_state).select.ledger.pages
    )
    # A sum's last bit may tip a rounding, and one level of momentum moves a weight by up to 0.0035.
    differences = optax.tree.sub(params, expected_params)
    assert sum(np.sum(np.abs(each) > 1e-3) for each in jax.tree.leaves(differences)) <= 2
    assert optax.tree.norm(differences) < 0.01


def largest_transfer(hlo):
    pattern = r"= (.*?) (?:all-gather|all-to-all|all-reduce|collective-permute)(?:-start)?\("
    shapes = [s for result in re.findall(pattern, hlo) for s in re.findall(r"\[([\d,]*)\]", result)]
    return max(math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)


def assert_replicas_agree(state):
    for leaf in jax.tree.leaves(state):
        if leaf.sharding.is_fully_replicated:
            assert all(np.array_equal(shard.data, leaf) for shard in leaf.addressable_shards)


@pytest.mark.parametrize(
    ("layout", "kind", "options"),
    [
        ("fsdp", AxisType.Auto, {}),
        ("fsdp", AxisType.Explicit, BLEND),
        pytest.param("tensor", AxisType.Auto, {"alpha": "per_tensor"}, marks=pytest.mark.slow),
        ("both", AxisType.Explicit, {}),
    ],
    ids=lambda value: str(getattr(value, "name", value))[:20],
)
def test_sharded_parameters(layout, kind, options):
    sizes, specs = LAYOUTS[layout]
    mesh, tx = make_mesh(sizes, kind), optimizer(specs, **options)
    grads = [put(grad, specs, mesh) for grad in GRADS]
    with jax.set_mesh(mesh):
        start = tx.init(grads[0])
        step = jax.jit(training_step(tx)).lower(grads[0], start, grads[0]).compile()
        params, state = train(tx, grads, step)
    assert_same_run((params, state), train(tx, GRADS))
    assert_replicas_agree(state)

    def same_shardings(tree, shardings):
        pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(shardings), strict=True)
        return all(leaf.sharding.is_equivalent_to(wanted, leaf.ndim) for leaf, wanted in pairs)

    assert same_shardings(params, jax.tree.map(lambda x: x.sharding, grads[0]))
    assert same_shardings(start, dosa.state_shardings(state, mesh))
    assert same_shardings(state, dosa.state_shardings(state, mesh))
    plan = dosa.plan(GRADS[0], tx)
    per_device = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(state))
    assert per_device <= 1.25 * plan.budget_bytes / 8 + plan.floor_bytes
    # Less than one device's part of the smallest matrix.
    assert largest_transfer(step.as_text()) < 64 * 8 * 64 / 8


@pytest.mark.parametrize(("devices", "rows"), [(4, 100), (3, 99)])
@pytest.mark.slow
def test_no_divisibility_beyond_what_jax_needs(devices, rows):
    mesh, specs = make_mesh({"x": devices}), {"w": P("x"), "whole": P()}
    grads, tx = gradient_stream({"w": (rows, 171), "whole": (47, 53)}, 4), optimizer(specs)
    assert_same_run(train(tx, [put(grad, specs, mesh) for grad in grads]), train(tx, grads))


@functools.cache
def unsharded_run():
    return jax.device_get(train(optimizer(), GRADS))


@pytest.mark.parametrize(("kind", "jit"), [(AxisType.Auto, True), (AxisType.Explicit, False)])
def test_sharded_parameters_work_without_specs(kind, jit):
    sizes, specs = LAYOUTS["tensor"]
    mesh, tx = make_mesh(sizes, kind), optimizer()
    grads = [put(grad, specs, mesh) for grad in GRADS]
    with jax.set_mesh(mesh):
        params, state = train(tx, grads, None if jit else training_step(tx))
    assert params["up"].sharding.is_equivalent_to(grads[0]["up"].sharding, 2)
    assert_same_run((params, state), unsharded_run())


@pytest.mark.parametrize("budget", [0.0, "25%", "100%"])
def test_an_explicit_mesh_keeps_the_states_types(budget):
    sizes, specs = LAYOUTS["both"]
    mesh = make_mesh(sizes, AxisType.Explicit)
    params, tx = put(GRADS[0], specs, mesh), dosa.dosa(0.1, budget=budget, promotion=True)
    with jax.set_mesh(mesh):
        state = jax.jit(tx.init)(params)
        updates, after = jax.eval_shape(tx.update, params, state, params)
    for before, leaf in zip(
        *map(jax.tree.leaves, ((params, state), (updates, after))), strict=True
    ):
        assert (leaf.shape, leaf.dtype) == (before.shape, before.dtype)
        assert leaf.sharding.spec == jax.typeof(before).sharding.spec


def noisy_copies(grad):
    """Eight gradients, one for each replica, whose mean is `grad`."""
    factors = np.array([0.5, 1.5] * 4, np.float32)
    return jax.tree.map(lambda g: np.stack([g * factor for factor in factors]), grad)


@pytest.mark.parametrize("engine", ["jit", "shard_map", "pmap"])
def test_data_parallel(engine):
    tx, mesh = optimizer(), make_mesh({"data": 8})
    params, state = GRADS[0], tx.init(GRADS[0])

    def local_step(params, state, grads):
        return training_step(tx)(params, state, jax.lax.pmean(grads, "data"))

    if engine == "pmap":
        step = jax.pmap(local_step, "data")
        params, state = jax.tree.map(lambda x: np.stack([x] * 8), (params, state))
    elif engine == "shard_map":
        squeezed = lambda p, s, g: local_step(p, s, jax.tree.map(lambda x: x[0], g))  # noqa: E731
        step = jax.jit(
            jax.shard_map(squeezed, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
        )
    else:
        step = jax.jit(
            lambda p, s, g: training_step(tx)(p, s, jax.tree.map(lambda x: x.mean(0), g))
        )
    if engine != "pmap":
        params, state = put((params, state), P(), mesh)
    for grad in GRADS:
        batch = noisy_copies(grad)
        params, state = step(
            params, state, batch if engine == "pmap" else put(batch, P("data"), mesh)
        )
    if engine == "pmap":
        params, state = jax.device_get((params, state))
        assert all((leaf == leaf[:1]).all() for leaf in jax.tree.leaves(state))
        params, state = jax.tree.map(lambda x: x[0], (params, state))
    else:
        assert_replicas_agree(state)
    assert_same_run((params, state), unsharded_run())


def test_state_saved_on_eight_devices_restores_on_four_and_one(tmp_path):
    sizes, specs = LAYOUTS["fsdp"]
    tx = optimizer(specs)
    step = jax.jit(training_step(tx))
    grads = [put(grad, specs, make_mesh(sizes)) for grad in GRADS]
    params, state = train(tx, grads[:3], step)
    expected = step(params, state, grads[3])
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(3, args=ocp.args.StandardSave(state))
        manager.wait_until_finished()
        for devices in (4, 1):
            mesh, shapes = make_mesh({"x": devices}), jax.eval_shape(tx.init, GRADS[0])
            template = jax.tree.map(
                lambda leaf, sharding: leaf.update(sharding=sharding),
                shapes,
                dosa.state_shardings(shapes, mesh),
            )
            restored = manager.restore(3, args=ocp.args.StandardRestore(template))
            dosa.check_state(restored)
            assert len(stages_of(restored).select.pool.sharding.device_set) == devices
            chex.assert_trees_all_equal(*jax.device_get((restored, state)))
            moved = put(jax.device_get(params), specs, mesh)
            assert_same_run(step(moved, restored, put(GRADS[3], specs, mesh)), expected)


def test_converting_and_rounding_keep_the_sharding():
    sizes, specs = LAYOUTS["tensor"]
    mesh, tx = make_mesh(sizes, AxisType.Explicit), optimizer(specs)
    with jax.set_mesh(mesh):
        params, state = train(optax.adamw(0.01), [put(grad, specs, mesh) for grad in GRADS])
        converted = dosa.convert(state, tx, params)
        halves = optax.tree.cast(params, jnp.bfloat16)
        rounded = jax.jit(dosa.apply_updates)(halves, params, jax.random.key(0))
    assert dosa.metrics(converted)["pages_used"] > 0
    assert stages_of(converted).select.pool.sharding.spec[1] == "x"
    assert rounded["up"].sharding.is_equivalent_to(params["up"].sharding, 2)


@pytest.mark.slow
def test_two_processes_agree():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "2"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.layout.distributed_worker", address, str(index)],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        reports = [worker.communicate(timeout=240)[0].partition("DOSA at")[2] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert reports[0] == reports[1]
    assert "exact v" in reports[0]


def test_stripes_follow_the_numpy_reference():
    grads, promotion = gradient_stream((128, 96), 5), {"score": lambda *_: 1.0, "tiers": ["v"]}
    tx = dosa.scale_by_dosa(
        "90%", momentum=None, promotion=promotion, sharding=dosa.Sharding(P("x", "y"))
    )
    updates, state = run(tx, grads)
    assert stages_of(state).select.pool.shape[1] % 8 == 0 < dosa.metrics(state)["pages_used"]
    expected = [reference.clip(d, 1.0) for d in reference.updates(grads, v_from=1)]
    np.testing.assert_allclose(updates, expected, atol=1e-4)


def test_state_follows_its_parameters_to_another_device():
    device = jax.devices()[3]
    state = optimizer().init(jax.device_put(GRADS[0], device))
    assert {each for leaf in jax.tree.leaves(state) for each in leaf.devices()} == {device}


def test_wrappers_buffers_follow_the_parameters():
    sizes, specs = LAYOUTS["both"]
    tx = optax.MultiSteps(optax.chain(optimizer(specs), optax.ema(0.9)), 2)
    shardings = dosa.state_shardings(jax.eval_shape(tx.init, GRADS[0]), make_mesh(sizes))
    for buffers in shardings.acc_grads, shardings.inner_opt_state[1].ema:
        assert buffers["up"].spec == P("x", "y")
        assert buffers["heads"].spec == P("y", "x", None)
    assert shardings.mini_step.is_fully_replicated


def test_more_devices_than_stripes_is_refused_with_the_cost():
    mesh, shapes = jax.sharding.AbstractMesh((256,), ("x",)), abstract((8192, 8192))
    state = jax.eval_shape(optimizer(P("x")).init, shapes)
    with pytest.raises(ValueError, match=r"MiB of DOSA's state would be replicated.*stripes=256"):
        dosa.state_shardings(state, mesh)
    tx = dosa.dosa(0.1, budget="10%", promotion=True, sharding=dosa.Sharding(P("x"), stripes=256))
    state = jax.eval_shape(tx.init, shapes)
    specs = (each.spec for each in jax.tree.leaves(dosa.state_shardings(state, mesh)))
    assert all(
        "x" in spec for spec, x in zip(specs, jax.tree.leaves(state), strict=True) if x.size > 2**20
    )


SHARD = 2048 * 2048 // 8
MIXED = {"a": P("x"), "b": P(("x", "y"), P.UNCONSTRAINED)}


@pytest.mark.parametrize(
    ("specs", "options", "fewer_than"),
    [
        ({"a": P("x", "y"), "b": P("y", "x")}, {"momentum": "rank2"}, SHARD),
        (MIXED, {"promotion": False}, SHARD),
        # Pages are read and written in whole passes. So a tensor that is sharded along other axes
        # than the pool exchanges its part of them along the odd one, which is "y".
        (MIXED, {}, 2 * SHARD + 1),
        ({"a": P("x", "y"), "b": P(None, "x")}, {"momentum": "rank2"}, 2 * SHARD + 1),
    ],
    ids=["a subspace", "mixed specs", "mixed specs and a pool", "a replicated axis"],
)
@pytest.mark.parametrize("path", ["cpu", "cuda"], indirect=True)
def test_nothing_the_size_of_a_shard_moves(specs, options, fewer_than, path):
    mesh, tx = make_mesh({"x": 4, "y": 2}), optimizer(specs, **options)
    params = {
        name: jax.ShapeDtypeStruct(
            (2048, 2048),
            "float32",
            sharding=NamedSharding(mesh, P(*(a for a in spec if a is not P.UNCONSTRAINED))),
        )
        for name, spec in specs.items()
    }
    state = jax.eval_shape(tx.init, params)
    state = jax.tree.map(
        lambda x, s: x.update(sharding=s), state, dosa.state_shardings(state, mesh)
    )
    with jax.set_mesh(mesh):
        hlo = jax.jit(training_step(tx)).lower(params, state, params).compile().as_text()
    assert largest_transfer(hlo) < fewer_than
