"""The choice of memory settings, with a stand-in for the compiler."""

import dataclasses
import re
import types

import jax
import numpy as np
import pytest

from dosa_optax.finetune import devices, fit, plan
from dosa_optax.finetune.devices import GIB
from dosa_optax.finetune.errors import InputError
from dosa_optax.finetune.model import llama
from dosa_optax.finetune.options import Options
from dosa_optax.finetune.saving.record import Record

EIGHT_BILLION = llama.LlamaConfig(128256, 4096, 14336, 32, 32, 8, 128)
LENGTHS = np.full(1000, 2048)
DATA = types.SimpleNamespace(
    corpus=types.SimpleNamespace(lengths=lambda: LENGTHS), train=np.arange(1000), heldout=[0]
)
SHAPES = {}


@pytest.fixture
def choose(monkeypatch):
    """The compiler finds `error` times the estimate's activations and gradients."""
    make = plan.Trainer.shapes.func

    def shapes(trainer):
        key = trainer.options.weight_bits, trainer.options.momentum
        return SHAPES.get(key) or SHAPES.setdefault(key, make(trainer))

    monkeypatch.setattr(plan.Trainer, "shapes", property(shapes))
    monkeypatch.setattr(devices, "host_memory", lambda: 64 * GIB)
    monkeypatch.setattr(fit, "estimated_work", lambda trainer: work(trainer))

    def work(trainer):
        rows, parts = trainer.batch_shape[0], trainer.microbatches
        return int(GIB * (1 + rows / parts + (parts > 1) + 15 * trainer.holds_gradients))

    def choose(gib, error=1.0, record=None, fails=lambda trainer, peak: None, **given):
        peaks = {}

        def measure(trainer):
            held = map(fit._on_a_device, trainer.shapes)
            peak = fit.Peak(*held, int(error * work(trainer)))
            if cause := fails(trainer, peak):
                raise jax.errors.JaxRuntimeError(cause)
            return peaks.setdefault(trainer, peak)

        monkeypatch.setattr(fit, "compiled_peak", measure)
        mesh, options = devices.mesh_of(jax.devices()[:1]), Options(chats=("a",), **given)
        made = plan.make(options, EIGHT_BILLION, DATA, record or Record(), mesh, int(gib * GIB))
        assert len(peaks) <= 3
        assert peaks[made.trainer].total <= gib * GIB
        assert made.trainer.holds_gradients == (gib > 45 and not given and not record)
        chosen = made.trainer.options
        return chosen.batch_size, chosen.microbatches, chosen.weight_bits, chosen.momentum

    return choose


@pytest.mark.parametrize(
    ("gib", "expected"),
    [
        (80, (8, 1, 16, "int4")),
        (30, (8, 1, 16, "int4")),
        (25, (8, 2, 16, "int4")),
        (22, (8, 8, 16, "int4")),
        (21, (8, 4, 12, "int4")),
        (17, (8, 8, 10, "int4")),
        (15.5, (1, 1, 10, "int4")),
        (15.2, (8, 8, 12, "rank8")),
        (12.5, (1, 1, 10, "rank8")),
        (11.4, (8, 8, 8, "rank8")),
    ],
)
def test_the_least_harmful_settings_that_fit_are_taken(choose, gib, expected):
    assert choose(gib) == expected


@pytest.mark.parametrize("error", [0.5, 0.9, 1.2, 1.6])
def test_three_compiles_find_a_fit_although_the_estimate_is_off(choose, error):
    for gib in np.linspace(12, 30, 10):
        choose(gib, error)


def test_it_says_what_it_chose_and_why(choose, monkeypatch):
    fits, choose_among = [], fit.choose
    monkeypatch.setattr(fit, "choose", lambda *given: fits.append(choose_among(*given)) or fits[-1])
    choose(21)
    choose(80)
    assert fit.describe(fits[0].trainer).endswith("4 --weight-bits 12 --momentum int4")
    assert re.search(r"--microbatches 2 --weight-bits 12 .* take about 21\.2\d GiB", fits[0].reason)
    assert not fits[1].reason


def test_it_goes_on_when_the_compiler_refuses_a_size_or_the_fused_kernel(choose, monkeypatch):
    def too_large(trainer, peak):
        return peak.total > 25 * GIB and "RESOURCE_EXHAUSTED"

    assert choose(25, 1.3, fails=too_large) == choose(25, 1.3) == (8, 4, 16, "int4")
    monkeypatch.setattr(devices, "fused_attention_works", lambda *_: True)
    assert choose(25, fails=lambda x, _: x.model.fused_attention and "no engine") == choose(25)
    with pytest.raises(jax.errors.JaxRuntimeError, match="another fault"):
        choose(25, fails=lambda *_: "another fault")


def test_named_options_are_obeyed_and_a_resumed_run_keeps_its_microbatches(choose):
    assert choose(80, weight_bits=8, microbatches=4) == (8, 4, 8, "int4")
    assert choose(19, weight_bits=16) == (8, 8, 16, "rank8")
    assert choose(15.5, momentum="int4", batch_size=3) == (3, 1, 8, "int4")
    assert choose(80, record=Record(devices=1, microbatches=4)) == (8, 4, 16, "int4")


def test_layer_inputs_are_not_offloaded_to_a_host_that_has_no_room(choose, monkeypatch):
    monkeypatch.setattr(devices, "host_memory", lambda: 6 * GIB)
    assert choose(22) == (1, 1, 16, "int4")


def test_a_refusal_lists_only_the_changes_that_can_help(choose):
    def remedies(gib, **given):
        with pytest.raises(InputError) as refusal:
            choose(gib, **given)
        return re.findall(r"^  .*?(--[\w-]+)", str(refusal.value), re.M)

    assert remedies(9) == ["--context", "--model"]
    assert remedies(5) == ["--model"]
    assert remedies(14, weight_bits=16) == ["--weight-bits", "--model"]


def test_the_default_rate_falls_with_the_width():
    small = dataclasses.replace(EIGHT_BILLION, width=576)
    assert (plan.default_rate(small), plan.default_rate(EIGHT_BILLION)) == (2.7e-5, 1e-5)
