"""Orthogonalisation and parameter scaling, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from dosa_optax._moments import finish
from tests import reference
from tests.support import abstract, gradient_stream, moments, normal_tree, rms, run, state_bytes

pytestmark = pytest.mark.usefixtures("strict_ranks")


def muon(x):
    """Each quintic acts on each singular value alone."""
    u, s, vt = np.linalg.svd(np.float64(x), full_matrices=False)
    s /= np.linalg.norm(s, 8)
    for a, b, c in finish._QUINTICS:
        s = a * s + b * s**3 + c * s**5
    return 0.17 * max(x.shape) ** 0.5 * (u * s) @ vt


def test_every_kind_of_kernel_is_orthogonalised_as_its_matrix():
    matrices = {"attention": (1, 48, 64), "conv": (1, 72, 16), "stack": (3, 40, 32)}
    hidden = {"attention": (48, 4, 16), "conv": (3, 3, 8, 16), "stack": (3, 40, 32), "bias": (9,)}
    grads = gradient_stream({"hidden": hidden, "head": (40, 40)}, 3)
    options = {"budget": "100%", "stacked": "*/stack"}
    found = run(dosa.scale_by_dosa(orthogonalize="hidden/*", **options), grads)[0][-1]
    ahead, plain = (run(optax.scale_by_adam(nesterov=n), grads)[0][-1] for n in (True, False))
    for name, shape in matrices.items():
        expected = list(map(muon, ahead["hidden"][name].reshape(shape)))
        np.testing.assert_allclose(found["hidden"][name].reshape(shape), expected, atol=1e-3)
    np.testing.assert_allclose(found["head"], plain["head"], atol=1e-4)
    np.testing.assert_allclose(found["hidden"]["bias"], plain["hidden"]["bias"], atol=1e-4)


@pytest.mark.parametrize(("momentum", "least"), [("float32", 0.9999), ("int4", 0.9)])
def test_compressed_momentum_is_orthogonalised(momentum, least):
    grads = gradient_stream((128, 64), 30)
    tx = dosa.scale_by_dosa(0.9, momentum=momentum, orthogonalize=True, promotion=False)
    directions = (reference.clip(d, 1.0) for d in reference.updates(grads, forget_early=True))
    *_, ahead = reference.averaged(directions, nesterov=True)
    found = run(tx, grads)[0][-1]
    assert np.corrcoef(found.ravel(), muon(ahead).ravel())[0, 1] > least
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(muon(ahead)), rel=0.02)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("momentum", "spacing"), [("int4", 0.35), ("int6", 1 / 8)])
def test_levels_beside_orthogonalising_hold_the_momentum_itself(momentum, spacing, dtype):
    grads = list(np.random.default_rng(0).normal(size=(60, 128, 64)).astype(np.float32))
    tx = dosa.scale_by_dosa(0.9, momentum=momentum, orthogonalize=True, promotion=False)
    directions = (reference.clip(d, 1.0) for d in reference.updates(grads, forget_early=True))
    *_, expected = reference.averaged(directions)
    (known,) = moments(run(tx, [jnp.asarray(each, dtype) for each in grads])[1]).values()
    # Below the noise that rounding all of it at random would pile up.
    assert rms(known.momentum - expected) < spacing * rms(expected) / np.sqrt(6 * (1 - 0.9**2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rank", [1, 64])
def test_singular_values_down_to_a_fiftieth_of_the_largest_come_near_one(dtype, rank):
    u, _, vt = np.linalg.svd(np.random.default_rng(0).normal(size=(64, 96)), full_matrices=False)
    x = (u[:, :rank] * np.geomspace(1, 0.02, rank)) @ vt[:rank]
    found = jax.jit(finish._newton_schulz)(jax.numpy.asarray(x, dtype))
    values = np.linalg.svd(np.float64(found), compute_uv=False)
    assert 0.75 < values[rank - 1] <= values[0] < 1.25
    assert not np.any(finish._newton_schulz(0 * found))


def test_auto_doubles_a_masks_steps_also_inside_the_backward_pass_on_a_mesh():
    def loss(params, x):
        x = jax.lax.scan(lambda x, w: (jax.numpy.tanh(x @ w), None), x, params["layers"])[0]
        return jax.numpy.mean((x @ params["head"]) ** 2)

    params, x = (
        normal_tree({"layers": (2, 64, 64), "head": (64, 64)}, scale=0.1),
        normal_tree((96, 64)),
    )
    auto, mask = (
        dosa.dosa(1.0, weight_decay=0, stacked="layers", orthogonalize=k)
        for k in ("auto", "layers")
    )
    (expected,), _ = run(mask, [jax.grad(loss)(params, x)], params)
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
    sharded = jax.device_put(params, jax.NamedSharding(mesh, jax.P(None, "x")))
    step = dosa.value_and_step(loss, auto)
    assert step.explain(sharded, auto.init(sharded), x).rows[1].by_layer
    moved = optax.tree.sub(jax.jit(step)(sharded, auto.init(sharded), x)[1], params)
    for name in params:
        assert rms(moved[name] - 2 * expected[name]) < 0.03 * rms(moved[name])


def test_neither_adds_state():
    params = abstract({"w": (256, 256)})
    both = dosa.scale_by_dosa(orthogonalize=True, multiply_by_parameter_scale=True)
    sizes = {state_bytes(jax.eval_shape(tx.init, params)) for tx in (both, dosa.scale_by_dosa())}
    assert len(sizes) == 1


def test_each_layer_is_scaled_by_its_own_parameters():
    shapes = {"stack": (2, 40, 40), "zero": (8,), "scalar": ()}
    grads, params = gradient_stream(shapes, 1), normal_tree(shapes)
    params |= {"stack": params["stack"] * np.array([[[1]], [[5]]]), "zero": np.zeros(8, "f4")}
    plain, scaled = (
        run(dosa.scale_by_dosa(0.0, stacked="stack", multiply_by_parameter_scale=s), grads, params)
        for s in (False, True)
    )
    sizes = np.sqrt(np.mean(np.square(params["stack"]), (1, 2), keepdims=True))
    for name, size in {"stack": sizes, "zero": 1e-3, "scalar": abs(params["scalar"])}.items():
        np.testing.assert_allclose(scaled[0][0][name], size * plain[0][0][name], rtol=1e-4)


def test_mistakes_are_named():
    params = abstract({"w": (64, 64), "b": (64,)})
    with pytest.raises(ValueError, match="`orthogonalize` selects only vectors, such as 'b'"):
        dosa.plan(params, orthogonalize="b")
    tx = dosa.scale_by_dosa(0.0, multiply_by_parameter_scale=True)
    with pytest.raises(ValueError, match="needs the parameters"):
        jax.eval_shape(tx.update, params, jax.eval_shape(tx.init, params))
    for rank in ("rank0", "rank65", "rank²", "rank"):
        with pytest.raises(ValueError, match=r"`momentum` must be .* 'rank1' to 'rank64'"):
            dosa.scale_by_dosa(momentum=rank)
