"""Eight devices of each accelerator, as descriptions that a compiler accepts."""

import functools
import importlib.metadata
import os
from typing import Literal

import jax
from jax.experimental import topologies

Target = Literal["h100", "t4", "v5e"]

_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  core_count: 132  fpus_per_core: 128
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84929347584
  clock_rate_ghz: 1.98  cuda_compute_capability { major: 9 }
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
}
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 7 }  runtime_version { major: 13 }
"""
# Turing has no bfloat16 arithmetic.
_T4 = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 1024
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 65536
  shared_memory_per_core: 65536  core_count: 40  fpus_per_core: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 320000000000  l2_cache_size: 4194304  device_memory_size: 15828320256
  clock_rate_ghz: 1.59  cuda_compute_capability { major: 7 minor: 5 }
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
}
platform_name: "CUDA"  device_description_str: "Tesla T4"
dnn_version_info { major: 9 minor: 7 }  runtime_version { major: 13 }
"""


# Without these the TPU library asks a cloud's metadata service what machine it is on.
TPU_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


@functools.cache
def devices(target: Target) -> list[jax.Device]:
    if target == "v5e" and not TPU_ENVIRONMENT.keys() <= os.environ.keys():
        settings = " ".join(f"{name}={value}" for name, value in TPU_ENVIRONMENT.items())
        raise ValueError(f"For `accelerator='v5e'`, start Python with {settings}.")
    try:
        if target == "v5e":
            return topologies.get_topology_desc("v5e:2x4", "tpu").devices
        try:
            return _gpus(target)
        except NotImplementedError:
            _load_the_cuda_compiler()
            return _gpus(target)
    except RuntimeError as error:
        extra = "tpu-compiler" if target == "v5e" else "gpu-compiler"
        raise RuntimeError(
            f"`accelerator={target!r}` needs its compiler. Install dosa-optax's `{extra}` extra."
        ) from error


def one_device(device: jax.Device) -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())


def _gpus(target: Target) -> list[jax.Device]:
    card = _T4 if target == "t4" else _H100
    return topologies.get_topology_desc(
        platform="cuda", target_config=card, topology="1x1x8"
    ).devices


def _load_the_cuda_compiler() -> None:
    """Without CUDA's runtime, JAX's plugin loads only if it is told that no card is wanted."""
    # This settles the back ends, so that JAX does not go on to look for a card.
    platform, before = jax.default_backend(), jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", platform)
    try:
        for plugin in importlib.metadata.entry_points(group="jax_plugins"):
            if "cuda" in plugin.name:
                plugin.load().initialize()
    finally:
        jax.config.update("jax_platforms", before)
