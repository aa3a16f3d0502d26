"""Whatever the loss does, the step is the ordinary one, and `explain` says how it is taken."""

import functools
import os
import random

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from tests.backward.steps import in_parts
from tests.support import normal_tree

PARAMS = normal_tree({"w": (4, 4, 4), "v": (4, 4, 4), "bias": (4, 4), "head": (4, 4)}, scale=0.4)
X = normal_tree((4, 4), seed=1)
SEEDS = [
    pytest.param(seed, marks=() if seed < 3 else pytest.mark.slow)
    for seed in range(int(os.environ.get("DOSA_GENERATED_LOSSES", 16)))
]


def layer(x, w):
    return jnp.tanh(x @ w) + x / 2, None


def scan(x, stack, layer=layer, **options):
    return jax.lax.scan(layer, x, stack, **options)[0]


def pair(x, both):
    return layer(layer(x, both[0])[0], both[1])


def with_outputs(x, stack):
    x, outputs = jax.lax.scan(lambda x, w: (layer(x, w)[0], x * w.sum()), x, stack)
    return x + outputs.mean(0)


def with_a_ref(x, stack):
    ref = jax.new_ref(jnp.zeros(()))
    ref[...] += jax.lax.stop_gradient(x.mean())
    x = scan(x, stack)
    ref[...] += 1
    return x * ref[...]


def with_a_callback(x, w):
    jax.debug.callback(lambda _: None, x)
    return layer(x, w)


VIEWS = {
    "plain": lambda p: p["w"],
    "other": lambda p: p["v"],
    "cast": lambda p: p["w"].astype("complex64").real,
    "transposed": lambda p: p["w"].mT,
    "on axis 1": lambda p: p["w"].swapaxes(0, 1),
    "scaled": lambda p: 0.5 * p["v"],
    "summed": lambda p: p["w"] + p["v"],
    "biased": lambda p: p["w"] + p["bias"][:, None],
    "flipped": lambda p: p["w"][::-1],
    "sliced": lambda p: p["v"][:2],
    "broadcast": lambda p: jnp.broadcast_to(p["head"], (2, 4, 4)),
    "stopped": lambda p: jax.lax.stop_gradient(p["w"]),
}
SCANS = {
    "scan": scan,
    "reverse": functools.partial(scan, reverse=True),
    "unroll": functools.partial(scan, unroll=2),
    "remat inside": functools.partial(scan, layer=jax.checkpoint(layer)),
    "remat around": jax.checkpoint(scan),
    "jit": jax.jit(scan),
    "vmap": jax.vmap(scan, (0, None)),
    "nested": lambda x, s: scan(x, s.reshape(2, -1, 4, 4), lambda x, s: (scan(x, s), None)),
    "repeated": lambda x, s: scan(x, None, lambda x, _: (scan(x, s), None), length=2),
    "tied": lambda x, s: scan(x, (s, s.mT), pair),
    "cond": lambda x, s: jax.lax.cond(x.sum() > 0, scan, lambda x, s: x @ s[0], x, s),
    "no batch": lambda x, s: x @ scan(jnp.eye(4), s),
    "one layer": lambda x, s: layer(x, s[1])[0],
    "outputs": with_outputs,
    "ref": with_a_ref,
    "callback": functools.partial(scan, layer=with_a_callback),
}


def maml(loss, p, x):
    return loss(jax.tree.map(lambda w, g: w - 0.01 * g, p, jax.grad(loss)(p, x)), x)


OBJECTIVES = {
    "plain": lambda loss, p, x: loss(p, x),
    "decay": lambda loss, p, x: loss(p, x) + 0.1 * jnp.sum(p["w"] ** 2),
    "triplet": lambda loss, p, x: loss(p, x) + loss(p, x + 1) - loss(p, x / 2) / 2,
    "penalty": lambda loss, p, x: loss(p, x) + jnp.sum(jax.grad(loss, 1)(p, x) ** 2),
    "maml": maml,
}


def storing(measure):
    """A transformation that keeps a measure of each gradient in its state."""

    def update(grads, *_):
        return grads, jax.tree.map(measure, grads)

    return optax.GradientTransformation(lambda params: jax.tree.map(measure, params), update)


def norms(g):
    parts = jnp.linalg.norm(g), jnp.linalg.norm(g.ravel()), jnp.vdot(g, g), jnp.abs(g).max()
    return (
        *parts,
        g.min(),
        jnp.isfinite(g).all(),
        g.sum(range(1, g.ndim)),
        g.mean(range(g.ndim - 1)),
    )


SGD = optax.sgd(0.1, momentum=0.5)
OPTIMIZERS = {
    "sgd": SGD,
    "adamw": optax.adamw(0.1, eps=1.0, weight_decay=0.1),
    "norms": optax.chain(storing(norms), SGD),
    "block rms": optax.chain(SGD, optax.clip_by_block_rms(0.01)),
}


def loss_of(blocks, objective="plain"):
    def loss(p, x):
        for view, through in blocks:
            x = SCANS.get(through, through)(x, VIEWS[view](p))
        return jnp.mean(jnp.square(x @ p["head"]))

    return functools.partial(OBJECTIVES[objective], loss)


