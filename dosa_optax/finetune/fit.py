"""Chooses the least harmful settings whose step fits, from shapes and at most three compiles."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax.finetune import devices, streaming
from dosa_optax.finetune.devices import GIB
from dosa_optax.finetune.errors import InputError, flag
from dosa_optax.finetune.model import attention, llama
from dosa_optax.finetune.options import UNPACKED, Bits, Options
from dosa_optax.finetune.trainer import Trainer

MOST_COMPILES = 3
# The weights' bits and the momentum. A subspace is slower, and 8-bit weights train worse.
_CHEAP: list[tuple[Bits, str]] = [(UNPACKED, "int4"), (12, "int4"), (10, "int4")]
_COSTLY: list[tuple[Bits, str]] = [(12, "rank8"), (10, "rank8"), (8, "rank8")]
_OFFLOADED_FROM = 64 * 2**20


class Peak(NamedTuple):
    """In bytes, on each device."""

    weights: int
    state: int
    work: int
    """Activations and gradients."""

    @property
    def total(self) -> int:
        return sum(self)

    def __str__(self) -> str:
        return (
            f"{size(self.total)} (weights {size(self.weights)}, optimizer state "
            f"{size(self.state)}, activations and gradients {size(self.work)})"
        )


class Fit(NamedTuple):
    trainer: Trainer
    peak: Peak
    reason: str


def size(nbytes: float) -> str:
    return f"{nbytes / GIB:.2f} GiB" if nbytes >= GIB / 20 else f"{nbytes / 2**20:.2f} MiB"


def candidates(
    options: Options, batch_size: int, device_count: int
) -> Iterator[tuple[Options, bool]]:
    """Settings, and whether the step holds all its gradients, with the least harmful first.

    `batch_size` is the one that `options` names, or else the one that suits the run.
    """
    if options.optimizer != "dosa":
        plain = dataclasses.replace(options, microbatches=1, weight_bits=UNPACKED)
        yield dataclasses.replace(plain, batch_size=batch_size), True
        return
    batches = [batch_size, options.batch_size or device_count * (options.microbatches or 1)]
    order = [(rung, batch) for batch in batches for rung in _CHEAP]
    order += [(rung, batch) for rung in _COSTLY for batch in batches]
    named_bits = options.weight_bits or (UNPACKED if options.dtype == "float32" else None)
    named_momentum = options.momentum or (options.budget and "auto")
    allowed = dict.fromkeys(
        (named_bits or bits, named_momentum or momentum, batch) for (bits, momentum), batch in order
    )
    for place, (bits, momentum, batch) in enumerate(allowed):
        rows = math.ceil(batch / device_count)
        divisors = [count for count in range(1, rows + 1) if rows % count == 0]
        for count in [options.microbatches] if options.microbatches else divisors:
            chosen = dataclasses.replace(
                options, weight_bits=bits, momentum=momentum, batch_size=batch, microbatches=count
            )
            if (place, count, bits) == (0, 1, UNPACKED):
                yield chosen, True
            yield chosen, False


def choose(trainers: list[Trainer], limit: int, measure: Callable[[Trainer], Peak]) -> Fit:
    """Each compile tells how far off the estimate is, which corrects the next guess."""
    trainers = [x for x in trainers if _offloaded(x) <= devices.host_memory() / 2] or trainers
    held: dict[tuple[object, ...], Peak] = {}

    def estimate(index: int) -> Peak:
        trainer = trainers[index]
        key = trainer.options.weight_bits, trainer.options.momentum
        if key not in held:
            held[key] = Peak._make([*map(_on_a_device, trainer.shapes), 0])
        return held[key]._replace(work=int(ratio * estimated_work(trainer)))

    peaks: dict[int, Peak] = {}
    ratio, best, last = 1.0, len(trainers), len(trainers) - 1
    if all(sum(estimate(index)[:2]) > limit for index in range(best)):
        raise _refusal(trainers[last], f"about {estimate(last)}", limit)
    for attempt in range(1, MOST_COMPILES + 1):
        # The last compile must succeed if none has, so it leaves room for a bad estimate.
        caution = 1.25 if attempt == MOST_COMPILES and best > last else 1
        untried = (index for index in range(best) if index not in peaks)
        fitting = (k for k in untried if sum((e := estimate(k))[:2]) + caution * e.work <= limit)
        index = next(fitting, last if best > last else best)
        if index in peaks:
            break
        try:
            peaks[index] = measure(trainers[index])
        except jax.errors.JaxRuntimeError as error:
            # Some compilers refuse a program that is too large, and give no figure.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            held_bytes = sum(estimate(index)[:2])
            peaks[index] = estimate(index)._replace(work=int(1.1 * max(limit - held_bytes, 0)) + 1)
        ratio = peaks[index].work / estimated_work(trainers[index])
        best = index if peaks[index].total <= limit else best
    if best > last:
        smallest = min(peaks, key=lambda index: peaks[index].total)
        raise _refusal(trainers[smallest], str(peaks[smallest]), limit)

    # The nearest better choice that was compiled says the most. Otherwise an estimate must do.
    better = max((index for index in peaks if index < best), default=best - 1)
    needed = peaks.get(better) or estimate(max(better, 0))
    reason = ""
    if best and needed.total > limit:
        about = "" if better in peaks else "about "
        reason = f"With {describe(trainers[better])}, it would take {about}{size(needed.total)}."
    return Fit(trainers[best], peaks[best], reason)


def describe(trainer: Trainer) -> str:
    names = ["batch_size", "microbatches", "weight_bits", "momentum"]
    values = {flag(name): getattr(trainer.options, name) for name in names}
    given = " ".join(f"{name} {value}" for name, value in values.items() if value)
    return given + ", holding all gradients" * trainer.holds_gradients


def compiled_peak(trainer: Trainer) -> Peak:
    print(f"Compiling the step for {describe(trainer)}.")
    used = trainer.step.memory_analysis()
    assert used is not None
    total = used.argument_size_in_bytes + used.temp_size_in_bytes
    total += used.output_size_in_bytes - used.alias_size_in_bytes
    weights, state = map(_on_a_device, trainer.shapes)
    return Peak(weights, state, total - weights - state)


def estimated_work(trainer: Trainer) -> int:
    """The bytes of activations and gradients, fitted roughly to XLA's plans for GPUs."""
    model, options, (rows, length) = trainer.model, trainer.options, trainer.batch_shape
    shapes = llama.param_shapes(model, options.dtype or "bfloat16")
    number = jnp.dtype(options.dtype or "bfloat16").itemsize
    tokens = rows * length // trainer.mesh.size
    at_once, sums = tokens // trainer.microbatches, trainer.microbatches > 1
    device = trainer.mesh.devices[0]
    widens = number == 2 and (device.platform == "cpu" or devices.lacks_bfloat16(device))
    # A gradient; its float32 sum or the unpacked weights; and a float32 copy for the products.
    copies = 1 + (2 if sums else bool(options.packed_bits)) + widens

    saved = model.depth * model.width * number * tokens - _offloaded(trainer) // trainer.mesh.size
    scores = 2 * length if model.fused_attention else 12 * model.heads * attention.QUERY_BLOCK
    layer = at_once * (number * (1 + widens) * (5 * model.hidden + 8 * model.width) + scores)
    layer += copies * streaming.nbytes(shapes["layers"]) // model.depth
    ends = copies * streaming.nbytes(shapes["embed"]) + at_once * 8 * min(model.vocabulary, 4096)
    whole = streaming.nbytes(shapes) // trainer.mesh.size * trainer.holds_gradients
    return int(1.25 * (saved + 8 * model.width * tokens + max(layer, ends)) + whole)


