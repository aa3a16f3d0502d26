"""Whether a training step fits its device, from shapes alone, and what to change if not."""

import os
from typing import NamedTuple

import jax

from examples import llama, loop
from examples.cli import InputError
from examples.options import TrainOptions

GIB = 2**30
CARD_SHARE = 0.95


class Peak(NamedTuple):
    """In bytes, as the compiler plans them."""

    weights: int
    state: int
    work: int
    """Activations and gradients."""

    @property
    def total(self) -> int:
        return sum(self)

    def __str__(self) -> str:
        return (
            f"{self.total / GIB:.2f} GiB (weights {self.weights / GIB:.2f}, optimizer state "
            f"{self.state / GIB:.2f}, activations and gradients {self.work / GIB:.2f})"
        )


def claim_the_card() -> None:
    """JAX would take only 75% of a GPU. Call this before its first computation."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(CARD_SHARE))


def compile_step(
    trainer: loop.Trainer, params: llama.Params, batch: loop.Batch
) -> tuple[loop.Trainer, Peak]:
    """The trainer with its step compiled for the shapes of `params`, and that step's peak."""
    state = loop.TrainState(params, None, jax.eval_shape(trainer.init, params))
    assert isinstance(trainer.step, jax.stages.Wrapped)
    step = trainer.step.lower(state, batch, 1).compile()
    used = step.memory_analysis()
    assert used is not None
    total = used.argument_size_in_bytes + used.temp_size_in_bytes
    total += used.output_size_in_bytes - used.alias_size_in_bytes
    weights, optimizer = (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
        for tree in (params, state.opt_state)
    )
    return trainer._replace(step=step), Peak(weights, optimizer, total - weights - optimizer)


def check(
    needed: Peak,
    memory_gib: float | None,
    options: TrainOptions,
    dtype: str,
    microbatches: int,
    weight_bits: int | None = None,
) -> None:
    """Prints the verdict, or refuses the job. A CPU has no limit unless `memory_gib` names one."""
    stats = jax.devices()[0].memory_stats() or {}
    limit = stats.get("bytes_limit") if memory_gib is None else int(memory_gib * GIB)
    if not limit:
        print(f"A step takes {needed}.")
        return
    if needed.total <= limit:
        print(f"A step takes {needed}, which fits in {limit / GIB:.2f} GiB.")
        return
    excess = needed.total - limit
    remedies = {
        "Pass --optimizer dosa, which holds few gradients.": options.optimizer != "dosa",
        "Pass --dtype bfloat16, which halves the weights.": dtype != "bfloat16" and not weight_bits,
    }
    if needed.weights < limit and options.optimizer == "dosa":
        # A hundredth of the weights is more than DOSA's smallest state.
        room = needed.state - excess
        remedies |= {
            f"Pass --microbatches {options.batch_size}.": microbatches < options.batch_size,
            f"Pass --budget {room // 2**20}MiB.": room > max(needed.weights / 100, 2**20),
            "Lower --budget, as far as 0%.": room <= max(needed.weights / 100, 2**20),
            "Lower --context or --batch-size.": True,
        }
    fewer = {None: 10, 12: 10, 10: 8}.get(weight_bits)
    remedies[f"Pass --weight-bits {fewer}."] = bool(fewer)
    remedies["Choose a smaller --model."] = True
    raise InputError(
        f"A step takes {needed}, which is {excess / GIB:.2f} GiB more than the "
        f"{limit / GIB:.2f} available. Try these, in order:"
        + "".join(f"\n  {remedy}" for remedy, applies in remedies.items() if applies)
    )
