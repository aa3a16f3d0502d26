"""Tokens for each second of CPU time, not counting padding, when fine-tuning SmolLM2-135M.

python -m benchmarks.docstring_chats chats.jsonl
python -m benchmarks.finetune_speed dosa chats.jsonl
python -m benchmarks.finetune_speed trl chats.jsonl    # in an environment with `trl`

Each contender has its defaults, and trains every weight. The first step does not count.
"""

import argparse
import datetime
import json
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 2000

Marks = list[tuple[float, int]]
"""The CPU time and the tokens so far, after each step."""


def dosa(chats: Path, changes: dict[str, object]) -> Marks:
    import jax

    from dosa_optax.finetune import devices, plan
    from dosa_optax.finetune.data import corpus, packing, templates
    from dosa_optax.finetune.model import weights
    from dosa_optax.finetune.options import Options
    from dosa_optax.finetune.saving.record import Record

    options = Options(model=MODEL, chats=(str(chats),), **changes)  # type: ignore[arg-type]
    folder, machine = weights.find_model(MODEL), jax.devices()
    config, tokenizer = weights.load_config(folder), templates.load_tokenizer(folder)
    template = templates.Template(tokenizer, datetime.date.today())
    data, limit = corpus.prepare(options, config, tokenizer, template), devices.host_memory()
    made = plan.make(options, config, data, Record(), devices.mesh_of(machine), limit)
    trainer, marks, tokens = made.trainer, Marks(), 0
    dtype, placed = trainer.shapes.params["norm"].dtype, trainer.shardings.params
    state = trainer.init(weights.load_params(folder, config, dtype, None, placed))
    while not marks or tokens - marks[0][1] < TOKENS:
        rows = made.deal.at(step := len(marks) + 1)
        batch = packing.to_arrays(data.corpus, rows, trainer.batch_shape)
        state, _ = jax.block_until_ready(trainer.step(state, batch, step))
        tokens += sum(int(data.corpus.lengths()[row].sum()) for row in rows)
        marks.append((time.process_time(), tokens))
    return marks


def trl(chats: Path, changes: dict[str, object]) -> Marks:
    import datasets
    from trl import SFTConfig, SFTTrainer

    def as_messages(row: dict[str, str]) -> dict[str, list[dict[str, str]]]:
        roles = {"prompt": "user", "completion": "assistant"}
        return {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}

    class Timed(SFTTrainer):
        def log(self, logs: dict[str, float], *rest: object) -> None:
            super().log(logs, *rest)
            if "loss" not in logs:
                return
            marks.append((time.process_time(), int(self.state.log_history[-1]["num_tokens"])))
            self.control.should_training_stop = marks[-1][1] - marks[0][1] >= TOKENS

    rows = [as_messages(json.loads(line)) for line in chats.read_text().splitlines()]
    marks = Marks()
    with tempfile.TemporaryDirectory() as folder:
        given = {"use_cpu": True, "logging_steps": 1, "save_strategy": "no"} | changes
        Timed(
            MODEL, SFTConfig(folder, **given), train_dataset=datasets.Dataset.from_list(rows)
        ).train()
    return marks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=["dosa", "trl"])
    parser.add_argument("chats", type=Path)
    parser.add_argument("changes", nargs="?", type=json.loads, default={}, help="options, as JSON")
    given = parser.parse_args()
    first, *_, last = {"dosa": dosa, "trl": trl}[given.contender](given.chats, given.changes)
    speed = (last[1] - first[1]) / (last[0] - first[0])
    print(f"{given.contender} {given.changes}: {speed:.1f} tokens a second of CPU time")


if __name__ == "__main__":
    main()
