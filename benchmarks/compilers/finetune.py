"""What `dosa-finetune` chooses for 7B and 8B models, under a GPU's compiler and with no card.

python -m benchmarks.compilers.finetune --model llama-3.1-8b --context 4096 --card l4
"""

import types
from typing import Any, Literal, NamedTuple

import numpy as np
import tyro
from jax.experimental import topologies

from dosa_optax._backward import accelerators
from dosa_optax.finetune import devices, plan
from dosa_optax.finetune.model import llama
from dosa_optax.finetune.options import Bits, Options
from dosa_optax.finetune.saving.record import Record

# The published sizes. Rotary settings and the norms' epsilon take no memory.
MODELS = {
    "llama-3.1-8b": llama.LlamaConfig(128256, 4096, 14336, 32, 32, 8, 128),
    "qwen2.5-7b": llama.LlamaConfig(
        152064, 3584, 18944, 28, 28, 4, 128, biased=("query", "key", "value")
    ),
}
_EXAMPLES = 10_000
_DESCRIPTION = """
gpu_device_info {{
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: {threads}
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {shared}  core_count: {cores}  fpus_per_core: 128
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 300000000000  l2_cache_size: 4194304  device_memory_size: {memory}
  clock_rate_ghz: 2  cuda_compute_capability {{ major: {major} minor: {minor} }}
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
}}
platform_name: "CUDA"  device_description_str: "{name}"
dnn_version_info {{ major: 9 minor: 7 }}  runtime_version {{ major: 13 }}
"""


class Card(NamedTuple):
    gib: float
    """The total that CUDA reports."""
    major: int
    minor: int
    cores: int
    threads: int
    shared: int


CARDS = {
    "4090": Card(23.65, 8, 9, 128, 1536, 101376),
    "l4": Card(22.03, 8, 9, 58, 1536, 101376),
    "t4": Card(14.56, 7, 5, 40, 1024, 65536),
}


def main(
    model: Literal["llama-3.1-8b", "qwen2.5-7b"],
    context: int,
    card: Literal["4090", "l4", "t4"],
    cards: int = 1,
    batch_size: int | None = None,
    weight_bits: Bits | None = None,
    momentum: str | None = None,
    microbatches: int | None = None,
    max_norm: float | None = None,
) -> None:
    """Every chat has `context` tokens. cuDNN needs a card, so attention goes in blocks."""
    accelerators.devices("t4")  # It loads the compiler.
    memory = int(CARDS[card].gib * devices.GIB)
    description = _DESCRIPTION.format(name=card, memory=memory, **CARDS[card]._asdict())
    machine = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{cards}"
    ).devices
    options = Options(
        chats=("chats",),
        batch_size=batch_size,
        weight_bits=weight_bits,
        momentum=momentum,
        microbatches=microbatches,
        max_norm=max_norm,
        fused_attention=False,
    )
    corpus = types.SimpleNamespace(lengths=lambda: np.full(_EXAMPLES, context))
    data: Any = types.SimpleNamespace(corpus=corpus, train=np.arange(_EXAMPLES), heldout=[0])
    limit = int(devices.CARD_SHARE * memory) - devices.SPARE
    made = plan.make(options, MODELS[model], data, Record(), devices.mesh_of(machine), limit)
    print("\n".join(made.lines))


if __name__ == "__main__":
    tyro.cli(main)
