"""The notebooks run from top to bottom, and show what their text says that they show."""

import importlib.util
import re
import subprocess
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[2]
NAMES = ("quickstart", "inside")


def read(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.fixture
def execute(monkeypatch):
    monkeypatch.setenv("DOSA_NOTEBOOK_STEPS", "100")
    # Nearly all of the time goes to the compiler.
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def printed_text_and_picture_count(name):
        notebook = nbclient.execute(read(name), cwd=ROOT, timeout=300)
        outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
        texts = [each.get("text") or each.get("data", {}).get("text/plain") for each in outputs]
        return "\n".join(texts), sum("image/png" in each.get("data", {}) for each in outputs)

    return printed_text_and_picture_count


def test_quickstart_trains_within_its_budget(execute):
    text, pictures = execute("quickstart")
    runs = {
        name: (float(first), float(last), int(size.replace(",", "")))
        for name, first, last, size in re.findall(r"(\w+): loss (\S+) -> (\S+) with (\S+)", text)
    }
    first, last, size = runs["DOSA"]
    assert last < first / 4
    assert size <= runs["AdamW"][2] / 10
    assert re.search(r"^hidden_\d/kernel .* empirical$", text, re.MULTILINE)
    assert pictures == 1


def test_inside_promotes_the_planted_tensor_alone(execute):
    text, pictures = execute("inside")
    assert re.findall(r"^(\w+) +exact v", text, re.MULTILINE) == ["planted"]
    losses = {name: float(loss) for name, loss in re.findall(r"(.+): final loss (\S+)", text)}
    assert losses["DOSA"] < losses["anchors alone"]
    assert pictures == 4


@pytest.mark.parametrize("name", NAMES)
def test_the_saved_outputs_have_plots_and_no_errors(name):
    outputs = [output for cell in code_cells(read(name)) for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(out.output_type == "error" or out.get("name") == "stderr" for out in outputs)


@pytest.mark.parametrize("name", NAMES)
def test_the_install_cell_installs_only_a_missing_package(name, monkeypatch):
    cell, commands = code_cells(read(name))[0].source, []
    with_source = cell.replace('SOURCE = ""', 'SOURCE = "my/checkout"')
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    exec(with_source, {})
    assert not commands

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        exec(cell, {})
    exec(with_source, {})
    (command,) = commands
    assert {"pip", "install", "my/checkout"} <= set(command)
