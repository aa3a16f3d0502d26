"""A small set of chats that needs no download: questions that Python's docstrings answer.

python -m benchmarks.docstring_chats chats.jsonl

The replies are the Python authors' own words. The questions come from one template.
"""

import importlib
import inspect
import json
import sys
from collections.abc import Iterator
from pathlib import Path

MODULES = """argparse ast base64 calendar cmath codecs collections csv datetime decimal difflib dis
email.utils fnmatch functools gzip heapq inspect io ipaddress itertools json logging math operator
os os.path pathlib pickle random re shutil socket statistics string subprocess tarfile tempfile
textwrap threading time traceback typing unicodedata unittest urllib.parse uuid zipfile""".split()  # noqa: SIM905


def _docstrings() -> Iterator[tuple[str, str]]:
    for module in MODULES:
        for name, member in inspect.getmembers(importlib.import_module(module), callable):
            if not name.startswith("_"):
                yield f"What is Python's {module}.{name}?", inspect.getdoc(member) or ""


def _write(path: Path, chats: list[tuple[str, str]], every: int) -> None:
    questions: dict[str, str] = {}
    for prompt, reply in chats:
        questions.setdefault(reply, prompt)
    records = [{"prompt": prompt, "completion": reply} for reply, prompt in questions.items()]
    path.write_text("".join(json.dumps(record) + "\n" for record in records[::every]))


def write_chats(path: Path) -> None:
    """One line for each distinct first paragraph of a public function's or class's docstring."""
    chats = [(prompt, " ".join(text.split("\n\n")[0].split())) for prompt, text in _docstrings()]
    _write(path, [chat for chat in chats if 20 < len(chat[1]) < 200 and chat[1].endswith(".")], 1)


def write_uneven_chats(path: Path) -> None:
    """Every twelfth whole docstring, from one line to a page."""
    _write(path, [chat for chat in _docstrings() if 20 < len(chat[1]) < 2000], 12)


if __name__ == "__main__":
    write_uneven_chats(Path(sys.argv[1]))
