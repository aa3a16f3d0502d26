"""Experts, named kernel axes, and the matrices that `orthogonalize` selects."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dosa_optax as dosa
from tests import reference
from tests.stages.test_finish import muon
from tests.support import abstract, gradient_stream, normal_tree, run

EXPERTS = dosa.Stacked(True, axis=(0, 1))


def of_unequal_experts(shape, steps):
    sizes = np.float32(10.0 ** np.arange(6).reshape(2, 3, 1, 1))
    return [sizes * grad for grad in gradient_stream((2, 3, *shape), steps)]


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({"stacked": EXPERTS}, (0, 1, 2, 3)),
        ({"stacked": dosa.Stacked(True, axis=(2, 0))}, (1, 2, 0, 3)),
        ({"kernel_axes": {"*": (0, -1)}}, (2, 0, 1, 3)),
        ({"kernel_axes": {"*": ([3], [1])}, "stacked": dosa.Stacked(True, axis=2)}, (1, 2, 0, 3)),
    ],
)
def test_each_expert_has_its_own_anchor_and_clip(options, order):
    grads = of_unequal_experts((48, 32), 4)
    found, _ = run(dosa.scale_by_dosa(0.0, **options), [g.transpose(order) for g in grads])
    for index in np.ndindex(2, 3):
        *_, last = reference.updates([grad[index] for grad in grads])
        own = np.transpose(found[-1], np.argsort(order))[index]
        np.testing.assert_allclose(own, reference.clip(last, 1.0), atol=1e-4)


def test_a_kernels_sides_may_be_named():
    # By its shape alone this would be 80 by 40, with the heads among the inputs.
    grads, options = gradient_stream((40, 2, 40), 1), {"kernel_axes": {"*": ((0, 2), 1)}}
    assert dosa.plan(grads[0], **options).rows[0].storage == "factored 1600x2"
    (found,), _ = run(dosa.scale_by_dosa("100%", orthogonalize=True, **options), grads)
    expected = muon(np.sign(grads[0]).transpose(0, 2, 1).reshape(1600, 2))
    np.testing.assert_allclose(found.transpose(0, 2, 1).reshape(1600, 2), expected, atol=1e-3)


def test_each_expert_is_orthogonalised_alone():
    grads = of_unequal_experts((48, 32), 1)
    (found,), _ = run(dosa.scale_by_dosa("100%", orthogonalize=True, stacked=EXPERTS), grads)
    for index in np.ndindex(2, 3):
        np.testing.assert_allclose(found[index], muon(np.sign(grads[0][index])), atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": "rank2", "promotion": False},
        {"momentum": "bfloat16", "promotion": {"score": lambda *_: 1.0, "tiers": ["v"]}},
        {"momentum": None, "promotion": False, "alpha": 0.0, "widths": 960, "anchor": "rank2"},
    ],
    ids=["subspace", "pool", "blend"],
)
def test_experts_step_as_so_many_layers_do(options):
    grads = of_unequal_experts((64, 64), 4)
    found, state = run(dosa.scale_by_dosa("99%", stacked=EXPERTS, **options), grads)
    flat = [grad.reshape(6, 64, 64) for grad in grads]
    expected, _ = run(dosa.scale_by_dosa("99%", stacked=True, **options), flat)
    assert dosa.metrics(state)["v_share"] == bool(options["promotion"])
    np.testing.assert_allclose(found[-1].reshape(6, 64, 64), expected[-1], atol=1e-2)


def test_scanned_experts_step_a_layer_at_a_time():
    def loss(params, x):
        def layer(x, w):
            return x + jnp.tanh(jnp.einsum("bi,eio->bo", x, w) / 8), None

        return jnp.mean(jax.lax.scan(layer, x, params["experts"])[0] ** 2)

    params, x = normal_tree({"experts": (2, 3, 64, 64)}), normal_tree((8, 64), 1)
    tx = dosa.dosa(0.1, stacked=dosa.find_stacked(loss, params, x), kernel_axes={"*": (-2, -1)})
    step, state = dosa.value_and_step(loss, tx), tx.init(params)
    assert step.explain(params, state, x).rows[0].by_layer
    updates, _ = jax.jit(tx.update)(jax.grad(loss)(params, x), state, params)
    moved = jax.jit(step)(params, state, x)[1]["experts"] - params["experts"]
    assert np.mean(np.abs(moved - updates["experts"]) > 1e-5) < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_axes": (0, 1)}, "must map patterns"),
        ({"kernel_axes": {"w": 1}}, "a pair"),
        ({"kernel_axes": {"v": (0, 1)}}, "matches no parameter"),
        ({"kernel_axes": {"w": (1, 3)}}, "has shape"),
        ({"kernel_axes": {"w": (0, 1)}, "stacked": True}, "twice"),
    ],
)
def test_bad_axes(options, message):
    with pytest.raises((TypeError, ValueError), match=f"(?=.*kernel_axes).*{message}"):
        dosa.plan(abstract({"w": (4, 64, 64)}), **options)


@pytest.mark.parametrize("budget", [0.0, "3%", "10%"])
def test_the_longest_side(budget):
    longest = abstract((2**30, 64))
    tx = dosa.scale_by_dosa(budget)
    assert jax.eval_shape(tx.update, longest, jax.eval_shape(tx.init, longest))[0] == longest
    with pytest.raises(ValueError, match=r"at most 1,073,741,824 rows.*Split it"):
        jax.eval_shape(tx.init, abstract((3 * 10**9, 64)))


def test_biases_with_two_axes_are_passed_over():
    params = abstract({"layers": {"kernel": (4, 64, 32, 64), "bias": (4, 32, 64)}})
    plan = dosa.plan(params, stacked="layers/*", orthogonalize=["layers/*"])
    assert plan.orthogonalized == ("layers/kernel",)
    assert str(plan).count("orthogonalised") == 1


@pytest.mark.parametrize(
    ("hidden", "others"),
    [
        ("Dense_0/kernel Dense_9/kernel", "Dense_10/kernel"),
        ("Block_0/MultiHeadAttention_0/out/kernel Block_0/Dense_1/kernel", "Embed_0/embedding"),
        ("Block_0/Dense_1/kernel Dense_0/kernel", "Embed_0/embedding Dense_1/kernel"),
        (
            "model/layers/0/mlp/up_proj/kernel model/layers/0/self_attn/o_proj/kernel",
            "model/embed_tokens/embedding lm_head/kernel model/layers/0/self_attn/q_norm/weight",
        ),
        ("h/0/attn/c_attn/kernel", "wte/embedding wpe/weight h/0/attn/c_attn/bias"),
        ("encoder/layer/0/output/dense/kernel", "classifier/kernel embeddings/word/embedding"),
        ("model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight lm_head.weight"),
    ],
)
def test_auto_picks_the_hidden_matrices(hidden, others):
    params = abstract(dict.fromkeys(f"{hidden} {others}".split(), (64, 64)))
    assert sorted(dosa.plan(params, orthogonalize="auto").orthogonalized) == sorted(hidden.split())
