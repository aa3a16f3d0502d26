"""The step inside the backward pass, against the ordinary one."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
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
    tied_loss,
    train,
    unrolled,
    with_a_pool,
)
from tests.support import abstract, normal_tree


def assert_alike(ours, theirs):
    """A last bit in a sum can flip a rounding of momentum, so a few weights may differ."""
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-4)
    differences = jax.tree.leaves(optax.tree.sub(ours[1], theirs[1]))
    assert np.quantile(np.abs(np.concatenate(list(map(np.ravel, differences)))), 0.99) < 1e-5


slow = pytest.mark.slow
DECAYING = optimizer(weight_decay=0.5, mask={"embed": False, "layers": True})
SIMPLE = optax.sgd(0.02, momentum=0.9)
SKETCHED = {"budget": "25%", "momentum": None, "promotion": True, "sketch": dosa.Sketch(share=1)}
# Six steps are too few for the default score to promote anything.
AT_ONCE = dosa.Promotion(interval=2, score=lambda *_: 1.0)
ordinary_once = functools.cache(ordinary)


def compare(loss_fn, tx, params=PARAMS, **options):
    """The reasons that tensors step whole, and the last state."""
    step, state = dosa.value_and_step(loss_fn, tx, **options), tx.init(params)
    ours = train(step, params, state)
    assert_alike(ours, train(ordinary_once(loss_fn, tx), params, state))
    return {row.name: row.why for row in step.explain(params, state, TOKENS[0]).rows}, ours[2]


@pytest.mark.parametrize("microbatches", [pytest.param(1, marks=slow), 4])
def test_a_scan_with_tied_weights_trains_as_the_ordinary_step_does(microbatches):
    assert compare(tied_loss, DECAYING, **in_parts(microbatches))[0] == {
        "embed": "no scan goes through its layers",
        "layers/b": "each layer has only a vector",
        "layers/w": None,
    }


@pytest.mark.parametrize(
    "make", [lambda: DECAYING, pytest.param(with_a_pool, marks=slow)], ids=["default", "pool"]
)
def test_both_steps_leave_the_same_state(make):
    tx = make()
    _, params, state = train(ordinary_once(tied_loss, tx), PARAMS, tx.init(PARAMS))
    ours = jax.jit(dosa.value_and_step(tied_loss, tx))(params, state, TOKENS[0])[2]
    theirs = ordinary_once(tied_loss, tx)(params, state, TOKENS[0])[2]
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        rtol = 0 if jnp.issubdtype(a.dtype, jnp.integer) else 1e-2
        assert np.isclose(np.float64(a), np.float64(b), rtol, atol=0).mean() > 0.99


@slow
def test_each_layer_is_promoted_by_itself():
    why, state = compare(tied_loss, with_a_pool(promotion=AT_ONCE), **in_parts(2))
    assert why["layers/w"] is None
    assert any(row.held and "layers/w" in row.candidate for row in dosa.report(state).rows)


@pytest.mark.parametrize(
    ("tx", "microbatches"),
    [(SIMPLE, 2), pytest.param(with_a_pool(stacked=None, promotion=AT_ONCE), 1, marks=slow)],
    ids=["in parts", "pool"],
)
def test_an_unrolled_model(tx, microbatches):
    shapes = {"embed": (48, 64), "layers": [{"w": (64, 64), "b": (64,)}] * 2}
    loss, params = functools.partial(tied_loss, through=unrolled), normal_tree(shapes, scale=0.2)
    why, state = compare(loss, tx, params, **in_parts(microbatches))
    assert set(why.values()) == {"no scan goes through its layers"}
    assert tx is SIMPLE or dosa.metrics(state)["promotions"] > 0


@pytest.mark.parametrize(
    ("tx", "why"),
    [
        pytest.param(
            optax.chain(optax.clip(0.01), optax.adamw(0.01), optax.ema(0.5)),
            None,
            id="element-wise links",
        ),
        pytest.param(
            optax.chain(SIMPLE, optax.clip_by_block_rms(0.005)),
            "clip_by_block_rms mixes its layers",
            id="a link over layers",
        ),
        pytest.param(
            optax.partition({False: SIMPLE, True: optax.set_to_zero()}, STACKED),
            "frozen",
            id="frozen",
        ),
        pytest.param(optimizer(stacked=None), None, id="unmarked", marks=slow),
        pytest.param(optimizer(budget="100%", nesterov=True), None, id="exact", marks=slow),
        pytest.param(
            optimizer(budget="20%", anchor="8bit", momentum=None), None, id="8bit", marks=slow
        ),
        pytest.param(
            optimizer(momentum="rank1", orthogonalize="layers/*", multiply_by_parameter_scale=True),
            None,
            id="orthogonalised subspace",
            marks=slow,
        ),
        pytest.param(optimizer(alpha=0.5, **SKETCHED), "it is sketched", id="blend", marks=slow),
    ],
)
def test_other_optimizers(tx, why):
    found = compare(tied_loss, tx)[0]["layers/w"]
    assert why in found if why else found is None


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.chain(optax.clip_by_global_norm(1.0), SIMPLE), "clip_by_global_norm.*max_norm="),
        (optax.MultiSteps(SIMPLE, 2).gradient_transformation(), "MultiSteps.*microbatches="),
        (optax.apply_if_finite(SIMPLE, 3), "apply_if_finite"),
        (optax.contrib.prodigy(1.0), "prodigy"),
        (optimizer(alpha="global", **SKETCHED), "rule for `alpha`"),
    ],
    ids=["clip", "MultiSteps", "apply_if_finite", "prodigy", "alpha"],
)
def test_a_transformation_that_couples_tensors_is_refused_by_name(tx, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(dosa.value_and_step(tied_loss, tx), PARAMS, tx.init(PARAMS), TOKENS[0])


@pytest.mark.parametrize("stacked", [False, dosa.Stacked(True, axis=1)], ids=["unmarked", "axis"])
def test_stacks_that_the_optimizer_cannot_take_by_layer_are_refused(stacked):
    def loss(stack, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, stack)[0].sum()

    stack, tx = abstract((16, 8, 8)), dosa.dosa(0.01, stacked=stacked)
    step, arguments = (
        dosa.value_and_step(loss, tx),
        (jax.eval_shape(tx.init, stack), abstract((8,))),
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


@pytest.mark.parametrize("axis", [pytest.param(0, marks=slow), 1])
def test_linen(axis):
    options = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}, "length": 3}
    model = nn.scan(nn.remat(Layer), **options)()
    params = model.init(jax.random.key(0), jnp.ones((1, 64)), None)

    def loss(params, tokens):
        return jnp.mean(model.apply(params, PARAMS["embed"][tokens], None)[0] ** 2)

    why, _ = compare(loss, optimizer(stacked=dosa.Stacked(True, axis=axis)), params)
    assert why["params/Dense_0/kernel"] is None


@slow
@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_fsdp(kind):
    mesh, specs = jax.make_mesh((8,), ("d",), (kind,)), {"w": jax.P(None, "d"), "b": jax.P()}
    tx = with_a_pool(stacked=True, sharding=dosa.Sharding(specs))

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
    large = [x for x in jax.tree.leaves(found[2]) if x.nbytes >= 64 * 64]
    assert large
    assert all(x.addressable_data(0).size * 8 == x.size for x in large)


def test_bfloat16_is_rounded_as_stochastic_round_does():
    def loss(stack, scale):
        return jax.lax.scan(lambda x, w: (x + scale * jnp.sum(w, dtype="f4"), None), 0.0, stack)[0]

    stack, tx = jnp.ones((3, 64, 64), jnp.bfloat16), dosa.dosa(1e-3, stacked=True)
    rounding, scales = optax.chain(tx, dosa.stochastic_round()), np.ones(20, np.float32)
    # A GPU may otherwise skip a rounding to bfloat16 in one program and not in the other.
    jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    early, late = dosa.value_and_step(loss, tx), ordinary(loss, rounding)
    ours = train(jit(lambda *args: early(*args)), stack, tx.init(stack), scales)[1]
    theirs = train(jit(late), stack, rounding.init(stack), scales)[1]
    np.testing.assert_array_equal(ours, theirs)
    assert ours.mean(dtype="f4") == pytest.approx(0.98, abs=5e-4)
    nearest = dosa.value_and_step(loss, tx, stochastic_rounding=False)
    np.testing.assert_array_equal(train(nearest, stack, tx.init(stack), scales)[1], stack)


def test_bad_arguments():
    with pytest.raises(ValueError, match="`max_norm` must be in"):
        dosa.value_and_step(tied_loss, SIMPLE, max_norm=0)
    with pytest.raises(TypeError, match="loss function, then the optimizer"):
        dosa.value_and_step(SIMPLE, tied_loss)
    with pytest.raises(ValueError, match=r"`Stacked\.axis` is 2.*'embed'"):
        dosa.plan(PARAMS, stacked=dosa.Stacked(True, axis=2))


@slow
@pytest.mark.parametrize("microbatches", [1, 2])
def test_dropout_effects_and_injected_rates(microbatches):
    seen, keys = [], jax.random.split(jax.random.key(0), 3)

    def with_dropout(x, layers):
        def layer(x, inputs):
            jax.debug.callback(seen.append, x)
            return block(x * jax.random.bernoulli(inputs[1], 0.8, (1, 1, 64)), inputs[0])

        return jax.lax.scan(layer, x, (layers, keys))[0]

    tx = optax.chain(
        optax.inject_hyperparams(dosa.dosa)(0.05, stacked="layers/*"),
        optax.scale_by_param_block_rms(),
    )
    loss = functools.partial(tied_loss, through=with_dropout)
    assert compare(loss, tx, **in_parts(microbatches))[0]["layers/w"] is None
    assert len(seen) == 3 * len(TOKENS) * (microbatches + 1)
