import dataclasses
import datetime

import jax
import pytest

from dosa_optax.finetune import run, samples
from dosa_optax.finetune.data import corpus, templates
from dosa_optax.finetune.model import settings
from dosa_optax.finetune.options import Options
from tests.finetune import tiny


@pytest.fixture
def prepare(tmp_path):
    """From records, or from `chats=` or `text=`, to the run's data and its tokenizer."""

    def prepare(*records, template=tiny.APPENDING, date=datetime.date(2025, 3, 4), **given):
        folder = tiny.save_model(tmp_path / "model", template)
        if records:
            given["chats"] = (str(tiny.write_lines(tmp_path / "chats.jsonl", *records)),)
        tokenizer = templates.load_tokenizer(folder)
        template = templates.Template(tokenizer, date)
        return corpus.prepare(
            Options(**given), settings.read(folder), tokenizer, template
        ), tokenizer

    return prepare


@pytest.fixture
def show(prepare, tmp_path):
    """Each training example's text, with what the loss counts in guillemets."""

    def show(*records, **given):
        heldout = (str(tiny.write_lines(tmp_path / "heldout.jsonl", {"text": "held"})),)
        given["heldout_text" if "text" in given else "heldout_chats"] = heldout
        data, tokenizer = prepare(*records, **given)
        return [samples.marked(tokenizer, data.corpus[index]) for index in data.train]

    return show


@pytest.fixture
def options(tmp_path):
    """AdamW's step compiles the quickest, and the folder's rules do not depend on it."""
    records = (tiny.chat(str(k), "yes" * (1 + k % 3)) for k in range(40))
    return Options(
        model=str(tiny.save_model(tmp_path / "model")),
        chats=(str(tiny.write_lines(tmp_path / "chats.jsonl", *records)),),
        output=tmp_path / "run",
        optimizer="adamw",
        learning_rate=0.03,
        steps=12,
        batch_size=2,
        replies=0,
    )


@pytest.fixture(scope="session")
def compiled_steps():
    return {}


@pytest.fixture
def finetune(options, compiled_steps, monkeypatch):
    """Runs `options` with some changes. Equal steps compile once in all the tests."""
    for name in ("step", "evaluate"):
        make = getattr(run.Trainer, name).func

        def shared(trainer, name=name, make=make):
            given = [getattr(trainer.options, each) for each in (*run.DECIDING, "microbatches")]
            key = repr((name, dataclasses.replace(trainer, options=None), given))
            if key not in compiled_steps:
                compiled_steps[key] = make(trainer)
            return compiled_steps[key]

        monkeypatch.setattr(run.Trainer, name, property(shared))

    def finetune(devices=1, **changes):
        return run.run(dataclasses.replace(options, **changes), jax.devices()[:devices])

    return finetune
