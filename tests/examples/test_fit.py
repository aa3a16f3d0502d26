import re
import types

import jax
import pytest

from examples import fit
from examples.cli import InputError
from examples.options import TrainOptions

PEAK = fit.Peak(weights=15 * fit.GIB, state=4 * fit.GIB, work=3 * fit.GIB)


def remedies(memory_gib, optimizer="dosa", dtype="bfloat16", microbatches=8):
    options = TrainOptions(optimizer=optimizer, learning_rate=1, steps=1, batch_size=8)
    with pytest.raises(InputError) as refusal:
        fit.check(PEAK, memory_gib, options, dtype, microbatches)
    return re.findall(r"^  \w+ (?:a smaller )?(--[\w-]+(?: \w+)?)", str(refusal.value), re.M)


def test_a_refusal_lists_only_the_changes_that_can_help():
    last = ["--context or", "--weight-bits 10", "--model"]
    assert remedies(21) == ["--budget 3072MiB", *last]
    assert remedies(17, microbatches=2) == ["--microbatches 8", "--budget", *last]
    assert remedies(14, dtype="float32") == ["--dtype bfloat16", *last[1:]]
    assert remedies(21, optimizer="adamw") == ["--optimizer dosa", *last[1:]]


def test_the_limit_is_the_devices_unless_one_is_named(monkeypatch, capsys):
    card = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 20 * fit.GIB})
    monkeypatch.setattr(jax, "devices", lambda: [card])
    assert remedies(None)[0] == "--budget 2048MiB"
    fit.check(PEAK, 22, TrainOptions(learning_rate=1, steps=1, batch_size=1), "bfloat16", 1)
    assert "fits in 22.00 GiB" in capsys.readouterr().out
