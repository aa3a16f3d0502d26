"""The step inside the backward pass, against the ordinary one."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import dosa_optax as dosa
from dosa_optax._backward import graph
from tests.backward.steps import (
    PARAMS,
    STACKED,
    TOKENS,
    block,
    in_parts,
    optimizer,
    ordinary,
    scanned,
    tied_loss,
    train,
    unrolled,
)
from tests.support import EVERY_OTHER_STEP, abstract, normal_tree, state_bytes


def assert_alike(ours, theirs):
    """A last bit in a sum can flip a rounding of momentum, so a few weights may differ."""
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-4)
    differences = jax.tree.leaves(optax.tree.sub(ours[1], theirs[1]))
    assert np.quantile(np.abs(np.concatenate(list(map(np.ravel, differences)))), 0.99) < 1e-5


ordinary_once = functools.cache(ordinary)


def compare(loss_fn, tx, params=PARAMS, **options):
    """The reasons that tensors step whole, and the last state."""
    step, state = dosa.value_and_step(loss_fn, tx, **options), tx.init(params)
    ours = train(step, params, state)
    assert_alike(ours, train(ordinary_once(loss_fn, tx), params, state))
    return {row.name: row.why for row in step.explain(params, state, TOKENS[0]).rows}, ours[2]


DECAYING = optimizer(weight_decay=0.5, mask={"embed": False, "layers": True})


@pytest.mark.parametrize("microbatches", [1, 4])
def test_a_scan_with_tied_weights_trains_as_the_ordinary_step_does(microbatches):
    why, state = compare(tied_loss, DECAYING, **in_parts(microbatches))
    assert why == {
        "embed": "no scan goes through its layers",
        "layers/b": "each layer has only a vector",
        "layers/w": None,
    }
    assert any(row.held and "layers/w" in row.candidate for row in dosa.report(state).rows)


def test_both_steps_leave_the_same_state():
    tx = optax.chain(
        dosa.scale_by_dosa("40%", momentum="int4", stacked=STACKED, promotion=EVERY_OTHER_STEP),
        optax.scale(-0.01),
    )
    _, params, state = train(ordinary_once(tied_loss, tx), PARAMS, tx.init(PARAMS))
    ours = jax.jit(dosa.value_and_step(tied_loss, tx))(params, state, TOKENS[0])[2]
    theirs = ordinary_once(tied_loss, tx)(params, state, TOKENS[0])[2]
    assert dosa.metrics(ours)["pages_used"] > 0
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        rtol = 0 if jnp.issubdtype(a.dtype, jnp.integer) else 1e-2
        assert np.isclose(np.float64(a), np.float64(b), rtol, atol=0).mean() > 0.99


SIMPLE = optimizer(0.0, momentum=None)


def twice(x, layers):
    return scanned(scanned(x, layers), layers)


@pytest.mark.parametrize(
    ("through", "microbatches", "why"),
    [
        (lambda x, layers: jax.lax.scan(jax.checkpoint(block), x, layers)[0], 1, None),
        (jax.jit(jax.checkpoint(scanned)), 2, None),
        (lambda x, layers: jax.lax.scan(block, x, layers, reverse=True)[0], 1, None),
        (twice, 2, None),
        (lambda x, layers: scanned(x, optax.tree.scale(2, layers)), 2, "no scan"),
        (lambda x, layers: scanned(x @ layers["w"][0], layers), 2, "outside"),
    ],
    ids=["remat", "jit and remat around", "reverse", "two scans", "scaled", "read before"],
)
def test_other_ways_to_scan(through, microbatches, why):
    loss = functools.partial(tied_loss, through=through)
    found = compare(loss, SIMPLE, **in_parts(microbatches))[0]["layers/w"]
    assert why in found if why else found is None


UNROLLED = functools.partial(tied_loss, through=unrolled), optimizer(stacked=None)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_an_unrolled_model(microbatches):
    params = normal_tree(
        {"embed": (48, 64), "layers": [{"w": (64, 64), "b": (64,)}] * 2}, scale=0.2
    )
    _, state = compare(*UNROLLED, params, **in_parts(microbatches))
    assert dosa.metrics(state)["promotions"] > 0


@pytest.mark.parametrize(
    ("tx", "why"),
    [
        (optax.adamw(0.01), None),
        (dosa.dosa(0.01, budget="100%", stacked=STACKED, nesterov=True), None),
        (optimizer("20%", anchor="8bit", momentum=None, pins=dosa.Pins(floor=True)), None),
        (
            optimizer(
                "7%", momentum="rank1", orthogonalize="layers/*", multiply_by_parameter_scale=True
            ),
            None,
        ),
        (optax.chain(optax.clip(0.01), SIMPLE, optax.ema(0.5)), None),
        (optax.chain(SIMPLE, optax.clip_by_block_rms(0.005)), "clip_by_block_rms mixes its layers"),
        (
            optimizer(alpha=0.5, sketch=dosa.Sketch(share=1), momentum=None),
            "sketch_moments mixes its layers",
        ),
        (
            optax.partition(
                {False: dosa.dosa(0.01, budget=0.0), True: optax.set_to_zero()}, STACKED
            ),
            "frozen",
        ),
    ],
    ids=[
        "adamw",
        "exact",
        "8bit",
        "orthogonalised subspace",
        "element-wise links",
        "a link over layers",
        "blend",
        "frozen",
    ],
)
def test_other_optimizers(tx, why):
    assert compare(tied_loss, tx)[0]["layers/w"] == why


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.chain(optax.clip_by_global_norm(1.0), SIMPLE), "clip_by_global_norm.*max_norm="),
        (optax.MultiSteps(SIMPLE, 2).gradient_transformation(), "MultiSteps.*microbatches="),
        (optax.apply_if_finite(SIMPLE, 3), "apply_if_finite"),
        (optax.contrib.prodigy(1.0), "prodigy"),
        (optimizer(alpha="global", sketch=dosa.Sketch(share=1), momentum=None), "rule for `alpha`"),
    ],
    ids=["clip", "MultiSteps", "apply_if_finite", "prodigy", "alpha"],
)
def test_a_transformation_that_couples_tensors_is_refused_by_name(tx, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(dosa.value_and_step(tied_loss, tx), PARAMS, tx.init(PARAMS), TOKENS[0])


def test_stacks_that_the_optimizer_cannot_take_by_layer_are_refused():
    def loss(stack, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, stack)[0].sum()

    stack, tx = abstract((64, 64, 64)), dosa.dosa(0.01, stacked=False)
    step, arguments = (
        dosa.value_and_step(loss, tx),
        (jax.eval_shape(tx.init, stack), abstract((64,))),
    )
    with pytest.raises(ValueError, match=r"whole gradients.*stacked=dosa\.find_stacked"):
        jax.eval_shape(step, stack, *arguments)
    assert "`stacked`" in step.explain(stack, *arguments).rows[0].why


def test_unknown_jaxprs_are_refused(monkeypatch):
    monkeypatch.setattr(graph, "_BODIES", ("renamed",))
    monkeypatch.setattr(graph, "require_known_jaxprs", graph.require_known_jaxprs.__wrapped__)
    with pytest.raises(RuntimeError, match=r"jaxprs of JAX.*Upgrade"):
        compare(tied_loss, SIMPLE)
    with pytest.raises(RuntimeError, match=r"jaxprs of JAX.*Upgrade"):
        dosa.unpacking(tied_loss)(dosa.pack(PARAMS), TOKENS[0])


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.Dense(64, dtype=jnp.float32)(x)), None


@pytest.mark.parametrize("axis", [0, 1])
def test_linen(axis):
    options = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}, "length": 3}
    model = nn.scan(nn.remat(Layer), **options)()
    params = model.init(jax.random.key(0), jnp.ones((1, 64)), None)

    def loss(params, tokens):
        return jnp.mean(model.apply(params, PARAMS["embed"][tokens], None)[0] ** 2)

    why, state = compare(loss, optimizer(stacked=dosa.Stacked(True, axis=axis)), params)
    assert why["params/Dense_0/kernel"] is None
    assert {row.candidate[-3:] for row in dosa.report(state).rows} == {"[0]", "[1]", "[2]"}


def test_nnx_with_aux():
    layers = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )
    graphdef, params = nnx.split(layers)

    def loss(params, tokens):
        forward = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), out_axes=nnx.Carry)
        x = forward(PARAMS["embed"][tokens], nnx.merge(graphdef, params))
        return jnp.mean(x**2), {"largest": x.max()}

    tx = dosa.dosa(0.01, budget=0.0, stacked=True)
    step, state = dosa.value_and_step(loss, tx, has_aux=True), tx.init(params)
    theirs = ordinary(loss, tx, has_aux=True)(params, state, TOKENS[0])
    chex.assert_trees_all_close(jax.jit(step)(params, state, TOKENS[0]), theirs, atol=1e-5)
    assert [row.by_layer for row in step.explain(params, state, TOKENS[0]).rows] == [False, True]


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_fsdp(kind):
    mesh, specs = jax.make_mesh((8,), ("d",), (kind,)), {"w": jax.P(None, "d"), "b": jax.P()}
    tx = optimizer(stacked=True, sharding=dosa.Sharding(specs))

    def loss(layers, tokens):
        x = jax.nn.one_hot(tokens, 64)
        gathered = functools.partial(jax.sharding.reshard, out_shardings=jax.P())
        whole = (
            gathered if mesh.explicit_axes and not jax.sharding.get_abstract_mesh().empty else None
        )
        return jnp.mean(
            jax.lax.scan(lambda x, w: block(x, whole(w) if whole else w), x, layers)[0] ** 2
        )

    expected = train(ordinary(loss, tx), PARAMS["layers"], tx.init(PARAMS["layers"]))
    with jax.set_mesh(mesh):
        params = jax.device_put(
            PARAMS["layers"], {k: NamedSharding(mesh, s) for k, s in specs.items()}
        )
        step = dosa.value_and_step(loss, tx, **in_parts(2), max_norm=1e9)
        found = train(step, params, tx.init(params))
        assert step.explain(params, found[2], TOKENS[0]).rows[1].by_layer
    assert_alike(jax.device_get(found), expected)
    assert found[1]["w"].sharding.is_equivalent_to(params["w"].sharding, 3)
    assert found[2][0][2].pool.addressable_data(0).size * 8 == found[2][0][2].pool.size


def test_bfloat16_is_rounded_as_stochastic_round_does():
    def loss(stack, scale):
        return jax.lax.scan(lambda x, w: (x + scale * jnp.sum(w, dtype="f4"), None), 0.0, stack)[0]

    stack, tx = jnp.ones((3, 64, 64), jnp.bfloat16), dosa.dosa(1e-3, budget=0.0, stacked=True)
    rounding, scales = optax.chain(tx, dosa.stochastic_round()), np.ones(20, np.float32)
    ours = train(dosa.value_and_step(loss, tx), stack, tx.init(stack), scales)[1]
    theirs = train(ordinary(loss, rounding), stack, rounding.init(stack), scales)[1]
    np.testing.assert_array_equal(ours, theirs)
    assert ours.mean(dtype="f4") == pytest.approx(0.98, abs=5e-4)
    nearest = dosa.value_and_step(loss, tx, stochastic_rounding=False)
    np.testing.assert_array_equal(train(nearest, stack, tx.init(stack), scales)[1], stack)


@pytest.mark.optimized
def test_the_peak_is_below_sgds_and_the_largest_budget_fits():
    params, x = abstract((16, 512, 512)), abstract((8, 512))

    def loss(stack, x):
        return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0] ** 2)

    peaks = dosa.peak_memory(
        loss, params, x, stacked=True, budget="10%", memory="28MiB", max_norm=1.0
    )
    weights = state_bytes(params)
    assert peaks.dosa[:3] == (weights, dosa.plan(params, stacked=True).total_bytes, weights // 16)
    # SGD holds the weights and their gradients.
    assert peaks.dosa.total < 2 * weights < 4 * weights <= peaks.adamw.total
    assert peaks.dosa.activations < 5 * peaks.dosa.gradients
    room = 28 * 2**20 - (peaks.dosa.total - peaks.dosa.state)
    assert 0.9 * room < dosa.plan(params, peaks.largest_budget, stacked=True).total_bytes <= room
    assert f"budget={peaks.largest_budget!r} fits 28.0 MiB" in str(peaks)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"`memory`.*24GiB"):
        dosa.peak_memory(tied_loss, PARAMS, TOKENS[0], memory=24)
    with pytest.raises(ValueError, match="`max_norm` must be in"):
        dosa.value_and_step(tied_loss, SIMPLE, max_norm=0)
    with pytest.raises(TypeError, match="loss function, then the optimizer"):
        dosa.value_and_step(SIMPLE, tied_loss)
    with pytest.raises(ValueError, match=r"`Stacked\.axis` is 2.*'embed'"):
        dosa.plan(PARAMS, stacked=dosa.Stacked(True, axis=2))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_dropout_effects_and_injected_rates(microbatches):
    seen, keys = [], jax.random.split(jax.random.key(0), 3)

    def with_dropout(x, layers):
        def layer(x, inputs):
            jax.debug.callback(seen.append, x)
            return block(x * jax.random.bernoulli(inputs[1], 0.8, (1, 1, 64)), inputs[0])

        return jax.lax.scan(layer, x, (layers, keys))[0]

    tx = optax.chain(
        optax.inject_hyperparams(dosa.dosa)(0.05, budget="0%", stacked="layers/*"),
        optax.scale_by_param_block_rms(),
    )
    loss = functools.partial(tied_loss, through=with_dropout)
    assert compare(loss, tx, **in_parts(microbatches))[0]["layers/w"] is None
    assert len(seen) == 3 * len(TOKENS) * (microbatches + 1)
