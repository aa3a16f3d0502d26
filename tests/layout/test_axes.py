"""Stacks, experts and kernels: which axes are a matrix's, marked or not."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dosa_optax as dosa
from tests import reference
from tests.moments.test_finish import muon
from tests.support import abstract, gradient_stream, normal_tree, run

EXPERTS = dosa.Stacked(True, axis=(0, 1))


def of_unequal_experts(shape, steps):
    sizes = np.float32(10.0 ** np.arange(6).reshape(2, 3, 1, 1))
    return [sizes * grad for grad in gradient_stream((2, 3, *shape), steps)]


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, (0, 1, 2, 3)),
        ({}, (0, 2, 1, 3)),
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
    # By its shape alone this would be two matrices of 40 by 40.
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
        {"momentum": "float32", "promotion": {"score": lambda *_: 1.0, "tiers": ["v16"]}},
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


@pytest.mark.parametrize(
    ("shape", "storage"),
    [
        ((12, 64, 256), "factored 12 of 64x256"),
        ((64, 12, 256), "factored 12 of 64x256"),
        ((4, 8, 64, 256), "factored 4x8 of 64x256"),
        ((32, 4096, 8), "factored 32 of 4096x8"),
        ((12, 256, 16, 16), "factored 12 of 256x256"),
        ((256, 16, 16), "factored 256x256"),
        ((768, 12, 64), "factored 12 of 768x64"),
        ((3, 3, 64, 128), "factored 576x128"),
        ((128, 64, 3, 3), "factored 128x576"),
        ((6, 3, 3, 64, 32), "factored 6 of 576x32"),
        ((3, 3, 3, 64), "factored 27x64"),
        ((4, 4, 64, 128), "factored 4x4 of 64x128"),
        ((1, 1, 768), "exact (vector)"),
    ],
)
def test_how_a_tensor_that_nobody_marked_is_read(shape, storage):
    assert dosa.plan(abstract(shape)).rows[0].storage == storage


@pytest.mark.parametrize("axis", [0, 1])
def test_an_unmarked_scan_steps_as_a_marked_one_does(axis):
    rng, shapes = np.random.default_rng(0), {"kernel": (6, 64, 256), "bias": (6, 256)}
    loudness = np.float32(10.0 ** rng.uniform(-2, 2, (6, 256)))
    grads = [
        {"kernel": g["kernel"] * loudness[:, None], "bias": g["bias"] * loudness}
        for g in gradient_stream(shapes, 3)
    ]
    grads = jax.tree.map(lambda x: np.moveaxis(x, 0, axis), grads)
    found, expected = (
        run(dosa.dosa(1.0, momentum="float32", stacked=each), grads)[0]
        for each in (None, dosa.Stacked("*", axis=axis))
    )
    chex.assert_trees_all_close(found, expected, atol=1e-5)