def compare(loss, tx=SGD, microbatches=1, max_norm=None):
    """Asserts that the step is the ordinary one, and returns how each tensor takes it."""

    def ordinary(params, state, x):
        parts = x.reshape(-1, microbatches, 4).swapaxes(0, 1)
        each = jax.lax.map(functools.partial(jax.value_and_grad(loss), params), parts)
        value, grads = jax.tree.map(lambda x: x.mean(0), each)
        if max_norm:
            grads = optax.clip_by_global_norm(max_norm).update(grads, ())[0]
        updates, state = tx.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    step = dosa.value_and_step(loss, tx, max_norm=max_norm, **in_parts(microbatches))
    state = tx.init(PARAMS)
    ours, theirs = (jax.jit(each)(PARAMS, state, X) for each in (step, ordinary))
    for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4 * max(np.abs(b).max(), 0.1))
    return {row.name: row for row in step.explain(PARAMS, state, X).rows}


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_losses(seed):
    rng = random.Random(seed)
    objective = rng.choice(["plain"] * 3 + [*OBJECTIVES])
    count = rng.randint(1, 3) if objective in ("plain", "decay") else 1
    # JAX has no second derivatives of a `Ref`.
    scans = [name for name in SCANS if name != "ref" or objective not in ("penalty", "maml")]
    blocks = [(rng.choice([*VIEWS]), rng.choice(scans)) for _ in range(count)]
    optimizer, microbatches = rng.choice([*OPTIMIZERS]), rng.randint(1, 2)
    max_norm = rng.choice([None, 0.01])
    if "ref" in [through for _, through in blocks]:
        # These two would reorder or repeat its uses, and are refused.
        microbatches, max_norm = 1, None
    print(blocks, objective, optimizer, microbatches, max_norm)
    compare(loss_of(blocks, objective), OPTIMIZERS[optimizer], microbatches, max_norm)


@pytest.mark.parametrize(
    ("through", "microbatches", "why"),
    [
        ("remat inside", 1, None),
        (jax.jit(jax.checkpoint(scan)), 2, None),
        ("reverse", 1, None),
        (lambda x, stack: scan(scan(x, stack), stack), 2, None),
        (lambda x, stack: scan(x, 2 * stack), 2, "no scan"),
        (lambda x, stack: scan(x @ stack[0], stack), 2, "outside"),
    ],
    ids=["remat", "jit and remat around", "reverse", "two scans", "scaled", "read before"],
)
def test_ways_to_scan(through, microbatches, why):
    found = compare(loss_of([("plain", through)]), microbatches=microbatches)["w"].why
    assert why in found if why else found is None


@pytest.mark.parametrize(
    ("blocks", "objective"),
    [
        ([("plain", "scan")], "triplet"),
        ([("cast", "scan")] * 2, "plain"),
        ([("on axis 1", "scan")] * 2, "plain"),
        ([("plain", "scan"), ("transposed", "scan")], "plain"),
        ([("plain", "scan")], "penalty"),
        ([("plain", "scan")], "maml"),
        ([("plain", "scan"), ("on axis 1", "scan"), ("summed", "one layer")], "decay"),
    ],
    ids=["triplet", "cast", "axis 1", "transposed", "penalty", "maml", "a term that is a gradient"],
)
def test_a_stack_that_several_scans_share_has_a_whole_gradient(blocks, objective):
    assert compare(loss_of(blocks, objective))["w"].whole


@pytest.mark.parametrize(
    ("tx", "why"),
    [
        (OPTIMIZERS["norms"], None),
        (optax.chain(storing(jnp.median), SGD), "storing reads all its layers at once"),
        (optax.chain(storing(lambda g: g.sum(0)), SGD), "storing reads all its layers at once"),
    ],
    ids=["sums and maxima", "median", "over the layers"],
)
def test_measures_of_a_gradient(tx, why):
    row = compare(loss_of([("plain", "scan")], "decay"), tx)["w"]
    assert (row.why, row.whole) == (why, why is not None)


