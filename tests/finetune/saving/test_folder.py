"""The command loses nothing: not the user's files, not a checkpoint, and not a step."""

import dataclasses
import datetime
import errno
import json
import os
import shutil
import signal
import types
from pathlib import Path

import pytest

from dosa_optax.finetune import loop, streaming
from dosa_optax.finetune.data import packing
from dosa_optax.finetune.errors import InputError, Stopped
from dosa_optax.finetune.saving import folder, record
from tests.finetune import tiny

WEIGHTS = Path("export", "model.safetensors")


def contents(path):
    return {x.relative_to(path): x.read_bytes() for x in path.rglob("*") if x.is_file()}


def saved_steps(options):
    return os.listdir(options.output / "checkpoints")


@pytest.fixture
def at_step(monkeypatch):
    """Does something once, while that step is under way."""
    actions, rows_at = {}, packing.Deal.at

    def at(deal, step):
        actions.pop(step, lambda: None)()
        return rows_at(deal, step)

    monkeypatch.setattr(packing.Deal, "at", at)
    return actions.__setitem__


def crash():
    raise MemoryError


@pytest.mark.parametrize(
    "name",
    ["export/mine.txt", "results.json", "metrics.jsonl", "tensorboard/a", "checkpoints/1000/a.pt"],
)
def test_the_users_files_are_never_removed_or_overwritten(finetune, options, name):
    (options.output / name).parent.mkdir(parents=True, exist_ok=True)
    (options.output / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name.partition('/')[0]} was not written by this"):
        finetune()
    assert contents(options.output) == {Path(name): b"mine"}


def test_files_that_appear_later_are_safe_too(finetune, options, at_step):
    at_step(5, lambda: (options.output / "export").write_text("mine"))
    with pytest.raises(InputError, match="export was not written by this command"):
        finetune()
    (options.output / "export").rename(options.output / "notes")
    results = finetune()
    (options.output / "export" / "README.md").write_text("mine")
    before = contents(options.output)
    assert finetune() == results
    assert contents(options.output) == before
    (options.output / "checkpoints" / "1000").mkdir()
    with pytest.raises(InputError, match="1000 was not written by this command"):
        finetune()


def test_data_template_and_model_are_known_by_their_contents(finetune, options, tmp_path, capsys):
    results = finetune()
    moved = shutil.copyfile(options.chats[0], tmp_path / "moved.jsonl")
    copy = shutil.copytree(options.model, tmp_path / "copy")
    assert finetune(chats=(str(moved),), model=str(copy), learning_rate=None) == results
    assert "finished already" in capsys.readouterr().out

    moved.write_text(moved.read_text().replace("yesyesyes", "yesyesyep", 1))
    (tmp_path / "mine.jinja").write_text(tiny.APPENDING.replace("<s>", ""))
    for changes, cause in [
        ({"chats": (str(moved),)}, "other data"),
        ({"chat_template": tmp_path / "mine.jinja"}, "another template"),
        ({"model": str(tiny.save_model(copy, seed=1))}, "another --model"),
        ({"learning_rate": 0.1}, "--learning-rate 0.03, not 0.1"),
        ({"steps": None, "epochs": 3}, "no --epochs, not 3"),
    ]:
        with pytest.raises(InputError, match=cause):
            finetune(**changes)


