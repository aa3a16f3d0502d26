"""A run that is killed, or that an earlier version began, goes on from its checkpoint."""

import dataclasses
import os
import signal
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import checkpoints, loop
from examples.cli import InputError
from examples.options import TrainOptions

DATA = np.arange(8, dtype=np.float32)
TASK = loop.Task(lambda w, _, x, key: (jnp.mean((w - x) ** 2), None), None, DATA, DATA)
SETTINGS = {"optimizer": "adamw", "learning_rate": 0.1, "steps": 30, "batch_size": 2}


def train(output, options=TrainOptions, **changes):
    given = options(**SETTINGS, checkpoint_every=10, output=output, **changes)
    return loop.train(TASK, jnp.zeros(2), None, given)


@pytest.mark.parametrize(
    ("event", "place", "saved"),
    [("os.rename", "/20.orbax", 10), ("os.rmdir", "", 20)],
    ids=["while-saving", "while-removing-the-last"],
)
def test_a_killed_run_loses_nothing_saved(tmp_path, monkeypatch, event, place, saved):
    command = [sys.executable, "-m", "tests.examples.test_resuming", tmp_path, event, place]
    killed = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=240)
    assert killed.returncode == -signal.SIGKILL
    unbroken, starts, batches = train(None), [], loop.batches
    monkeypatch.setattr(loop, "batches", lambda *given: starts.append(given[-1]) or batches(*given))
    chex.assert_trees_all_equal(train(tmp_path), unbroken)
    assert starts == [saved]
    assert os.listdir(tmp_path / "checkpoints") == ["30"]


def test_restoring_frees_the_fresh_state_first(tmp_path, monkeypatch):
    train(tmp_path)
    params, freed, restore = jnp.zeros(2), [], checkpoints.ocp.args.StandardRestore
    monkeypatch.setattr(
        checkpoints.ocp.args,
        "StandardRestore",
        lambda state: freed.append(params.is_deleted()) or restore(state),
    )
    loop.train(TASK, params, None, TrainOptions(**SETTINGS, output=tmp_path))
    assert freed == [True]


def test_an_option_that_is_newer_than_the_checkpoint_had_its_default(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Newer(TrainOptions):
        chats: tuple[Path, ...] = ()
        memory: int = dataclasses.field(default=1, metadata=checkpoints.MAY_CHANGE)

    first = train(tmp_path)
    chex.assert_trees_all_equal(train(tmp_path, Newer, memory=2), first)
    with pytest.raises(InputError, match=r"--chats \[\], not"):
        train(tmp_path, Newer, chats=(Path("mine"),))


if __name__ == "__main__":
    output, fatal, place = sys.argv[1:]

    def die(event, arguments):
        if event == fatal and place in str(arguments[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    # As the tests compile, so that the bits agree.
    jax.config.update("jax_disable_most_optimizations", True)
    sys.addaudithook(die)
    train(Path(output))
