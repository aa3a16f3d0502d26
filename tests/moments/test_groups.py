"""Equal tensors step together, and each gets what it would get alone."""

import jax
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from dosa_optax._moments import sweep
from tests.support import abstract, gradient_stream, run

LAYER = {"up": (64, 96), "down": (96, 64), "experts": (2, 64, 64), "bias": (96,)}


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"momentum": "int4", "promotion": {"interval": 2}}, "cpu"),
        ({"momentum": "int4", "promotion": {"interval": 2}}, "cuda"),
        ({"momentum": "rank2", "orthogonalize": "*/up", "promotion": False}, "cuda"),
        pytest.param(
            {"momentum": "int2", "anchor": "rank2", "multiply_by_parameter_scale": True},
            "cuda",
            marks=pytest.mark.slow,
        ),
    ],
    indirect=["path"],
    ids=["pool by a loop", "pool in one pass", "subspace", "other options"],
)
def test_a_group_steps_as_its_tensors_do_alone(options, path, monkeypatch):
    grads, tx = gradient_stream([LAYER] * 3, 5), dosa.scale_by_dosa("20%", **options)
    grads[2][1]["up"][3, 5] = grads[3][2]["experts"][1, 0, 0] = np.nan
    together, state = run(tx, grads)
    monkeypatch.setattr(sweep, "_groups", lambda tensors, *_: [[each] for each in tensors])
    jax.clear_caches()
    alone, alone_state = run(tx, grads)

    assert dosa.metrics(state)["not_finite"] == dosa.metrics(alone_state)["not_finite"] == 2
    assert [r.held for r in dosa.report(state).rows] == [
        r.held for r in dosa.report(alone_state).rows
    ]
    # A last bit in a sum can flip a rounding.
    assert optax.tree.norm(optax.tree.sub(together, alone)) < 2e-3 * optax.tree.norm(alone)


@pytest.mark.parametrize("promotion", [False, True])
def test_more_layers_add_few_operations(promotion):
    def operations(layers):
        tx, params = dosa.dosa(1e-3, promotion=promotion), abstract([(512, 512)] * layers)
        traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)
        text = traced.lower(lowering_platforms=("cuda",)).compiler_ir("hlo")
        return text.as_hlo_text().count(" reduce(")

    assert operations(16) == operations(4)


def test_tensors_of_other_dtypes_or_shardings_stay_apart():
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
    specs, dtypes = [jax.P("x"), jax.P(None, "x"), jax.P("x")], ["float32", "float32", "bfloat16"]
    params = [
        jax.ShapeDtypeStruct((128, 128), dtype, sharding=jax.NamedSharding(mesh, spec))
        for spec, dtype in zip(specs, dtypes, strict=True)
    ]
    for sharding in (None, dosa.Sharding(specs)):
        tx = dosa.dosa(1e-3, sharding=sharding)
        traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)
        assert ",128,128]" not in str(traced.jaxpr)
