"""Packed tensors against a NumPy reading of their documented format."""

import pickle
from pathlib import Path

import chex
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import dosa_optax as dosa
from dosa_optax._weights.tensor import added
from tests.support import normal_tree, state_bytes

FIXTURES = Path(__file__).parents[1] / "fixtures"
every_width = pytest.mark.parametrize("bits", [8, 10, 12])
apply = jax.jit(dosa.apply_updates)


def each_weights_scale(packed):
    return np.repeat(np.float64(packed.scales), 64, axis=-1)[..., : packed.shape[-1]]


def decoded(packed):
    levels, extra = np.int64(packed.codes), packed.bits - 8
    if extra:
        shifts = np.arange(0, 32, extra)
        fields = (np.int64(packed.low_bits)[..., None] >> shifts) % 2**extra
        signed = np.where(fields < 2 ** (extra - 1), fields, fields - 2**extra)
        levels = levels * 2**extra + signed.reshape(*levels.shape[:-1], -1)[..., : levels.shape[-1]]
    return levels * each_weights_scale(packed)


def heavy_tailed(shape, seed=0):
    rng = np.random.default_rng(seed)
    return np.float32(rng.standard_t(3, shape) * 10 ** rng.uniform(-6, 3, (*shape[:-1], 1)))


@pytest.mark.parametrize(
    ("bits", "shape"), [(8, (70, 201)), (10, (64, 128)), (10, (3, 33, 17)), (12, (70, 201))]
)
def test_each_weight_gets_its_nearest_level(bits, shape, strict_ranks):
    weights = heavy_tailed(shape)
    packed = dosa.pack(weights, bits)
    np.testing.assert_array_equal(dosa.unpack(packed), decoded(packed))
    assert np.all(np.abs(decoded(packed) - weights) <= 0.501 * each_weights_scale(packed))
    largest = np.maximum.reduceat(np.abs(weights), np.arange(0, shape[-1], 64), axis=-1)
    highest = 127 * 2 ** (bits - 8)
    np.testing.assert_allclose(np.float64(packed.scales), 1.1 * largest / highest, rtol=2**-7)


@pytest.mark.parametrize(("bits", "size"), [(8, 1.03125), (10, 1.28125), (12, 1.53125)])
def test_bytes_a_weight(bits, size):
    assert state_bytes(dosa.pack(jnp.ones((64, 256), "bfloat16"), bits)) == size * 64 * 256


@every_width
@pytest.mark.parametrize("size", [0.01, 1, 3000])
def test_an_update_is_rounded_as_the_reference_rounds_it(bits, size):
    rng, packed = np.random.default_rng(1), dosa.pack(heavy_tailed((64, 100)), bits)
    update = np.float32(size * each_weights_scale(packed) * rng.normal(size=packed.shape))
    dither = rng.random(packed.shape, np.float32)
    new = added(packed, update, dither)
    spacing = each_weights_scale(new)
    expected = np.floor((decoded(packed) + update) / spacing + dither)
    # Float32 may fall on the other side of a level.
    assert np.mean(decoded(new) / spacing != expected) < 1e-3
    assert np.abs(decoded(new) / spacing - expected).max() <= 1
    assert np.mean(new.scales == packed.scales) == (1 if size < 2 else pytest.approx(0, abs=0.2))


@every_width
def test_small_updates_arrive_on_average_and_leave_the_grid_still(bits):
    packed = first = dosa.pack(normal_tree((256, 256)), bits)
    update = np.float32(0.004 * each_weights_scale(packed) * np.sign(normal_tree((256, 256), 1)))
    for step in range(100):
        packed = apply(packed, update, jax.random.key(step))
    assert np.mean((decoded(packed) - decoded(first)) / (100 * update)) == pytest.approx(1, 0.025)
    np.testing.assert_array_equal(packed.scales, first.scales)


@every_width
def test_after_any_history_a_zero_update_changes_no_bit(bits):
    weights = heavy_tailed((64, 100)) * (np.arange(64) > 3)[:, None]
    packed, rng = dosa.pack(weights, bits), np.random.default_rng(0)
    for step in range(40):
        same = apply(packed, np.zeros_like(weights), jax.random.key(step))
        chex.assert_trees_all_equal(same, packed)
        change = rng.choice([-1, -0.45, -0.1, 0.05, 0.1, 2], (64, 1)) * decoded(packed)
        packed = apply(packed, np.float32(change), jax.random.key(step))
    largest_dither = np.full(packed.shape, 1 - 2**-23, np.float32)
    chex.assert_trees_all_equal(added(packed, 0 * weights, largest_dither), packed)


