"""A small set of chats that needs no download: questions that Python's docstrings answer.

The replies are the Python authors' own words. The questions come from one template.
"""

import importlib
import inspect
import json
from pathlib import Path

MODULES = """argparse ast base64 calendar cmath codecs collections csv datetime decimal difflib dis
email.utils fnmatch functools gzip heapq inspect io ipaddress itertools json logging math operator
os os.path pathlib pickle random re shutil socket statistics string subprocess tarfile tempfile
textwrap threading time traceback typing unicodedata unittest urllib.parse uuid zipfile""".split()  # noqa: SIM905


def write_chats(path: Path) -> None:
    """One line for each distinct first paragraph of a public function's or class's docstring."""
    questions: dict[str, str] = {}
    for module in MODULES:
        for name, member in inspect.getmembers(importlib.import_module(module), callable):
            reply = " ".join((inspect.getdoc(member) or "").split("\n\n")[0].split())
            if not name.startswith("_") and 20 < len(reply) < 200 and reply.endswith("."):
                questions.setdefault(reply, f"What is Python's {module}.{name}?")
    lines = (
        json.dumps({"prompt": prompt, "completion": reply}) for reply, prompt in questions.items()
    )
    path.write_text("\n".join(lines) + "\n")
