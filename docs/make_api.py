"""Writes `api.md` from the docstrings: `python docs/make_api.py`."""

import functools
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

import dosa_optax as dosa

PAGE = Path(__file__).with_name("api.md")
# Each section's title, its first words, and its names.
SECTIONS = [
    (
        "Optimizers",
        "`pins`, `sharding`, `promotion` and `sketch` may also be mappings of their fields, as "
        "from a YAML file.",
        "dosa scale_by_dosa Promotion Pins Stacked Sharding Sketch",
    ),
    (
        "The whole step",
        "[Out of memory](memory.md) and [Will it fit?](fit.md) show these in use.",
        "value_and_step Step Explanation find_stacked peak_memory Peaks Peak "
        "chunked_cross_entropy pack Packed unpack unpacking",
    ),
    (
        "Looking inside",
        "These describe a state before and during a run.",
        "plan Plan PlanRow metrics with_norms report Report Holding",
    ),
    (
        "State and weights",
        "[Checkpoints](checkpoints.md) and [Sharding](sharding.md) show the first four in use.",
        "check_state convert migrate state_shardings stochastic_round apply_updates",
    ),
    (
        "Stages",
        "Each is a `GradientTransformation` with its own allowance. They must be adjacent and "
        "[in this order](paper.md#the-four-stages), and the middle two may be left out. Give all "
        "of them the same `stacked`, `kernel_axes`, `pins` and `sharding`.",
        "factored_anchor sketch_moments lcb_select anchored_blend",
    ),
    (
        "The paper's tools",
        "[The paper in code](paper.md) says which equation each one is. The plots need the "
        "`plots` extra.",
        "predicted_descent observe calibrate choose_step_size choose_clipping choose_rule theory "
        "diagnostics plots",
    ),
]
# The methods and properties that are meant for users.
MEMBERS = {"Step": "explain", "Peaks": "fits adamw largest_budget"}
_PARSING: Any = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}


def _signature(name: str, function: Any) -> str:
    whole = inspect.signature(function)
    shown = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    text = f"{name}{whole.replace(parameters=shown, return_annotation=whole.empty)}"
    return f"```text\n{textwrap.fill(text, 100, subsequent_indent='    ')}\n```"


def _paragraphs(docstring: str) -> Iterator[str]:
    for section in griffe.Docstring(docstring).parse("google", **_PARSING):
        if isinstance(section, griffe.DocstringSectionText):
            yield section.value
        elif isinstance(section, griffe.DocstringSectionExamples):
            for kind, text in section.value:
                yield f"```pycon\n{text}\n```" if kind.value == "examples" else text
        elif isinstance(section, griffe.DocstringSectionReturns):
            yield "Returns: " + " ".join(_one_line(each.description) for each in section.value)
        elif isinstance(section, griffe.DocstringSectionRaises):
            for error in section.value:
                yield f"Raises `{error.annotation}`: {_one_line(error.description)}"
        else:
            yield "\n".join(f"- `{x.name}`: {_one_line(x.description)}" for x in section.value)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _entry(name: str, level: str = "###") -> Iterator[str]:
    found: Any = functools.reduce(getattr, name.split("."), dosa)
    yield f"{level} `{name}`"
    is_made_by_users = name in SECTIONS[0][2].split()
    if inspect.isfunction(found) or is_made_by_users:
        yield _signature(name, found)
    yield from _paragraphs(inspect.getdoc(found) or "")
    for member in found.__all__ if inspect.ismodule(found) else MEMBERS.get(name, "").split():
        yield from _entry(f"{name}.{member}", f"{level}#")


def page() -> str:
    parts = [
        "# API reference",
        "<!-- make_api.py writes this page. Change the docstrings instead. -->",
        "Every name here is in `dosa_optax`, and `help(dosa.NAME)` shows the same text. The "
        "examples run as tests.",
    ]
    for title, introduction, names in SECTIONS:
        parts += [f"## {title}", introduction]
        parts += [part for name in names.split() for part in _entry(name)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