@every_width
def test_weights_grow_from_zero_a_million_fold_and_shrink_back_with_their_precision(bits):
    pattern, packed = np.float64(normal_tree((64, 64))), dosa.pack(jnp.zeros((64, 64)), bits)
    for step, size in enumerate([1e-3, 2e-3, 1e3, 1e-1]):
        update = np.float32(size * pattern - decoded(packed))
        packed = apply(packed, update, jax.random.key(step))
        assert np.abs(decoded(packed) / size - pattern).max() < 10 / 2**bits + 1e-3


def test_small_tensors_and_those_masked_out_are_left_alone():
    shapes = {"kernel": (64, 64), "embed": (64, 64), "bias": (4096,), "norms": (32, 512)}
    params = normal_tree(shapes) | {"step": jnp.int32(3)}
    packed = dosa.pack(params, mask=["kernel", "bias", "norms"])
    assert [name for name in params if packed[name] is not params[name]] == ["kernel"]
    chex.assert_trees_all_equal_shapes_and_dtypes(dosa.unpack(packed), params)


def test_packed_weights_can_be_given_other_bits():
    packed = dosa.pack(normal_tree((64, 64), dtype=jnp.bfloat16), 12)
    assert dosa.pack(packed, 12) is packed
    narrower = dosa.pack(packed, 8)
    assert dosa.unpack(narrower).dtype == jnp.bfloat16
    assert np.all(
        np.abs(decoded(narrower) - decoded(packed)) <= 0.501 * each_weights_scale(narrower)
    )


ONES = {"w": jnp.ones((64, 64))}


@pytest.mark.parametrize(
    ("params", "options", "error", "message"),
    [
        *((ONES, {"bits": x}, ValueError, "`bits` must be 8") for x in (4, 16, 10.0, "10", None)),
        ({"w": ONES["w"].at[3, 5].set(jnp.nan)}, {}, ValueError, "'w' that is not finite"),
        ({"w": ONES["w"].at[3, 5].set(-jnp.inf)}, {}, ValueError, "'w' that is not finite"),
        ({"w": jnp.ones((64, 64), "int8")}, {}, TypeError, "'w' is int8. Leave it out with `mask`"),
        (ONES, {"mask": "kernel"}, ValueError, "of `mask` matches no parameter"),
        (jax.eval_shape(lambda: ONES), {}, TypeError, r"jax.eval_shape\(dosa.pack"),
    ],
)
def test_bad_input_is_named(params, options, error, message):
    with pytest.raises(error, match=message):
        dosa.pack(params, **options)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_update_that_is_not_finite_shows_in_its_own_group(bad):
    update = jnp.zeros((64, 128)).at[2, 70].set(bad)
    weights = dosa.unpack(apply(dosa.pack(jnp.ones((64, 128))), update, jax.random.key(0)))
    assert np.argwhere(~np.isfinite(weights)).tolist() == [[2, x] for x in range(64, 128)]


def test_flax_boxes_stay_around_the_packed_tensor():
    init = nn.with_partitioning(nn.initializers.normal(), (None, "x"))
    linen = nn.Dense(64, kernel_init=init).init(jax.random.key(0), jnp.ones(64))
    assert nn.get_partition_spec(dosa.pack(linen)) == nn.get_partition_spec(linen)
    for params in (linen, nnx.state(nnx.Linear(64, 64, rngs=nnx.Rngs(0)))):
        packed = jax.jit(dosa.pack)(params)
        assert state_bytes(packed) < state_bytes(params) / 2
        chex.assert_trees_all_close(dosa.unpack(packed), params, atol=1e-3)


def through_orbax(packed, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "weights", packed)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "weights", template)


def through_msgpack(packed, template, folder):
    return flax.serialization.from_bytes(template, flax.serialization.to_bytes(packed))


@pytest.mark.parametrize("through", [through_orbax, through_msgpack])
@pytest.mark.parametrize("bits", [8, 10])
def test_a_checkpoint_restores_only_into_its_own_format(through, bits, tmp_path):
    params = normal_tree({"w": (64, 80), "b": (80,)})
    packed = dosa.pack(params, bits)
    template = jax.eval_shape(lambda: dosa.pack(params, bits))
    chex.assert_trees_all_equal(through(packed, template, tmp_path / "same"), packed)
    with pytest.raises(ValueError, match="v1_12bit"):
        through(packed, dosa.pack(params, 12), tmp_path / "other")


def test_weights_saved_in_format_1_still_mean_the_same():
    saved = pickle.loads((FIXTURES / "packed-1.pickle").read_bytes())
    chex.assert_trees_all_equal(dosa.unpack(saved["packed"]), saved["weights"])
    restored = flax.serialization.from_bytes(saved["packed"], saved["msgpack"])
    chex.assert_trees_all_equal(restored, saved["packed"])
