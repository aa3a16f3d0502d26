"""The manual's code runs, its links resolve, and the reference names everything public."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import dosa_optax as dosa
from docs import make_api

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += sorted(ROOT.glob("benchmarks/*/README.md"))


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES[1:])), ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": page.stem}
    for block in python_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)


def test_the_readme_runs_without_the_extras(tmp_path):
    extras = ["flax", "orbax", "matplotlib", "tqdm", "tyro", "tensorflow_datasets", "examples"]
    blocked = f"import sys; sys.modules.update(dict.fromkeys({extras}))"
    code = "\n".join([blocked, *python_blocks(PAGES[0])])
    environment = os.environ | {"XLA_FLAGS": ""}
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True, timeout=240
    )
    assert re.search(r"^(en|de)code.* empirical$", printed, re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def test_the_site_builds(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, timeout=240)
    assert "value_and_step" in (tmp_path / "api" / "index.html").read_text()


def test_the_reference_is_current_and_has_everything_public():
    text = make_api.PAGE.read_text()
    assert text == make_api.page(), "Run `python docs/make_api.py`."
    headings = {f"dosa_optax.{name}" for name in re.findall(r"^#+ `(.*)`", text, re.MULTILINE)}
    modules = dosa, dosa.theory, dosa.diagnostics, dosa.plots
    assert {f"{each.__name__}.{name}" for each in modules for name in each.__all__} <= headings
