import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from dosa_optax.finetune import devices, streaming


@pytest.mark.parametrize("spec", [jax.P(), jax.P(devices.AXIS), jax.P(None, devices.AXIS)])
def test_arrays_pass_through_the_host_in_slabs_and_keep_every_bit(tmp_path, monkeypatch, spec):
    sharding = jax.NamedSharding(devices.mesh_of(jax.devices()[:2]), spec)
    values = np.random.default_rng(0).normal(0, 50, (10, 4, 3))
    arrays = {name: values.astype(jnp.dtype(name)) for name in ("bfloat16", "int8")}
    sizes, to_host, read = [], streaming._to_host, streaming.Stored.read

    def seen(slab):
        sizes.append(slab.size)
        return slab

    monkeypatch.setattr(streaming, "SLAB_ELEMENTS", 48)
    monkeypatch.setattr(streaming, "_to_host", lambda array: map(seen, to_host(array)))
    monkeypatch.setattr(streaming.Stored, "read", lambda *given: seen(read(*given)))
    placed = jax.device_put(arrays, sharding) | {"count": jnp.uint32(7)}
    pending = {name: streaming.Pending(x, x.block_until_ready) for name, x in placed.items()}
    streaming.write(path := tmp_path / "a.safetensors", pending)

    written = safetensors.numpy.load_file(path)
    for name, array in placed.items():
        blank = jax.device_put(np.zeros(array.shape, array.dtype), array.sharding)
        filled = streaming.fill(blank, streaming.Stored(path, name, array.shape))
        assert filled.sharding == array.sharding
        for copy in (written[name], np.asarray(filled)):
            np.testing.assert_array_equal(copy, np.asarray(array), strict=True)
    assert max(sizes) == 48
