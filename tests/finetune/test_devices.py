"""Cards as they really are, with stand-ins for the driver and for JAX's devices."""

import os
import types

import jax
import numpy as np
import pytest

from dosa_optax.finetune import devices
from dosa_optax.finetune.devices import GIB
from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.model import attention, llama
from dosa_optax.finetune.options import Options

SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.mark.parametrize(
    ("free", "named", "taken"), [(23.3, None, 22.8), (22.3, None, 21.85), (23.3, 12, 12)]
)
def test_jax_asks_for_no_more_than_is_free(monkeypatch, free, named, taken):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices, "cuda_memory", lambda: [(24 * GIB,) * 2, (free * GIB, 24 * GIB)])
    devices.claim_the_cards(named)
    assert float(os.environ[SHARE]) * 24 == pytest.approx(taken)
    os.environ[SHARE] = "0.5"
    devices.claim_the_cards(named)
    assert os.environ[SHARE] == "0.5"


def test_the_limit_is_the_pool_that_xla_really_got(monkeypatch):
    stats = {"bytes_limit": 22 * GIB, "pool_bytes": 20 * GIB}
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "device_put", lambda x, device: jax.numpy.zeros(()))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    limits = [devices.usable_memory([card], named) / GIB for named in (None, 16, 40)]
    assert limits == pytest.approx([19.7, 15.7, 19.7])
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert devices.usable_memory([card], None) / GIB == pytest.approx(21.7)


def test_a_large_job_does_not_start_on_a_cpu_unasked(monkeypatch):
    cpu, chats = jax.devices("cpu")[0], ("a",)
    for cards, advice in ([], "only a CPU"), ([(GIB, GIB)], r"NVIDIA card.*jax\[cuda12\]"):
        monkeypatch.setattr(devices, "cuda_memory", cards.copy)
        with pytest.raises(InputError, match=f"{advice}.*--cpu"):
            devices.require_an_accelerator(cpu, 8 * 10**9, Options(chats=chats))
        devices.require_an_accelerator(cpu, 8 * 10**9, Options(chats=chats, cpu=True))
        devices.require_an_accelerator(cpu, 135 * 10**6, Options(chats=chats))


def failing(*inputs):
    raise jax.errors.JaxRuntimeError("no engine")


def blind_to_examples(query, key, value, reach):
    return attention.in_blocks(query, key, value, np.arange(reach.shape[1])[None])


@pytest.mark.parametrize("kernel", [attention.in_blocks, failing, blind_to_examples])
def test_it_goes_on_without_a_fused_kernel_that_fails(monkeypatch, capsys, kernel):
    monkeypatch.setattr(attention, "has_fused_kernel", lambda *_: True)
    monkeypatch.setattr(attention, "fused", kernel)
    mesh, config = devices.mesh_of(jax.devices()[:1]), llama.LlamaConfig(8, 8, 8, 1, 2, 1, 8)
    works = devices.fused_attention_works(mesh, config, "float32", 128)
    assert works == (kernel is attention.in_blocks) == ("without" not in capsys.readouterr().out)
