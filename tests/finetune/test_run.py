"""Whole runs, with DOSA's step."""

import json
import re
import signal
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from dosa_optax.finetune import samples
from dosa_optax.finetune.data import packing
from dosa_optax.finetune.errors import InputError, Stopped
from dosa_optax.finetune.model import llama, weights
from tests.finetune import tiny


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def stop_at(last, monkeypatch):
    rows_at = packing.Deal.at

    def at(deal, step):
        if step == last:
            signal.raise_signal(signal.SIGTERM)
        return rows_at(deal, step)

    monkeypatch.setattr(packing.Deal, "at", at)


@pytest.mark.parametrize("bits", [None, pytest.param(10, marks=pytest.mark.slow)])
def test_it_learns_shows_its_work_and_exports_what_it_learned(
    finetune, options, prepare, capsys, bits
):
    tiny.save_model(Path(options.model), hidden_size=128, intermediate_size=128)
    given = {
        "optimizer": "dosa",
        "steps": None,
        "epochs": 12,
        "weight_bits": bits,
        "learning_rate": 0.01,
    }
    results = finetune(**given, replies=2, evaluate_every=10)
    assert results["heldout"]["loss"] < results["heldout_before"]["loss"] / 4
    printed = capsys.readouterr().out
    assert printed.count("Compiling") == 1
    assert len(re.findall(r"<assistant>«(?:yes)+</s>»\n", printed)) == 2

    first, *steps = metrics(options.output)
    assert first == {"step": 0, "heldout_loss": results["heldout_before"]["loss"]}
    assert steps[9].keys() == {
        *first,
        "loss",
        "learning_rate",
        "gradient_norm",
        "tokens_per_second",
    }
    assert max(each["learning_rate"] for each in steps) == pytest.approx(0.01)
    (events,) = (options.output / "tensorboard").iterdir()
    assert events.read_bytes().count(b"gradient_norm") == len(steps)

    # The mean over the held-out labels, from each example by itself.
    config = weights.load_config(options.output / "export")
    params = weights.load_params(options.output / "export", config, "bfloat16")
    data, _ = prepare(chats=options.chats)
    rows = packing.to_arrays(data.corpus, data.heldout[:, None].tolist(), (4, 16))
    loss = jax.jit(llama.loss, static_argnums=0)(config, params, rows)
    assert loss == pytest.approx(results["heldout"]["loss"], rel=5e-3)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
def test_devices_and_microbatches_change_nothing_and_a_run_moves_between_them(
    finetune, options, tmp_path, monkeypatch, capsys
):
    tiny.save_model(Path(options.model), hidden_size=128, intermediate_size=128)
    given = {"optimizer": "dosa", "dtype": "float32", "batch_size": 8, "learning_rate": 1e-3}
    given |= {"steps": 6, "momentum": "float32", "budget": "80%"}
    finetune(**given, output=tmp_path / "one")
    stop_at(3, monkeypatch)
    with pytest.raises(Stopped):
        finetune(**given, devices=4, microbatches=2)
    finetune(**given, devices=2)

    whole, first, second = map(float, re.findall(r"\(weights ([\d.]+)", capsys.readouterr().out))
    assert (first, second) == pytest.approx((whole / 4, whole / 2), abs=0.01)
    for ours, theirs in zip(metrics(options.output), metrics(tmp_path / "one"), strict=True):
        for name in ours.keys() - {"tokens_per_second"}:
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4)
    ours, theirs = (load_file(tmp_path / x / "export/model.safetensors") for x in ("run", "one"))
    chex.assert_trees_all_close(ours, theirs, atol=2e-5)


def test_a_dry_run_needs_no_weights_and_writes_nothing(finetune, options, capsys):
    Path(options.model, "model.safetensors").unlink()
    finetune(dry_run=True)
    printed = capsys.readouterr().out
    assert "Training: 36 examples of up to 16 tokens. They have 459 in all" in printed
    assert re.search(r"Plan: 12 steps of 2 x \d+ tokens.*\nMemory: ", printed)
    assert printed.endswith("<s><user>1</s>\n<assistant>«yesyes</s>»\n")
    assert not options.output.exists()


def test_what_can_be_refused_without_the_weights_is(finetune, options):
    Path(options.model, "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"(?s)can be had.*--optimizer dosa"):
        finetune(memory_gib=1e-4)
    with pytest.raises(InputError, match=r"--momentum or --budget: .*lots"):
        finetune(optimizer="dosa", budget="lots")
    tiny.write_lines(Path(options.chats[0]), "{")
    with pytest.raises(InputError, match="line 1 of"):
        finetune()


def test_replies_in_one_row_are_those_of_each_prompt_alone(options, monkeypatch):
    monkeypatch.setattr(samples, "REPLY_TOKENS", 3)
    config = weights.load_config(Path(options.model))
    params = weights.load_params(Path(options.model), config, "float32")
    prompts, logits = [[7, 8], [9, 10, 11]], jax.jit(llama.logits, static_argnums=0)
    for prompt, reply in zip(prompts, samples.complete(config, params, prompts, ()), strict=True):
        tokens = np.array([[*prompt, *reply, 0][:6]])
        rows = llama.Rows(tokens, tokens, np.arange(6)[None])
        assert logits(config, params, rows, np.arange(3) + len(prompt) - 1).argmax(-1).tolist() == [
            reply
        ]
