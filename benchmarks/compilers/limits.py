"""Fails unless the step of a scanned and of a flat model compiles within fixed limits."""

import functools
import sys

import jax
import tyro

import dosa_optax as dosa
from benchmarks.compilers import machine_code, unrolled, whole_step
from benchmarks.compilers.measure import measure, operations, ptx
from benchmarks.harness.models import DEVICES, MODELS, Model, scanned_decoder
from benchmarks.harness.optimizers import OPTIMIZERS, RATE
from benchmarks.harness.tables import markdown
from benchmarks.harness.weights import parameter_count
from dosa_optax._backward.accelerators import Target
from dosa_optax.finetune.model import llama

# In bytes a parameter.
TEMPORARIES: dict[Target, float] = {"h100": 0.1, "v5e": 0.25}
BLEND_TEMPORARIES = 0.5
PACKED_PEAK = 1.85
# Of eight unrolled layers: the ordinary step, and `value_and_step`.
UNROLLED_PEAKS = {False: 3.9, True: 3.4}
OPERATIONS = {"dosa": 1200, "pool": 2550}
# For the H100, by model and optimizer. They leave about a tenth of room above today's figures.
FIGURES = "kernels", "waits", "moved", "temporaries"
LIMITS = {
    ("scanned", "dosa"): (64, 0, 13, 0.05),
    ("flat", "dosa"): (250, 0, 31, 0.05),
    # These store one tensor or group: a pool its new `v`, and a subspace its direction. The
    # largest is nearly half of the scanned model, and a quarter of the flat one.
    ("scanned", "pool"): (130, 1, 22, 0.85),
    ("flat", "pool"): (350, 1, 45, 1.05),
    ("scanned", "subspace"): (155, 0, 22, 0.85),
}


def _model() -> Model:
    """Fewer kinds of tensor compile sooner."""
    shapes, stacked = scanned_decoder(llama.LlamaConfig(8000, 1024, 2816, 16, 8, 8, 128))
    shapes["layers"] = {name: shapes["layers"][name] for name in ("up", "down", "mlp_norm")}
    del shapes["head"], stacked["head"]
    return Model(shapes, stacked)


def _packed_peak(target: Target) -> float:
    """Of a whole step on 10-bit weights, in bytes a parameter."""
    config = llama.LlamaConfig(8192, 1024, 2816, 16, 8, 8, 128)
    shapes, loss = llama.param_shapes(config), functools.partial(llama.next_token_loss, config)
    packed, tokens = jax.eval_shape(dosa.pack, shapes), jax.ShapeDtypeStruct((1, 129), "int32")
    peaks = dosa.peak_memory(loss, packed, tokens, accelerator=target, budget=0.0, max_norm=1.0)
    return peaks.dosa.total / parameter_count(shapes)


def _gpu_only(model: Model) -> list[tuple[str, float, float]]:
    # The same compiler serves a card without bfloat16 arithmetic.
    rows = [("packed, on a t4: peak", _packed_peak("t4"), PACKED_PEAK)]
    for name, limit in OPERATIONS.items():
        rows.append((f"{name}: operations", operations(OPTIMIZERS[name]()), limit))
    for early, peak in UNROLLED_PEAKS.items():
        cost = whole_step.cost(unrolled.make_step(dosa.dosa(RATE), 8, early), "h100")
        rows.append((f"unrolled{', value_and_step' * early}: peak", cost["peak, B/p"], peak))
    kernels = ptx(dosa.dosa(RATE, momentum="int8"), model.shapes)
    return [*rows, ("int8: narrowed floats", sum(map(machine_code.narrowed_floats, kernels)), 0)]


def checks(target: Target) -> list[tuple[str, float, float]]:
    """What was measured, its value and its limit."""
    model, rows = _model(), []
    models = {"scanned": model, "flat": MODELS["gpt2"]()}
    for (kind, name), limits in LIMITS.items() if target == "h100" else ():
        cost = measure(OPTIMIZERS[name](stacked=models[kind].stacked), models[kind].shapes, target)
        pairs = zip(FIGURES, limits, strict=True)
        rows += [(f"{kind}, {name}: {each}", getattr(cost, each), limit) for each, limit in pairs]
    for name in ("floor", "blend", *["pool"] * (target != "h100")):
        cost = measure(OPTIMIZERS[name](stacked=model.stacked), model.shapes, target)
        limit = BLEND_TEMPORARIES if name == "blend" else TEMPORARIES[target]
        rows.append((f"{name}: temporaries", cost.temporaries, limit))

    if target == "h100":
        rows += _gpu_only(model)

    specs = model.fsdp_specs()
    options = {"stacked": model.stacked, "sharding": dosa.Sharding(specs)}
    cost = measure(OPTIMIZERS["pool"](**options), model.shapes, target, specs)
    plan = dosa.plan(model.shapes, OPTIMIZERS["pool"](**options))
    share = 8 * (1.25 * plan.total_bytes + DEVICES * plan.floor_bytes) / plan.adamw_bytes
    smallest_shard = model.shapes["embed"].size / DEVICES
    return [
        *rows,
        *[("fsdp: waits", cost.waits, 1)] * (target == "h100"),
        ("fsdp: state", cost.state, share),
        ("fsdp: largest collective", cost.largest_collective, smallest_shard - 1),
    ]


def main(targets: tuple[Target, ...] = ("h100", "v5e")) -> None:
    """Prints each figure beside its limit."""
    found = [(target, *row) for target in targets for row in checks(target)]
    print(markdown(found, ["target", "", "value", "limit"], decimals=3))
    sys.exit(any(value > limit for *_, value, limit in found))


if __name__ == "__main__":
    tyro.cli(main)
