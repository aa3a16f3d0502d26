"""The optimizer step under XLA's compilers for an H100 and a TPU v5e. It needs no device.

pip install -e ".[gpu-compiler,tpu-compiler]"
python -m benchmarks.compilers --models decoder-1b --optimizers adafactor dosa
"""

from pathlib import Path
from typing import Any

import tyro

import dosa_optax as dosa
from benchmarks.compilers.measure import measure
from benchmarks.harness.cli import require_known
from benchmarks.harness.models import MODELS
from benchmarks.harness.optimizers import OPTIMIZERS
from benchmarks.harness.tables import markdown
from dosa_optax._backward.accelerators import Target


def main(
    models: tuple[str, ...] = ("gpt2", "decoder-1b"),
    optimizers: tuple[str, ...] = ("adamw", "adafactor", "dosa", "pool", "subspace", "floor"),
    targets: tuple[Target, ...] = ("h100", "v5e"),
    fsdp: bool = False,
    dump: Path | None = None,
) -> None:
    """Prints a Markdown table for each model and target. Only compile time is a timing.

    Args:
        models: names from harness/models.py.
        optimizers: names from harness/optimizers.py.
        targets: the accelerators.
        fsdp: shard the parameters over eight devices, and report one device's figures.
        dump: a folder to write the optimised HLO to, and the modelled time of each GPU kernel.
    """
    require_known("--models", models, MODELS)
    require_known("--optimizers", optimizers, OPTIMIZERS)
    for model_name in models:
        model = MODELS[model_name]()
        specs = model.fsdp_specs() if fsdp else None
        for target in targets:
            # A compiler's first use loads it, which is no optimizer's cost.
            measure(OPTIMIZERS["sgd"](), model.shapes, target, specs)
            rows = []
            for name in optimizers:
                tx = OPTIMIZERS[name](
                    stacked=model.stacked, sharding=specs and dosa.Sharding(specs)
                )
                cost = measure(tx, model.shapes, target, specs, model_time=target == "h100")
                row: dict[str, Any] = {"optimizer": name, "state, B/p": cost.state}
                row["temporaries, B/p"] = cost.temporaries
                if target == "v5e":
                    row["Mcycles"] = cost.cycles / 1e6
                else:
                    row |= {"moved, B/p": cost.moved, "launches": cost.kernels, "waits": cost.waits}
                    row["modelled ms"] = 1e3 * cost.modelled_seconds
                row["compile, s"] = cost.compile_seconds
                rows.append(row | ({"largest collective": cost.largest_collective} if fsdp else {}))
                if dump is not None:
                    dump.mkdir(parents=True, exist_ok=True)
                    (dump / f"{model_name}-{target}-{name}.hlo").write_text(cost.hlo)
                    slowest = sorted(cost.times, key=lambda kernel: -kernel.seconds)
                    table = "\n".join(map(str, slowest))
                    (dump / f"{model_name}-{target}-{name}.txt").write_text(table)
            print(f"\n{model_name}, {target}\n\n{markdown(rows)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
