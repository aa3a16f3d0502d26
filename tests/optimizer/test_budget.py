"""Every byte of state is inside the budget, and `plan` says where."""

import jax
import jax.numpy as jnp
import pytest

import dosa_optax as dosa
from benchmarks.harness import gpt
from examples.train_cifar import ResNet18
from tests.support import abstract, stages_of, state_bytes


def resnet_shapes():
    images = jnp.zeros((1, 32, 32, 3))
    return jax.eval_shape(lambda: ResNet18(100).init(jax.random.key(0), images, True)["params"])


def seven_billion_shapes():
    layers = {name: (32, 4096, 4096) for name in "qkvo"} | {"norms": (32, 2, 4096)}
    layers |= {"gate_and_up": (32, 4096, 22016), "down": (32, 11008, 4096)}
    return abstract({"embed": (32000, 4096), "head": (4096, 32000), "layers": layers})


STACKS = {"embed": False, "head": False, "layers": True}
MODELS = {
    "gpt2": (lambda: gpt.param_shapes(gpt.GPT2), {}),
    "resnet18": (resnet_shapes, {}),
    "7b": (seven_billion_shapes, {"stacked": STACKS}),
}


@pytest.mark.parametrize("model", MODELS)
def test_real_models_fill_their_budget_and_no_more(model):
    make, options = MODELS[model]
    params = make()
    adamw = 2 * state_bytes(params)
    blend = {"alpha": "lcb", "promotion": dosa.Promotion(directions="sketch")}
    for budget, limit, extra in [
        ("10%", adamw // 10, {}),
        (0.5, adamw // 2, {}),
        (f"{adamw // 30}B", adamw // 30, {}),
        ("10%", adamw // 10, blend),
    ]:
        state = jax.eval_shape(dosa.scale_by_dosa(budget, **options, **extra).init, params)
        assert 0.9 * limit < state_bytes(state) <= limit
    assert dosa.plan(params, "10%", **options, **blend).total_bytes == state_bytes(state)
    full = jax.eval_shape(dosa.dosa(1e-3, budget="100%", **options).init, params)
    assert 0 <= state_bytes(full) - adamw <= 256


@pytest.mark.parametrize("options", [{}, {"alpha": 0.5}], ids=["default", "blend"])
def test_a_step_traces_for_tensors_past_two_billion_elements(options):
    params = abstract({"stack": (32, 4096, 22016), "one": (70_000, 32_768)})
    tx = dosa.scale_by_dosa(stacked={"stack": True, "one": False}, **options)
    state = jax.eval_shape(tx.init, params)
    updates, after = jax.eval_shape(tx.update, params, state)
    assert jax.tree.map(jnp.shape, (updates, after)) == jax.tree.map(jnp.shape, (params, state))
    assert jax.eval_shape(dosa.metrics, state)["state_bytes"].shape == ()


def test_the_largest_models_keep_their_budget():
    wide = {"q": (126, 16384, 16384), "o": (126, 16384, 16384), "kv": (126, 16384, 2048)}
    wide |= {"gate_and_up": (126, 16384, 106496), "down": (126, 53248, 16384)}
    largest = abstract({"embed": (128256, 16384), "head": (16384, 128256), "layers": wide})
    specs = {"embed": jax.P(None, "x"), "head": jax.P("x"), "layers": jax.P(None, "x")}
    options = {"stacked": STACKS, "sharding": dosa.Sharding(specs, stripes=1024)}
    assert state_bytes(largest) / 4 > 405e9
    many, tx = abstract([(1024, 1024)] * 5000), dosa.scale_by_dosa(**options)
    for params, init in (largest, tx.init), (many, dosa.scale_by_dosa().init):
        assert 0.09 < state_bytes(jax.eval_shape(init, params)) / (2 * state_bytes(params)) <= 0.1
    updates, _ = jax.eval_shape(tx.update, largest, jax.eval_shape(tx.init, largest))
    assert updates == largest


def test_the_floor_of_distilgpt2_is_under_half_a_percent():
    params = gpt.param_shapes(gpt.DISTILGPT2)
    floor = state_bytes(jax.eval_shape(dosa.scale_by_dosa(0.0).init, params))
    assert floor <= 0.005 * 2 * state_bytes(params)
    below = dosa.plan(params, "0.15%")
    assert below.total_bytes == below.floor_bytes == floor
    assert "runs at the floor" in str(below)
    assert "runs at the floor" not in str(dosa.plan(params))
    assert dosa.plan(params, f"{floor}B").total_bytes == floor
    with pytest.raises(ValueError, match=rf"below this model's floor of .*\({floor}B\)"):
        dosa.plan(params, f"{floor - 1}B")


@pytest.mark.parametrize(
    ("budget", "size"),
    [("10%", 2**23 // 10), (0.1, 2**23 // 10), ("0.5 MiB", 2**19), ("600kB", 600_000), (1, 2**23)],
)
def test_ways_to_write_a_budget(budget, size):
    assert dosa.plan(abstract((1024, 1024)), budget).budget_bytes == size


def test_a_size_that_covers_adamw_is_adamw():
    assert dosa.plan(abstract((64, 64)), "1GiB").rows[0].storage.startswith("exact")


def test_plan_shows_every_tensor_and_how_it_is_stored():
    shapes = {"attention": (768, 12, 64), "bias": (768,), "gate": (8, 8), "layers": (4, 64, 96)}
    plan = dosa.plan(abstract(shapes), stacked=lambda p: {name: name == "layers" for name in p})
    assert {row.name: (row.storage, row.anchor_bytes) for row in plan.rows} == {
        "attention": ("factored 12 of 768x64", 4 * 12 * (768 + 64)),
        "bias": ("exact (vector)", 8 * 768),
        "gate": ("exact (small)", 8 * 64),
        "layers": ("factored 4 of 64x96", 4 * 4 * (64 + 96)),
    }
    assert all(name in str(plan) for name in shapes)


TWO = abstract({"a": (256, 256), "b": (1024, 1024)})
ONLY_A = {"a": True, "b": False}


def test_pins_hold_tensors_exact_or_at_the_floor():
    exact, rest = dosa.plan(TWO, promotion=True, pins=dosa.Pins(exact=ONLY_A)).rows
    assert (exact.anchor_bytes, exact.blocks) == (8 * 256**2, 0)
    assert rest.blocks > 0
    floor, rest = dosa.plan(TWO, "100%", pins=dosa.Pins(floor=ONLY_A)).rows
    assert (floor.anchor_bytes, floor.blocks, rest.anchor_bytes) == (4 * 512, 0, 8 * 1024**2)


@pytest.mark.parametrize("pin", ["exact", "v"])
@pytest.mark.parametrize("budget", ["1%", "89128B"])
def test_pins_beyond_the_budget_give_both_sizes(pin, budget):
    with pytest.raises(ValueError, match=r"`pins` the state needs \d+\.\d KiB .* \(89128B\)"):
        dosa.plan(TWO, budget, pins=dosa.Pins(**{pin: ONLY_A}))


def test_what_is_not_asked_for_costs_no_state():
    def stages(**options):
        return stages_of(jax.eval_shape(dosa.dosa(1e-3, **options).init, TWO))

    assert stages().sketch is stages().select is stages(budget=0.0, promotion=True).select is None
    sizes = [state_bytes(stages(alpha=alpha).blend) for alpha in ("lcb", "global", 0.5, None)]
    assert sizes[0] > sizes[1] > sizes[2] == sizes[3]