def test_sums_and_maxima_hold_no_whole_gradient():
    stack, x = (jax.ShapeDtypeStruct(shape, "f4") for shape in [(32, 128, 128), (1, 128)])
    tx = optax.chain(storing(norms), optax.sgd(0.1))
    step = jax.jit(dosa.value_and_step(lambda s, x: scan(x, s).sum(), tx), donate_argnums=(0, 1))
    compiled = step.lower(stack, jax.eval_shape(tx.init, stack), x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * stack.size / 2


def test_a_loss_may_have_a_ref():
    assert compare(loss_of([("plain", "ref")]))["w"].by_layer


def test_a_ref_that_outlives_the_loss_sees_the_microbatches_in_order():
    ref = jax.new_ref(jnp.zeros(()))

    def loss(params, x):
        ref[...] = 2 * ref[...] + 1
        return scan(x, params["w"]).sum() + ref[...] * params["head"].sum()

    step = dosa.value_and_step(loss, optax.sgd(1.0), **in_parts(2))
    params = jax.jit(step)(PARAMS, step.tx.init(PARAMS), X)[1]
    np.testing.assert_allclose(params["head"], PARAMS["head"] - (1 + 3) / 2, rtol=1e-6)
    assert ref[...] == 3


def test_ordered_effects_of_the_backward_pass_keep_their_order_or_are_refused():
    seen = []

    @jax.custom_vjp
    def watched(x):
        return x

    def note(name, x):
        jax.debug.callback(lambda _: seen.append(name), x, ordered=True)
        return x

    watched.defvjp(lambda x: (note("f", x), None), lambda _, g: (note("b", g),))
    loss = loss_of([("plain", functools.partial(scan, layer=lambda x, w: layer(watched(x), w)))])
    with pytest.raises(ValueError, match=r"ordered callback.*one microbatch"):
        dosa.value_and_step(loss, SGD, **in_parts(2))(PARAMS, SGD.init(PARAMS), X)
    jax.block_until_ready(jax.jit(dosa.value_and_step(loss, SGD))(PARAMS, SGD.init(PARAMS), X))
    jax.effects_barrier()
    assert "".join(seen) == "ffffbbbb"


def test_callbacks_in_the_optimizer_are_kept():
    seen = []

    def update(grads, _):
        jax.debug.callback(seen.append, jnp.sqrt(sum(jnp.sum(g**2) for g in grads.values())))
        return grads

    tx = optax.chain(optax.stateless(update), SGD)
    assert compare(loss_of([("plain", "scan")]), tx)["w"].by_layer
    jax.effects_barrier()
    assert len(seen) == 2
    chex.assert_trees_all_close(*seen, rtol=1e-5)


def test_a_ref_in_the_optimizer_is_refused():
    def update(grads, _):
        ref = jax.new_ref(jnp.ones(()))
        ref[...] += 1
        return jax.tree.map(lambda g: g * ref[...], grads)

    with pytest.raises(ValueError, match=r"`tx` reads a `Ref`.*state instead"):
        compare(loss_of([("plain", "scan")]), optax.chain(optax.stateless(update), SGD))


def test_a_gradient_that_is_known_before_the_loss():
    @jax.custom_vjp
    def linear(w, x):
        return jnp.sum(w * x, dtype="f4")

    linear.defvjp(lambda w, x: (linear(w, x), x), lambda x, _: (x, None))
    step, ones = dosa.value_and_step(linear, optax.sgd(0.5)), np.ones((4, 4), jnp.bfloat16)
    assert (jax.jit(step)(ones, step.tx.init(ones), ones)[1] == 0.5).all()


def test_scans_stay_unrolled():
    step = dosa.value_and_step(loss_of([("transposed", "unroll")]), SGD)
    equations = jax.make_jaxpr(step)(PARAMS, SGD.init(PARAMS), X).eqns
    unrolls = [each.params["unroll"] for each in equations if each.primitive.name == "scan"]
    assert unrolls == [2, 2]


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
class TestMeshes:
    def test_an_inner_jit_keeps_its_shardings(self):
        mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
        columns = jax.NamedSharding(mesh, jax.P(None, "d"))

        def loss(stack, x):
            y = jax.jit(scan, out_shardings=columns)(x, stack)
            return y.sum(), y

        step, state = dosa.value_and_step(loss, SGD, has_aux=True), SGD.init(PARAMS["w"])
        assert jax.jit(step)(PARAMS["w"], state, X)[0][1].sharding.is_equivalent_to(columns, 2)
        assert step.explain(PARAMS["w"], state, X).rows[0].by_layer

    def test_an_explicit_mesh_with_weights_on_none_and_offloaded_inputs(self):
        expected = PARAMS["w"] - 0.05 * jax.grad(lambda stack: scan(X, stack).sum())(PARAMS["w"])
        step = dosa.value_and_step(lambda s, x: scan(x, s).sum(), SGD, **in_parts(2), offload=True)
        stack, state = jax.device_get((PARAMS["w"], SGD.init(PARAMS["w"])))
        with jax.set_mesh(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))):
            new = jax.jit(step)(stack, state, jax.device_put(X, jax.P()))[1]
        np.testing.assert_allclose(new, expected, atol=1e-5)

    def test_an_explicit_mesh_that_shards_the_layers(self):
        expected = PARAMS["w"] - 0.1 * jax.grad(lambda stack: scan(X, stack).sum())(PARAMS["w"])
        step = dosa.value_and_step(
            lambda s, x: scan(x, jax.sharding.reshard(s, jax.P())).sum(), SGD
        )
        with jax.set_mesh(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))):
            stack = jax.device_put(PARAMS["w"], jax.P("d"))
            arguments = stack, SGD.init(stack), np.asarray(X)
            np.testing.assert_allclose(jax.jit(step)(*arguments)[1], expected, atol=1e-5)
            assert "different devices" in step.explain(*arguments).rows[0].why


def test_a_model_that_holds_a_function_is_told_to_partition_it():
    model = {"w": PARAMS["w"], "activation": jax.nn.relu}
    with pytest.raises(TypeError, match=r"params\['activation'\].*eqx\.partition"):
        dosa.value_and_step(loss_of([]), SGD)(model, (), X)
