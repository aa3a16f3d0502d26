"""Promoted tiles against NumPy, by the loop over tiles and by the GPU's pass."""

import jax.numpy as jnp
import numpy as np
import pytest

import dosa_optax as dosa
from dosa_optax._pool import pages
from tests import reference
from tests.support import gradient_stream, held, promoted_at_once, rms, run

pytestmark = pytest.mark.usefixtures("strict_ranks")


def test_a_16_bit_v_follows_numpy():
    grads = gradient_stream((64, 64), 200)
    tx = dosa.scale_by_dosa(
        "50%", momentum=None, promotion=promoted_at_once("v16"), clipping_threshold=None
    )
    ratios = run(tx, grads)[0][-1] / list(reference.updates(grads, v_from=1))[-1]
    # Each of 200 roundings has a deviation of at most 2**-8 in v, and so of half that here.
    assert np.std(ratios) < 2**-9 * 200**0.5 / 2
    assert np.mean(ratios) == pytest.approx(1, abs=5e-4)


@pytest.mark.parametrize("shape", [(96, 64), (5, 2999)], ids=["whole rows", "long rows"])
def test_clipping_is_exact_with_part_of_a_tensor_promoted(shape):
    grads = gradient_stream({"w": shape, "b": (8,)}, 6)
    promotion = dosa.Promotion(interval=2, tiers=("v",))
    tx = dosa.scale_by_dosa("45%", momentum=None, promotion=promotion, clipping_threshold=0.1)
    updates, state = run(tx, grads)
    assert 0 < dosa.metrics(state)["v_share"] < 0.9
    assert rms(updates[-1]["w"]) == pytest.approx(0.1, rel=1e-4)
    assert rms(updates[-1]["b"]) == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize(("dtype", "spacing"), [("uint16", 2.0**-7), ("uint32", 0.0)])
def test_a_page_rounds_to_a_neighbour_without_bias(dtype, spacing):
    words = jnp.arange(4096, dtype=jnp.uint32) << 20
    found = np.float64(
        pages.decode(pages.encode(jnp.full(4096, 1.2345678), np.dtype(dtype), words))
    )
    assert np.ptp(found) == pytest.approx(spacing, rel=1e-5)
    assert abs(found.mean() - np.float32(1.2345678)) <= spacing / 2000


def test_momentum_averages_the_direction_under_the_exact_v():
    grads = gradient_stream((64, 64), 20)
    tx = dosa.scale_by_dosa("99%", momentum="bfloat16", promotion=promoted_at_once())
    directions = reference.updates(grads, v_from=1, forget_early=True)
    expected = list(reference.averaged(reference.clip(each, 1.0) for each in directions))
    updates, _ = run(tx, grads)
    np.testing.assert_allclose(updates, expected, 2e-2, 2e-2)
    assert abs(np.mean(np.array(updates) - expected)) < 2e-4


def test_a_late_promotion_does_not_jolt_the_update():
    grads, promotion = gradient_stream((48, 64), 8) * 126, {"interval": 1000, "tiers": ["v"]}
    updates, state = run(dosa.scale_by_dosa("90%", momentum=None, promotion=promotion), grads)
    sizes = np.array([rms(update) for update in updates[991:]])
    assert held(state, "v")
    assert (sizes[1:] / sizes[:-1]).max() < 1.15
    # A new `v` tames loud coordinates at once and lifts quiet ones slowly. The rule dips so.
    exact = [rms(reference.clip(d, 1.0)) for d in reference.updates(grads, v_from=1000)]
    np.testing.assert_allclose(sizes, exact[991:], rtol=1e-3)


@pytest.mark.parametrize("path", ["cpu", "cuda"], indirect=True)
def test_each_way_of_paging_serves_a_scattered_few_of_many_tiles(path):
    grads, promotion = gradient_stream((96, 64, 64), 5), dosa.Promotion(tiers=["v"], interval=3)
    updates, state = run(
        dosa.scale_by_dosa("20%", momentum=None, stacked=True, promotion=promotion), grads
    )
    promoted = [f"(root)[{layer}]" in held(state, "v") for layer in range(96)]
    assert np.count_nonzero(np.diff(promoted)) > 10
    for layer, has_v in enumerate(promoted):
        *_, last = reference.updates([g[layer] for g in grads], v_from=3 if has_v else None)
        np.testing.assert_allclose(updates[-1][layer], reference.clip(last, 1.0), atol=1e-4)
