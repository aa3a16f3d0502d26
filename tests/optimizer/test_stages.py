"""The whole optimizer against the chain of its four stages."""

import chex
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from tests.support import gradient_stream, held, run, stages_of, state_bytes

SHAPES = {"w": (64, 96), "twin": (64, 96), "stack": (2, 64, 64), "b": (96,)}


@pytest.mark.parametrize(
    ("momentum", "alpha", "extra"),
    [
        ("int4", None, {}),
        (None, None, {"orthogonalize": "w"}),
        pytest.param("rank2", None, {"clipping_threshold": 0.5}, marks=pytest.mark.slow),
        ("int4", 0.5, {}),
    ],
    ids=["default", "no momentum", "subspace", "blend"],
)
def test_scale_by_dosa_is_the_chain_of_its_stages(momentum, alpha, extra):
    grads, promotion = gradient_stream(SHAPES, 6), dosa.Promotion(interval=2, probes=16)
    whole = dosa.scale_by_dosa("20%", alpha=alpha, promotion=promotion, momentum=momentum, **extra)
    ours, state = run(whole, grads)
    _, sketches, pool, _ = (f"{state_bytes(stage)}B" for stage in stages_of(state))
    chained = optax.chain(
        dosa.factored_anchor(forget_start=momentum is not None),
        dosa.sketch_moments(sketches, sketch=dosa.Sketch(moments="v")),
        dosa.lcb_select(pool, promotion=promotion),
        dosa.anchored_blend(alpha, momentum=momentum, **extra),
    )
    theirs, their_state = run(chained, grads)
    assert 0 < dosa.metrics(state)["v_share"] < 0.9
    assert (stages_of(state).sketch is None) == (alpha is None)
    assert held(state, "v16") == held(their_state, "v16")
    bounds = (stages_of(each).select.record.bounds for each in (state, their_state))
    chex.assert_trees_all_close(*bounds, rtol=1e-4)
    # The two are fused differently, so a sum may differ in its last bit. Orthogonalising spreads
    # the largest elements' last bits over the small ones.
    atol = 2e-6 if "orthogonalize" in extra else 1e-7
    chex.assert_trees_all_close(ours, theirs, rtol=2e-6, atol=atol)


def test_the_stages_work_with_their_defaults():
    grads = gradient_stream({"w": (128, 128)}, 11)
    stages = dosa.factored_anchor, dosa.sketch_moments, dosa.lcb_select, dosa.anchored_blend
    updates, state = run(optax.chain(*(stage() for stage in stages)), grads)
    short, _ = run(optax.chain(dosa.factored_anchor(), dosa.anchored_blend()), grads)
    assert dosa.metrics(state)["promotions"] > 0
    chex.assert_trees_all_close(updates[:10], short[:10], rtol=1e-5)
    assert not np.allclose(updates[10]["w"], short[10]["w"])