def test_without_an_output_the_model_is_saved(finetune, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finetune(output=None)
    assert (tmp_path / "runs" / "model-chats" / WEIGHTS).is_file()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_run_goes_on_as_if_unbroken(
    finetune, options, at_step, tmp_path, capsys, number
):
    finetune(output=tmp_path / "unbroken")
    at_step(5, lambda: signal.raise_signal(number))
    with pytest.raises(Stopped, match="saved at step 5"):
        finetune()
    finetune()
    assert "from step 5 of 12" in capsys.readouterr().out
    assert (options.output / WEIGHTS).read_bytes() == (tmp_path / "unbroken" / WEIGHTS).read_bytes()


def test_it_saves_by_the_clock_and_by_steps(finetune, options, at_step, monkeypatch):
    now = [0]
    monkeypatch.setattr(loop.time, "monotonic", lambda: now[0])
    at_step(3, lambda: now.__setitem__(0, 21 * 60))
    at_step(6, crash)
    with pytest.raises(MemoryError):
        finetune()
    assert saved_steps(options) == ["3"]
    at_step(11, crash)
    with pytest.raises(MemoryError):
        finetune(checkpoint_every=4)
    assert saved_steps(options) == ["8"]
    finetune()
    lines = (options.output / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [*range(13)]


def test_a_run_resumed_on_another_day_has_the_same_tokens(finetune, options, at_step, monkeypatch):
    def today_is(*day):
        date = types.SimpleNamespace(today=lambda: datetime.date(*day))
        monkeypatch.setattr(record, "datetime", types.SimpleNamespace(date=date))

    # As long as the plain template, so that the compiled step serves again.
    tiny.save_tokenizer(
        Path(options.model), tiny.APPENDING.replace("<s>", "{{ strftime_now('%w') }}")
    )
    today_is(2025, 1, 1)
    at_step(5, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Stopped):
        finetune()
    today_is(2025, 1, 2)
    assert finetune()["heldout"]["step"] == 12


@pytest.mark.parametrize(
    ("spoiled", "sign"), [(float("inf"), "not finite"), (1e6, "held-out loss")]
)
def test_a_last_step_that_diverges_fails_and_its_advice_works(
    finetune, options, monkeypatch, capsys, spoiled, sign
):
    save = loop.Loop._save

    def spoiling(self, state, step, heldout):
        if step == 12:
            state = state._replace(params=state.params | {"norm": state.params["norm"] * spoiled})
        save(self, state, step, None)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "_save", spoiling)
        with pytest.raises(InputError, match=f"step 12 .*{sign}.*--learning-rate 0.003.* step 8"):
            finetune(checkpoint_every=8)
    assert saved_steps(options) == ["8"]
    assert not (options.output / "export").exists()
    assert finetune(learning_rate=0.003)["settings"]["learning_rate"] == 0.003
    assert "from step 8 of 12" in capsys.readouterr().out


@pytest.mark.slow
def test_a_rate_that_diverges_at_once_can_be_lowered_in_the_same_folder(finetune):
    with pytest.raises(InputError, match=r"diverged.*lower rate"):
        finetune(learning_rate=1e30)
    results = finetune()
    assert results["heldout"]["loss"] < results["heldout_before"]["loss"] / 2


@pytest.mark.slow
@pytest.mark.parametrize(("place", "saved"), [("12/optimizer", "8"), ("export/model", "12")])
def test_a_full_disk_spoils_nothing(finetune, options, monkeypatch, tmp_path, place, saved):
    write = streaming.write

    def failing(path, tensors):
        write(path, tensors)
        if place in path.as_posix():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(streaming, "write", failing)
        with pytest.raises(InputError, match=f"No space left.*Step {saved} is saved"):
            finetune(checkpoint_every=8)
    assert saved_steps(options) == [saved]
    assert not (options.output / "export").exists()
    finetune()
    finetune(output=tmp_path / "unbroken")
    assert contents(options.output / "export") == contents(tmp_path / "unbroken" / "export")


def test_room_on_the_disk_is_checked_before_the_weights_are_needed(finetune, options, monkeypatch):
    Path(options.model, "model.safetensors").unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100_000))
    with pytest.raises(InputError, match=r"the export need 0.14 MiB.* 0.10 MiB free"):
        finetune()


def test_two_runs_do_not_share_a_folder(finetune, options):
    other = folder.Folder(dataclasses.replace(options))
    with other.locked(), pytest.raises(InputError, match="another run is using"):
        finetune()
