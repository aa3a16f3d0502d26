import jax
import numpy as np
import optax
import pytest
from matplotlib import pyplot

import dosa_optax as dosa
from dosa_optax import diagnostics, plots
from tests.support import EVERY_OTHER_STEP, gradient_stream, run

TREE = {"a": np.array([4.0, -2.0, 1.0]), "b": np.array([[3.0, 0.0], [1.0, 1.0]])}


def test_measurements_of_a_tree():
    assert diagnostics.hoyer(TREE) == pytest.approx((7**0.5 - 12 / 32**0.5) / (7**0.5 - 1))
    assert diagnostics.top_mass(TREE, 2 / 7) == pytest.approx(7 / 12)
    assert diagnostics.top_mass(TREE, 2 / 7, power=2) == pytest.approx(25 / 32)
    assert diagnostics.tail_mass(TREE, 1) == pytest.approx(16 / 32)
    assert diagnostics.weighted_tail_mass(TREE, 1) == pytest.approx(7 / 32)
    assert diagnostics.rho(TREE, 1) == pytest.approx(5 / 7)
    assert diagnostics.tail_mass(TREE, 99) == 0


def test_zeros_measure_zero():
    assert diagnostics.summary(np.zeros((4, 4))) == (0, 0, 0, 0, 0)
    assert diagnostics.blend_errors(np.zeros((4, 4)), 1.0) == {"(root)": (0, 0)}


def test_a_factorable_v_has_no_residual():
    v = np.outer(np.arange(1, 11), np.arange(1, 21))
    r, e = diagnostics.blend_errors({"w": v, "bias": np.ones(3)}, width_share=0.1)["w"]
    assert (r, e) == pytest.approx((0, (199 / 20) ** 0.5), abs=1e-12)


def test_states_of_adamw_and_of_dosa_are_read():
    grads = gradient_stream({"w": (64, 64), "b": (64,)}, 3)
    adamw, ours = (run(tx, grads)[1] for tx in (optax.adamw(1), dosa.dosa(1, budget=1.0)))
    assert diagnostics.summary(adamw) == diagnostics.summary(adamw[0].nu)
    assert diagnostics.summary(ours) == pytest.approx(diagnostics.summary(adamw), rel=1e-4)
    np.testing.assert_array_equal(diagnostics.moments(adamw, "m")["b"], adamw[0].mu["b"])
    with pytest.raises(ValueError, match="no exact moments"):
        diagnostics.moments(optax.sgd(1).init(grads[0]))


def test_plots_draw_the_measurements():
    grads = gradient_stream({"a": (64, 64), "b": (64, 64)}, 2)
    _, adam = run(optax.adam(1), grads)
    (line,) = plots.tail_profile(adam, widths=(4, 64)).axes[1].lines
    assert list(line.get_ydata()) == [diagnostics.weighted_tail_mass(adam, w) for w in (4, 64)]
    summary = diagnostics.summary(adam)
    assert plots.concentration({5: summary}).axes[1].lines[0].get_ydata() == [summary.hoyer]

    tx = dosa.scale_by_dosa("40%", promotion=EVERY_OTHER_STEP)
    reports = {0: dosa.report(jax.jit(tx.init)(grads[0])), 2: dosa.report(run(tx, grads)[1])}
    shares = plots.allocation(reports).axes[0].collections[0].get_array()
    assert shares[:, 0].sum() == 0 < shares[:, 1].sum()
    assert [label.get_text() for label in plots.bounds(reports[2]).axes[0].get_yticklabels()] == [
        "a",
        "b",
    ]
    with pytest.raises(ValueError, match="`reports`"):
        plots.allocation({})
    pyplot.close("all")
