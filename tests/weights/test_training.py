"""Packed weights in a training step."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import dosa_optax as dosa
from dosa_optax._weights.rounding import apply_at_step
from tests.backward.steps import (
    PARAMS,
    SHAPES,
    STACKED,
    TOKENS,
    in_parts,
    optimizer,
    scanned,
    tied_loss,
    train,
    unrolled,
)
from tests.support import abstract, normal_tree, rms, state_bytes

WEIGHTS = normal_tree(SHAPES | {"embed": (80, 64)}, scale=0.2)
PACKED = dosa.pack(WEIGHTS, 10)


def ordinary(loss_fn, tx, max_norm=None):
    """The step on the whole model unpacked, with the noise of `value_and_step`."""
    numbers = itertools.count()

    @jax.jit
    def step(packed, state, tokens, number):
        params = dosa.unpack(packed)
        loss, grads = jax.value_and_grad(loss_fn)(params, tokens)
        if max_norm:
            grads = optax.clip_by_global_norm(max_norm).update(grads, ())[0]
        updates, state = tx.update(grads, state, params)
        return loss, apply_at_step(packed, updates, number), state

    return lambda *arguments: step(*arguments, next(numbers))


def assert_alike(ours, theirs):
    """A last bit in a sum can flip a rounding, so a few weights may differ."""
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-3)
    for a, b in zip(*(jax.tree.leaves(dosa.unpack(x[1])) for x in (ours, theirs)), strict=True):
        assert np.isclose(a, b, atol=2e-4).mean() > 0.98


def chunked_loss(params, tokens):
    x = scanned(params["embed"][tokens[:, :-1]], params["layers"])
    return dosa.chunked_cross_entropy(x, params["embed"].T, tokens[:, 1:], chunk=32)


def layers_second(params, tokens):
    layers = params["layers"] | {"w": params["layers"]["w"].swapaxes(0, 1)}
    return tied_loss(params | {"layers": layers}, tokens)


@pytest.mark.parametrize(
    ("loss", "bits", "options"),
    [
        pytest.param(tied_loss, 8, {}, marks=pytest.mark.slow),
        (chunked_loss, 10, in_parts(2) | {"max_norm": 0.5}),
        pytest.param(jax.checkpoint(tied_loss), 12, {}, marks=pytest.mark.slow),
    ],
)
def test_a_stack_steps_a_layer_at_a_time_as_the_ordinary_step_would(loss, bits, options):
    tx, packed = optimizer(weight_decay=0.5), dosa.pack(WEIGHTS, bits)
    step, state = dosa.value_and_step(loss, tx, **options), tx.init(packed)
    ours = train(step, packed, state, TOKENS[:3])
    assert_alike(
        ours, train(ordinary(loss, tx, options.get("max_norm")), packed, state, TOKENS[:3])
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(ours[1], packed)
    by_layer = [row.name for row in step.explain(packed, state, TOKENS[0]).rows if row.by_layer]
    assert by_layer == ["layers/w"]


@pytest.mark.slow
def test_layers_may_lie_along_another_axis():
    layers = WEIGHTS["layers"] | {"w": WEIGHTS["layers"]["w"].swapaxes(0, 1)}
    packed, tx = dosa.pack(WEIGHTS | {"layers": layers}), optax.sgd(lambda _: 0.1)
    step, state = dosa.value_and_step(layers_second, tx), tx.init(packed)
    assert step.explain(packed, state, TOKENS[0]).rows[-1].by_layer
    assert_alike(
        *(train(each, packed, state, TOKENS[:1]) for each in (step, ordinary(layers_second, tx)))
    )


@pytest.mark.slow
def test_twelve_bits_follow_float32_in_a_hand_written_step():
    tx = dosa.dosa(3e-3, stacked=STACKED, weight_decay=0.1, mask="*/w", budget="100%")

    @jax.jit
    def by_hand(params, state, key):
        loss, grads = jax.value_and_grad(tied_loss)(dosa.unpack(params), TOKENS[0])
        updates, state = tx.update(grads, state, params)
        return loss, dosa.apply_updates(params, updates, key), state

    keys = jax.random.split(jax.random.key(0), 8)
    ours, plain = (train(by_hand, x, tx.init(x), keys) for x in (dosa.pack(WEIGHTS, 12), WEIGHTS))
    assert plain[0][-1] < plain[0][0] / 2
    np.testing.assert_allclose(ours[0], plain[0], rtol=0.02)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adagrad(0.05),
        pytest.param(optax.adamw(0.01, mu_dtype="bfloat16"), marks=pytest.mark.slow),
    ],
)
def test_another_librarys_state_is_made_for_the_weights(tx):
    step = jax.jit(dosa.value_and_step(tied_loss, tx))
    states = tx.init(PACKED), tx.init(WEIGHTS)
    ours, theirs = (train(step, PACKED, state, TOKENS[:2]) for state in states)
    chex.assert_trees_all_equal_structs(ours[2], states[1])
    assert_alike(ours, theirs)


@pytest.mark.parametrize("labels", ["a tree", pytest.param("a function", marks=pytest.mark.slow)])
def test_a_frozen_tensor_keeps_every_bit_and_is_never_rewritten(labels):
    def label(params):
        return jax.tree.map(lambda x: "frozen" if x.ndim == 3 else "free", params)

    groups = {"frozen": optax.set_to_zero(), "free": dosa.dosa(0.01)}
    tx = optax.partition(groups, label(WEIGHTS) if labels == "a tree" else label)
    step, state = dosa.value_and_step(tied_loss, optax.chain(tx, optax.scale(2))), tx.init(PACKED)
    state = state, optax.EmptyState()
    new = train(step, PACKED, state, TOKENS[:2])[1]
    chex.assert_trees_all_equal(new["layers"]["w"], PACKED["layers"]["w"])
    assert np.mean(new["embed"].codes != PACKED["embed"].codes) > 0.5
    text = jax.jit(step).lower(PACKED, state, TOKENS[0]).as_text()
    assert "80x64xi16" in text
    assert "64x64xi16" not in text


@pytest.mark.slow
def test_an_nnx_model_trains():
    graph, params = nnx.split(nnx.Linear(64, 64, rngs=nnx.Rngs(0)))
    tx, packed = dosa.dosa(0.01), jax.jit(dosa.pack)(params)
    step = dosa.value_and_step(lambda p, x: jnp.mean(nnx.merge(graph, p)(x) ** 2), tx)
    losses, new, _ = train(step, packed, tx.init(packed), [PARAMS["embed"]] * 8)
    assert losses[-1] < losses[0] / 2
    chex.assert_trees_all_equal_structs(new, packed)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_packed_weights_are_sharded_as_their_parameters_are(kind):
    def loss(params, x):
        return jnp.mean(jax.lax.map(lambda w: jnp.tanh(x @ w).sum(0), params["w"]) ** 2)

    weights, tx = normal_tree({"w": (2, 64, 256)}, scale=0.1), dosa.dosa(0.01, stacked=True)
    step, batches = dosa.value_and_step(loss, tx), [np.asarray(PARAMS["embed"])] * 2
    alone = train(step, dosa.pack(weights), tx.init(weights), batches)
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    sharding = NamedSharding(mesh, jax.P(None, None, "x"))
    with jax.set_mesh(mesh):
        packed = dosa.pack(jax.device_put(weights, sharding))
        ours = train(step, packed, tx.init(packed), batches)
        large = [x for x in jax.tree.leaves(ours[2]) if x.nbytes >= weights["w"].size / 2]
        assert large
        for x in jax.tree.leaves((packed, ours[1], dosa.unpack(packed), large)):
            assert x.sharding.is_equivalent_to(sharding, 3)
        few_groups = dosa.pack(jax.device_put(PARAMS["layers"]["w"], sharding))
        assert few_groups.scales.is_fully_replicated
        assert dosa.unpack(few_groups).sharding.is_equivalent_to(sharding, 3)
    assert_alike(jax.device_get(ours), alone)


def test_the_inspectors_describe_the_weights_and_not_their_arrays():
    tx = optimizer()
    assert dosa.plan(PACKED, stacked=STACKED) == dosa.plan(WEIGHTS, stacked=STACKED)
    assert dosa.report(tx.init(PACKED), PACKED) == dosa.report(tx.init(WEIGHTS), WEIGHTS)
    assert dosa.find_stacked(tied_loss, PACKED, TOKENS[0])["layers"]["w"] is True


def test_misuse_is_named():
    with pytest.raises(ValueError, match="without `stochastic_rounding`"):
        dosa.value_and_step(tied_loss, optax.sgd(1), stochastic_rounding=False)(PACKED, (), TOKENS)
    with pytest.raises(TypeError, match=r"gradient at dosa\.unpack"):
        dosa.apply_updates(PACKED, PACKED, jax.random.key(0))
    with pytest.raises(TypeError, match="cannot round packed"):
        dosa.stochastic_round().update(WEIGHTS, dosa.stochastic_round().init(PACKED), PACKED)


@pytest.mark.slow
@pytest.mark.optimized
def test_the_model_is_never_unpacked_whole():
    shapes = abstract({"embed": (64, 256), "layers": {"w": (48, 256, 256), "b": (48, 256)}})
    packed = jax.eval_shape(dosa.pack, shapes)
    peaks = dosa.peak_memory(tied_loss, packed, TOKENS[0][:1])
    assert peaks.dosa.weights == state_bytes(packed)
    assert peaks.dosa.gradients + peaks.dosa.activations < state_bytes(shapes) / 5
    assert peaks.adamw.weights == state_bytes(shapes)
    evaluate = jax.jit(dosa.unpacking(tied_loss)).lower(packed, TOKENS[0][:1]).compile()
    assert evaluate.memory_analysis().temp_size_in_bytes < state_bytes(shapes) / 10


def test_a_function_of_packed_weights_gives_what_it_gives_unpacked():
    def figures(params, tokens, scale):
        return {"loss": scale * chunked_loss(params, tokens), "row": params["embed"][3], "one": 1.0}

    expected = figures(dosa.unpack(PACKED), TOKENS[0], 2)
    ours = jax.jit(dosa.unpacking(figures))(PACKED, TOKENS[0], scale=2)
    chex.assert_trees_all_close(ours, expected, rtol=1e-5)


def test_unrolled_layers_are_unpacked_again_for_the_backward_pass():
    layers = [{"w": w, "b": b} for w, b in zip(*map(WEIGHTS["layers"].get, "wb"), strict=True)]
    packed, tx = dosa.pack(WEIGHTS | {"layers": layers}), optax.adam(0.01)
    loss = functools.partial(tied_loss, through=unrolled)
    step, state = dosa.value_and_step(loss, tx), tx.init(dosa.unpack(packed))
    assert_alike(*(train(each, packed, state, TOKENS[:2]) for each in (step, ordinary(loss, tx))))
    equations = jax.make_jaxpr(step)(packed, state, TOKENS[0]).eqns
    products = [x for x in equations if x.primitive.name == "dot_general"]
    weights = [x for each in products for x in each.invars if x.aval.shape == (64, 64)]
    assert len(set(weights)) == len(weights) == 2 * len(layers)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx",
    [
        optax.inject_hyperparams(dosa.dosa)(learning_rate=0.01, weight_decay=1.0),
        dosa.with_norms(dosa.dosa(0.05, multiply_by_parameter_scale=True, weight_decay=0.2)),
    ],
    ids=["injected", "norms"],
)
def test_wrappers_take_packed_weights_and_one_that_the_loss_ignores_decays(tx):
    packed = dosa.pack({"used": WEIGHTS["embed"], "ignored": WEIGHTS["embed"]})
    step = dosa.value_and_step(lambda params, _: jnp.mean(params["used"] ** 2), tx)
    losses, new, _ = train(step, packed, tx.init(packed), TOKENS[:3])
    assert losses[-1] < 0.9 * losses[0]
    assert rms(dosa.unpack(new["ignored"])) / rms(WEIGHTS["embed"]) == pytest.approx(0.97, 0.003)


def test_a_state_converts_beside_packed_weights():
    adamw = optax.adamw(0.01)
    _, old = adamw.update(WEIGHTS, adamw.init(WEIGHTS), WEIGHTS)
    chex.assert_trees_all_equal(*(dosa.convert(old, dosa.dosa(0.01), x) for x in (PACKED, WEIGHTS)))


@pytest.mark.parametrize("microbatches", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_weights_that_the_gradients_do_not_need_still_decay_under_clipping(microbatches):
    def loss(params, tokens):
        return jnp.mean(scanned(params["embed"][tokens], params["layers"]) ** 2)

    tx = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(lambda _: 0.1))
    step = dosa.value_and_step(loss, tx, max_norm=0.5, **in_parts(microbatches))
    steps, state = (step, ordinary(loss, tx, max_norm=0.5)), tx.init(WEIGHTS)
    assert_alike(*(train(each, PACKED, state, TOKENS[:2]) for each in steps))


def test_a_state_may_keep_weights_that_the_loss_does_not_read():
    tx = optax.GradientTransformation(
        lambda params: params, lambda grads, _, params: (grads, params)
    )
    step = dosa.value_and_step(lambda params: params["layers"]["b"].sum(), tx)
    chex.assert_trees_all_equal(jax.jit(step)(PACKED, WEIGHTS)[2], dosa.unpack(PACKED))
