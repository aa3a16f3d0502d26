"""The checkpoints of release 0.1.0's `examples.finetune_llama` resume whole."""

import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import dosa_optax as dosa
from dosa_optax.finetune import run
from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.options import Options
from dosa_optax.finetune.saving import release_0_1

FIXTURE = Path(__file__).parents[2] / "fixtures" / "finetune-0.1.0"
FACTS = json.loads((FIXTURE / "facts.json").read_text())
KEPT = "step", "pages_used", "promotions", "rounds", "unclipped_norm"


@pytest.fixture
def resume(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "runs"))

    def resume(name, **changes):
        given = {"model": "model", "chats": ("./chats.jsonl",), "output": Path(name), "replies": 0}
        return run.run(Options(**given | changes), jax.devices()[:1])

    return resume


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTS)
def test_weights_state_and_step_are_whole_and_the_run_goes_on(resume, monkeypatch, name):
    restore, found = release_0_1.restore, {}

    def watched(*arguments):
        state = restore(*arguments)
        tensors = jax.tree.leaves(dosa.unpack(state.params))
        found["sums"] = [np.abs(np.float64(each)).sum() for each in tensors]
        found.update({key: float(x) for key, x in dosa.metrics(state.opt_state).items()})
        return state

    monkeypatch.setattr(release_0_1, "restore", watched)
    results, facts = resume(name, steps=20, learning_rate=0.01), FACTS[name]
    np.testing.assert_allclose(found["sums"], facts["weight_sums"], rtol=1e-12)
    assert {key: found[key] for key in KEPT} == {key: facts["metrics"][key] for key in KEPT}
    assert results["heldout_before"]["step"] == 12
    assert results["heldout"]["loss"] < facts["final_heldout_loss"]
    assert os.listdir(Path(name, "checkpoints")) == ["20"]

    # Its next checkpoint opens too.
    exported = Path(name, "export").rename("first")
    resume(name)
    for path in exported.iterdir():
        assert path.read_bytes() == Path(name, "export", path.name).read_bytes()


def test_another_run_or_the_users_export_is_refused(resume):
    with pytest.raises(InputError, match=r"--chats chats\.jsonl"):
        resume("default", chats=("other.jsonl",))
    with pytest.raises(InputError, match="--weight-bits 10, not 8"):
        resume("packed", weight_bits=8)
    Path("default", "export").write_text("mine")
    with pytest.raises(InputError, match="export was not written by this command"):
        resume("default")
