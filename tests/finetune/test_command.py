import ast
import dataclasses
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import dosa_optax as dosa
from dosa_optax.finetune import command
from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.options import Options
from tests.finetune import tiny

ROOT = Path(__file__).parents[2]


def test_the_flags_of_the_released_example_still_parse():
    line = (
        "--model m --chats a b --heldout-chats c --chat-template t --optimizer dosa --budget 1% "
        "--learning-rate 1e-5 --weight-decay 0 --steps 9 --batch-size 4 --seed 1 --output run "
        "--checkpoint-every 5 --dtype bfloat16 --weight-bits 10 --microbatches 2 --context 64 "
        "--heldout-windows 8 --evaluate-every 3 --memory-gib 14 --no-fused-attention"
    )
    options = command.parse(line.split())
    assert (options.chats, options.weight_bits, options.fused_attention) == (("a", "b"), 10, False)


def test_options_come_from_yaml_and_the_command_line_wins(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("chats: [a, b]\nlearning_rate: 1e-5\nepochs: 3\nfused-attention: no\nseed: 4\n")
    expected = Options(chats=("a", "b"), learning_rate=1e-5, fused_attention=False, config=path)
    assert command.parse(["--config", str(path)]) == dataclasses.replace(expected, epochs=3, seed=4)
    given = [f"--config={path}", "--steps", "7", "--seed", "0"]
    assert command.parse(given) == dataclasses.replace(expected, steps=7)
    for text, cause in (
        ("lr: 1", "'lr', which is no option"),
        ("- a", "lines such"),
        ("a: [", "read"),
    ):
        path.write_text(text)
        with pytest.raises(SystemExit, match=f"error: --config: .*{cause}"):
            command.main(["--config", str(path)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chats": ()}, "--chats or --text"),
        ({"text": ("notes",)}, "not both"),
        ({"chats": (), "text": ("a",), "chat_template": "t"}, "--chat-template need --chats"),
        ({"heldout_text": ("notes",)}, "--heldout-text needs --text"),
        ({"memory_gib": 0}, "--memory-gib must be positive"),
        ({"learning_rate": float("nan")}, "--learning-rate must be positive"),
        ({"epochs": 1, "steps": 1}, "--epochs or --steps"),
        ({"batch_size": 3, "microbatches": 2}, "multiple of --microbatches"),
        ({"optimizer": "adamw", "weight_bits": 8}, "--weight-bits needs --optimizer dosa"),
        ({"model": "run/export", "output": Path("run")}, "would replace --model"),
    ],
)
def test_options_that_conflict_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        Options(**{"chats": ("a",)} | changes)


def test_without_the_extra_one_line_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "tyro")
    with pytest.raises(SystemExit, match=r'^[^\n]*pip install "dosa-optax\[finetune\]"$'):
        command.main([])


def test_it_uses_only_public_names_and_neither_flax_nor_pytorch():
    for path in Path(command.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"dosa_optax(\._| import _)|flax|torch", ast.unparse(node))
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "dosa":
                assert node.attr in dosa.__all__


@pytest.fixture
def quick_children(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace("count=8", "count=1"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.mark.slow
def test_the_notebook_exports_a_tiny_model(tmp_path, monkeypatch, quick_children):
    monkeypatch.setenv("DOSA_NOTEBOOK_MODEL", str(tiny.save_model(tmp_path / "model")))
    monkeypatch.setenv("DOSA_NOTEBOOK_STEPS", "4")
    notebook = nbformat.read(ROOT / "notebooks" / "finetune.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    assert "model.safetensors" in notebook.cells[-1].outputs[0].text
    assert json.loads((tmp_path / "run" / "results.json").read_text())["heldout"]["step"] == 4


DYING = """
import os, signal, sys
from dosa_optax.finetune import command
def die(event, arguments):
    if event == "os.rename" and str(arguments[0]).endswith(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(die)
command.main(sys.argv[2:])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("renamed", "saved"), [("draft/8", 4), ("checkpoints/4", 8)])
def test_a_killed_run_loses_nothing_saved(
    finetune, options, capsys, quick_children, renamed, saved
):
    given = ["--model", options.model, "--chats", *options.chats, "--output", options.output]
    given += "--optimizer adamw --learning-rate 0.03 --steps 12 --batch-size 2".split()  # noqa: SIM905
    killed = subprocess.run(
        [sys.executable, "-c", DYING, renamed, *given, "--checkpoint-every", "4"]
    )
    assert killed.returncode == -signal.SIGKILL
    finetune()
    assert f"from step {saved} of 12" in capsys.readouterr().out
    assert os.listdir(options.output / "checkpoints") == ["12"]
