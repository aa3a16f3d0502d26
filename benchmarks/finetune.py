"""Fine-tuning SmolLM2 in bfloat16 inside the backward pass, against AdamW in float32.

python -m benchmarks.finetune    # on chats made from Python's docstrings
python -m benchmarks.finetune --text wiki.train.raw --heldout-text wiki.test.raw
"""

import dataclasses
import hashlib
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

import jax

from benchmarks.docstring_chats import write_chats
from benchmarks.harness import cli, text
from benchmarks.harness.records import Records
from benchmarks.harness.sweep import SEEDS, TUNING_SEED, best_rate, heldout_loss
from benchmarks.harness.tables import markdown
from benchmarks.paper.options import RESULTS
from dosa_optax.finetune import options as command_options
from dosa_optax.finetune import run

CONTENDERS: dict[str, dict[str, Any]] = {
    "adamw-float32": {"optimizer": "adamw", "dtype": "float32"},
    "dosa-bfloat16": {"optimizer": "dosa", "dtype": "bfloat16"},
}
LENGTH: dict[str, Any] = {"steps": 30, "batch_size": 2, "context": 128, "heldout_windows": 16}
CHAT_LENGTH = {"context": 64, "heldout_windows": 24}


@dataclasses.dataclass(frozen=True)
class Options:
    """Runs the fine-tuner over rates and seeds. Repeating the command resumes it."""

    text: tuple[Path, ...] = ()
    """Text files to train on. Without them it trains on chats made from Python's docstrings."""
    heldout_text: tuple[Path, ...] = ()
    """Text files to evaluate on."""
    results: Path = RESULTS
    """The folder of recorded runs."""


def _row(name: str, data: dict[str, Any], records: Records) -> list[str]:
    def loss(rate: float, seed: int) -> float:
        key = {"optimizer": name, "rate": rate, "seed": seed}
        if not records.matching(**key):
            given: dict[str, Any] = LENGTH | data | CONTENDERS[name]
            with tempfile.TemporaryDirectory() as output:
                given |= {"learning_rate": rate, "seed": seed, "output": Path(output), "replies": 0}
                results = run.run(command_options.Options(**given), jax.local_devices())
            records.append(**key, loss=results["heldout"]["loss"])
        return heldout_loss(records.matching(**key)[0])

    rate = best_rate(lambda rate: loss(rate, TUNING_SEED), 2e-4)
    losses = [loss(rate, seed) for seed in SEEDS]
    spread = statistics.stdev(losses) if all(map(math.isfinite, losses)) else math.nan
    return [name, f"{statistics.fmean(losses):.4f} ± {spread:.4f}", f"{rate:g}"]


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data: dict[str, Any] = {"text": options.text, "heldout_text": options.heldout_text}
        texts = tuple(
            text.read_texts(paths, "--" + name.replace("_", "-")) for name, paths in data.items()
        )
        if not options.text:
            write_chats(chats := Path(folder, "chats.jsonl"))
            data, texts = data | {"chats": (chats,), **CHAT_LENGTH}, (chats.read_text(),)
        setup = hashlib.sha256(repr((texts, LENGTH)).encode()).hexdigest()[:8]
        name = "finetune-command-text.jsonl" if options.text else "finetune-command-chats.jsonl"
        records = Records(options.results / name, setup)
        rows = [_row(name, data, records) for name in CONTENDERS]
    print(markdown(rows, ["Optimizer", "Held-out loss", "Rate"]))


if __name__ == "__main__":
    cli.run(main, Options)
