"""The benchmarks of time and memory run. Their figures are not judged here."""

import json
import math
import types

import jax
import pytest

from benchmarks import speed, whole_step
from benchmarks.harness import models
from dosa_optax.finetune.model import llama

TINY = llama.LlamaConfig(64, 16, 32, 2, 2, 2, 8)


def test_the_speed_benchmark_appends_a_row_for_each_optimizer(monkeypatch, tmp_path):
    shapes = [jax.ShapeDtypeStruct((256, 256), "float32")]
    monkeypatch.setitem(models.MODELS, "tiny", lambda: models.Model(shapes))
    speed.main(("tiny",), ("floor",), rounds=1, output=tmp_path / "rows")
    rows = map(json.loads, (tmp_path / "rows").read_text().splitlines())
    sizes = {row["optimizer"]: row["state B/param"] for row in rows}
    assert sizes == pytest.approx({"adamw": 8, "floor": 4 * 512 / 256**2}, abs=0.005)


def test_a_whole_step_reports_the_devices_peak_or_says_that_it_has_none(monkeypatch):
    monkeypatch.setitem(models.DECODERS, "1b", TINY)
    monkeypatch.setattr(whole_step, "TOKENS", 8)
    device = types.SimpleNamespace(platform="cpu", device_kind="mock", memory_stats=lambda: None)
    monkeypatch.setattr(jax, "devices", lambda: [device])
    with pytest.raises(SystemExit, match="Run this on a GPU"):
        whole_step.measure("1b", "sgd")
    device.memory_stats = lambda: {"peak_bytes_in_use": 3 * 2**29}
    row = whole_step.measure("1b", "sgd")
    assert row["peak, GiB"] == 1.5
    assert row["loss"] == pytest.approx(math.log(TINY.vocabulary), abs=0.01)
