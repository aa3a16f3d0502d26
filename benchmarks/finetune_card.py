"""A whole run of `dosa-finetune` on a card, with random weights in the shape of Llama-3.1-8B.

python -m benchmarks.finetune_card FOLDER --memory-gib 21 --steps 8

Options after FOLDER go to the command. FOLDER needs 52 GB, and keeps the model for the next run.
Each line of output has the time, and the most host memory in use since the line before.
"""

import argparse
import json
import math
import string
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import psutil
import safetensors.numpy
import tokenizers

from dosa_optax.finetune.devices import GIB
from dosa_optax.finetune.model import settings, weights

SETTINGS = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}{{ m.content }}</s>{% endfor %}"
    "{{ 'a' if add_generation_prompt }}"
)
LONGEST, CHATS = 4096, 2000


def write_model(folder: Path) -> None:
    """Its tokenizer has a token for each letter."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(SETTINGS))
    letters = {letter: k for k, letter in enumerate(["</s>", *string.ascii_lowercase])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    given = {"tokenizer_class": "TokenizersBackend", "chat_template": TEMPLATE, "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(given))
    # Drawing eight billion numbers would take longer than the run. A prime count shifts each row.
    noise = np.random.default_rng(0).normal(0, 0.02, 10_000_019).astype(jnp.bfloat16)
    for index, (name, _, _, shape) in enumerate(weights.pieces(settings.read(folder))):
        drawn = np.resize(np.roll(noise, 1000 * index), math.prod(shape)).reshape(shape)
        tensor = drawn if len(shape) > 1 else np.ones_like(drawn)
        safetensors.numpy.save_file({name: tensor}, folder / f"model-{index}.safetensors")


def write_chats(path: Path) -> None:
    rng = np.random.default_rng(0)
    sizes = np.minimum(rng.lognormal(6, 1, CHATS).astype(int) + 1, LONGEST - 5)
    replies = ((string.ascii_lowercase * size)[:size] for size in sizes)
    path.write_text("".join(json.dumps({"prompt": "go", "completion": x}) + "\n" for x in replies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    given, rest = parser.parse_known_args()
    model, chats = given.folder / "model", given.folder / "chats.jsonl"
    if not model.exists():
        write_model(model)
        write_chats(chats)
    command = [sys.executable, "-um", "dosa_optax.finetune", "--model", model, "--chats", chats]
    command += ["--output", given.folder / "run", "--heldout-windows", "16", *rest]
    run = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    start, used = time.monotonic(), [0]

    def relay() -> None:
        for line in filter(str.strip, run.stdout):
            print(f"{time.monotonic() - start:4.0f} s {max(used) / GIB:5.2f} GiB  {line}", end="")
            del used[:-1]

    reader = threading.Thread(target=relay)
    reader.start()
    while run.poll() is None:
        used.append(run.memory_info().rss)
        time.sleep(0.02)
    reader.join()
    if run.returncode:
        sys.exit(run.returncode)


if __name__ == "__main__":
    main()