def _offloaded(trainer: Trainer) -> int:
    """The layers' inputs that `value_and_step` keeps in the host's memory."""
    number = jnp.dtype(trainer.options.dtype or "bfloat16").itemsize
    saved = math.prod(trainer.batch_shape) * trainer.model.depth * trainer.model.width * number
    count = trainer.microbatches
    return saved if count > 1 and saved / count > _OFFLOADED_FROM else 0


def _on_a_device(shapes: streaming.Tree) -> int:
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _refusal(trainer: Trainer, needed: str, limit: int) -> InputError:
    options = trainer.options
    is_dosa, is_few = options.optimizer == "dosa", trainer.batch_shape[0] <= trainer.mesh.size
    has_room = sum(map(_on_a_device, trainer.shapes)) < limit
    remedies = {
        "Pass --optimizer dosa, which holds few gradients.": not is_dosa,
        "Pass --dtype bfloat16, which halves the weights.": is_dosa and options.dtype == "float32",
        "Leave out --weight-bits, --momentum and --budget, with a new --output.": is_dosa
        and (options.weight_bits, options.momentum) != _COSTLY[-1],
        "Lower --batch-size, or leave it and --microbatches out.": has_room and not is_few,
        f"Pass a --context below {trainer.row_length:,}, which cuts longer chats.": has_room,
        "Choose a smaller --model.": True,
    }
    return InputError(
        f"With {describe(trainer)}, a step takes {needed}, and only {size(limit)} can be had. "
        "Try these, in order:"
        + "".join(f"\n  {remedy}" for remedy, applies in remedies.items() if applies)
    )
