"""The machine's devices: what they are, what memory they can give, and what works on them."""

import collections
import ctypes
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.model import attention, llama
from dosa_optax.finetune.options import Options

GIB = 2**30
AXIS = "devices"
CARD_SHARE = 0.95
OUTSIDE_THE_POOL = int(0.45 * GIB)
"""For the kernels and libraries that CUDA loads after JAX has taken its pool."""
SPARE = int(0.3 * GIB)
LARGEST_ON_A_CPU = 500_000_000


def claim_the_cards(memory_gib: float | None) -> None:
    """JAX would ask for 75% of a card, whatever else holds it. Call this before it starts."""
    if {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        return
    shares = [CARD_SHARE]
    for free, total in cuda_memory():
        shares += [(free - OUTSIDE_THE_POOL) / total, (memory_gib or np.inf) * GIB / total]
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(max(min(shares), 0.01))


def cuda_memory() -> list[tuple[int, int]]:
    """The free and the total bytes of each visible NVIDIA card, from the driver."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, cards = ctypes.c_int(), []
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
        if not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), index):
            cuda.cuCtxPushCurrent_v2(context)
            if not cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
                cards.append((free.value, total.value))
            cuda.cuCtxPopCurrent_v2(None)
            cuda.cuDevicePrimaryCtxRelease_v2(index)
    return cards


def mesh_of(devices: Sequence[jax.Device]) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(devices), (AXIS,))


def describe(devices: Sequence[jax.Device]) -> str:
    kinds = collections.Counter(device.device_kind for device in devices)
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items())


def require_an_accelerator(device: jax.Device, parameters: int, options: Options) -> None:
    if device.platform != "cpu" or options.cpu:
        return
    has_card = bool(cuda_memory())
    advice = (
        'JAX does not use this machine\'s NVIDIA card. Install "jax[cuda13]", or "jax[cuda12]" if '
        "the driver is older than 580"
        if has_card
        else "JAX finds only a CPU. Install JAX for your accelerator"
    )
    if parameters > LARGEST_ON_A_CPU and not options.dry_run:
        raise InputError(f"{advice}, or pass --cpu to train {parameters:,} parameters on the CPU.")
    if has_card:
        print(f"{advice}.")


def usable_memory(devices: Sequence[jax.Device], memory_gib: float | None) -> int:
    """What a step may take on each device."""
    memory = min(_pool(device) or host_memory() // len(devices) for device in devices)
    if memory_gib is not None:
        # On a CPU, the option may stand for another machine's card.
        is_cpu = devices[0].platform == "cpu"
        memory = int(min(memory_gib * GIB, np.inf if is_cpu else memory))
    return memory - min(SPARE, memory // 20)


def host_memory() -> int:
    return psutil.virtual_memory().total


def _pool(device: jax.Device) -> int | None:
    """If another program holds a part of the card, XLA takes less than `bytes_limit` says."""
    if device.memory_stats() is None:
        return None
    jax.device_put(np.zeros(1), device).block_until_ready()
    stats = device.memory_stats()
    is_whole = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() not in ("false", "0")
    return (is_whole and stats.get("pool_bytes")) or stats.get("bytes_limit")


def lacks_bfloat16(device: jax.Device) -> bool:
    return "cuda" in device.client.platform_version and float(device.compute_capability) < 8


def fused_attention_works(
    mesh: jax.sharding.Mesh, config: llama.LlamaConfig, dtype: str, length: int
) -> bool:
    """Tries cuDNN on packed rows, since some of its versions fail with some of JAX's."""
    if not attention.has_fused_kernel(mesh.devices[0], dtype, config.head_width):
        return False
    rng, rows = np.random.default_rng(0), jax.NamedSharding(mesh, jax.P(AXIS))
    shape = mesh.size, min(length, 1024)
    inputs = [
        rng.normal(size=(*shape, heads, config.head_width)).astype(jnp.dtype(dtype))
        for heads in (config.heads, config.key_heads, config.key_heads)
    ]
    reach = np.broadcast_to(np.arange(shape[1], dtype=np.int32) % 100, shape)

    def gradients(attend: attention.Attend) -> np.ndarray:
        def total(inputs: list[jax.Array], reach: jax.Array) -> jax.Array:
            return jnp.sum(jnp.square(attend(inputs[0], inputs[1], inputs[2], reach)), dtype="f4")

        found = jax.jit(jax.grad(total), in_shardings=rows)(inputs, reach)
        return np.concatenate([np.asarray(each, np.float32).ravel() for each in found])

    try:
        theirs, ours = gradients(attention.fused), gradients(attention.in_blocks)
        if np.linalg.norm(theirs - ours) < 0.05 * np.linalg.norm(ours):
            return True
        cause = "its gradients are wrong"
    except (RuntimeError, ValueError, NotImplementedError) as error:
        cause = str(error)
    give_up_fused_attention(cause)
    return False


def give_up_fused_attention(cause: str) -> None:
    print("Going on without cuDNN's attention, which failed here:", cause.partition("\n")[0])
