"""Settles what the options leave open: the rate, the rows, the batch and the memory settings."""

import dataclasses
import math

import jax
import numpy as np

from dosa_optax.finetune import devices, fit
from dosa_optax.finetune.data import packing
from dosa_optax.finetune.data.corpus import Data
from dosa_optax.finetune.model import llama
from dosa_optax.finetune.options import Options
from dosa_optax.finetune.saving.record import Record
from dosa_optax.finetune.trainer import Trainer

EPOCHS = 2
FEWEST_STEPS = 100
_T4_OPERATIONS_A_SECOND = 8e12


@dataclasses.dataclass(frozen=True)
class Plan:
    trainer: Trainer
    deal: packing.Deal
    heldout: list[packing.Row]
    lines: list[str]
    """The plan in words."""


def default_rate(config: llama.LlamaConfig) -> float:
    """1e-5 at the width of an 8B model, and more for a narrower one."""
    return float(f"{1e-5 * math.sqrt(4096 / config.width):.1e}")


def default_batch(config: llama.LlamaConfig, tokens: float, row_length: int, parts: int) -> int:
    """Rows for up to four times the width in tokens, if the run then has enough steps."""
    wanted = min(4 * config.width, tokens / FEWEST_STEPS)
    return parts * 2 ** int(math.log2(max(wanted / row_length / parts, 1)))


def parameter_count(config: llama.LlamaConfig) -> int:
    return sum(x.size for x in jax.tree.leaves(llama.param_shapes(config)))


def make(
    options: Options,
    config: llama.LlamaConfig,
    data: Data,
    record: Record,
    mesh: jax.sharding.Mesh,
    limit: int,
    will_step: bool = True,
) -> Plan:
    """`limit` is the bytes that a step may take on each device."""
    options = dataclasses.replace(
        options,
        learning_rate=options.learning_rate or default_rate(config),
        max_norm=1.0 if options.max_norm is None else options.max_norm,
        epochs=None if options.steps else options.epochs or EPOCHS,
        dtype=options.dtype or ("bfloat16" if options.optimizer == "dosa" else "float32"),
    )
    lengths = data.corpus.lengths()
    shortest = packing.shortest_row(lengths, options.context)
    tokens = (options.epochs or EPOCHS) * int(lengths[data.train].sum())
    parts = mesh.size * (options.microbatches or 1)
    batch = options.batch_size or default_batch(config, tokens, shortest, parts)
    length = record.row_length or packing.choose_length(
        lengths, data.train, shortest, options.context, batch if options.epochs else 1
    )
    rows = packing.pack(lengths, data.train, length, options.seed)
    is_fused = options.fused_attention and devices.fused_attention_works(
        mesh, config, options.dtype or "", length
    )
    config = dataclasses.replace(config, fused_attention=is_fused)

    def deal(chosen: Options) -> packing.Deal:
        size = chosen.batch_size or batch
        total = size * chosen.steps if chosen.steps else math.ceil(len(rows) * (chosen.epochs or 0))
        return packing.Deal(rows, size, total, chosen.seed)

    settled = record.promotion, record.shards_state
    trainers = [
        Trainer(config, each, mesh, deal(each).steps, length, *settled, holds_gradients)
        for each, holds_gradients in fit.candidates(options, batch, mesh.size)
    ]
    if not options.microbatches and record.devices == mesh.size:
        # A resumed run keeps its microbatches, unless they no longer fit.
        trainers = [each for each in trainers if each.microbatches >= record.microbatches]
    trainer, memory = trainers[0], []
    if will_step:
        try:
            trainer, peak, reason = fit.choose(trainers, limit, fit.compiled_peak)
        except jax.errors.JaxRuntimeError as error:
            if not is_fused:
                raise
            devices.give_up_fused_attention(str(error))
            options = dataclasses.replace(options, fused_attention=False)
            return make(options, config, data, record, mesh, limit)
        memory = [
            f"Memory: {fit.describe(trainer)}. A step takes {peak} of the "
            f"{fit.size(limit)} that can be had. {reason}".strip()
        ]
    lines = _in_words(trainer, deal(trainer.options), lengths) + memory
    return Plan(trainer, deal(trainer.options), packing.pack(lengths, data.heldout, length), lines)


def padding_share(trainer: Trainer, deal: packing.Deal, lengths: np.ndarray) -> float:
    return 1 - deal.token_count(lengths) / (deal.steps * math.prod(trainer.batch_shape))


def _in_words(trainer: Trainer, deal: packing.Deal, lengths: np.ndarray) -> list[str]:
    tokens = deal.token_count(lengths)
    lines = [
        f"Plan: {deal.steps:,} steps of {deal.rows_in_step} x {trainer.row_length:,} tokens, at a "
        f"peak rate of {trainer.options.learning_rate:g}. That is "
        f"{deal.total / len(deal.rows):.3g} epochs and {tokens:,} tokens, with "
        f"{padding_share(trainer, deal, lengths):.1%} of padding."
    ]
    clips_twice = bool(trainer.options.max_norm) and not trainer.holds_gradients
    if clips_twice:
        lines.append(
            "The gradients are never all held, so clipping them takes a second backward pass. "
            "--max-norm 0 saves it."
        )
    if devices.lacks_bfloat16(trainer.mesh.devices[0]):
        # Two operations a parameter forward, and six back, since each layer is computed again.
        each = 2 + 6 * (1 + clips_twice)
        operations = each * parameter_count(trainer.model) * tokens / trainer.mesh.size
        lines.append(
            "This card has no bfloat16 arithmetic. At a T4's 8 TFLOP/s in float32, the run takes "
            f"at least {operations / _T4_OPERATIONS_A_SECOND / 3600:.1f} hours."
        )
    return lines
