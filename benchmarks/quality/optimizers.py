"""The optimizers under comparison. Add one by adding an entry to `contenders`."""

import random
from typing import Any, NamedTuple

import dosa_optax as dosa
from benchmarks.harness.training import Factory
from benchmarks.quality import peers
from benchmarks.quality.peers import WEIGHT_DECAY, adafactor, adamw
from benchmarks.quality.workload import Workload


class Contender(NamedTuple):
    factory: Factory
    rate_scale: float = 1.0
    """Where its search starts, as a multiple of the workload's `rate_guess`."""
    length: float = 1.0
    """The share of the workload's steps that it may take."""


def dosa_at(budget: str | None, **options: Any) -> Factory:
    """Under a budget, what momentum leaves is a pool."""
    options = {"promotion": budget is not None} | options
    return lambda rate, shapes: dosa.dosa(rate, weight_decay=WEIGHT_DECAY, budget=budget, **options)


def random_gain(name: str, tier: str) -> float:
    return 1 + random.Random(f"1 {name} {tier}").random()


# Alternatives to the defaults, each at a 10% budget.
VARIANTS: dict[str, dict[str, Any]] = {
    "pool-unspent": {"promotion": dosa.Promotion(max_total=0)},
    "pool-at-random": {"promotion": dosa.Promotion(score=random_gain), "momentum": "int4"},
    "one-step": {"promotion": dosa.Promotion(score="one_step"), "momentum": None},
    "paper-radius": {"radius": "paper", "momentum": None},
    "v-only": {"promotion": dosa.Promotion(tiers=("v",)), "momentum": None},
    "interval-50": {"promotion": dosa.Promotion(interval=50)},
    "no-eviction": {"promotion": dosa.Promotion(hysteresis=None)},
    "blend-only": {"alpha": 0.75, "sketch": dosa.Sketch(backend="fold", share=1), "momentum": None},
}


def contenders(workload: Workload) -> dict[str, Contender]:
    """Every optimizer by name. An entry may depend on `workload`, such as on its output layer."""
    orthogonal = dosa_at("10%", orthogonalize=workload.hidden)
    return {
        "adamw": Contender(adamw()),
        "adamw-no-momentum": Contender(adamw(b1=0.0)),
        "adafactor": Contender(adafactor(parameter_scale=False)),
        "adafactor-scaled": Contender(adafactor(parameter_scale=True), rate_scale=16),
        "adafactor-momentum": Contender(adafactor(parameter_scale=False, momentum=0.9)),
        "adafactor-scaled-momentum": Contender(
            adafactor(parameter_scale=True, momentum=0.9), rate_scale=16
        ),
        "lion": Contender(peers.lion, rate_scale=1 / 4),
        "galore": Contender(peers.galore(workload), rate_scale=2),
        "galore-10": Contender(peers.galore(workload, 0.1), rate_scale=4),
        "galore-10-optax": Contender(peers.galore(workload, 0.1, longer_side=True), rate_scale=4),
        "muon": Contender(peers.muon(workload), rate_scale=2),
        "scale": Contender(peers.scale(workload)),
        "dosa": Contender(dosa_at(None)),
        **{
            f"dosa-{share}": Contender(dosa_at(f"{share}%"))
            for share in (0, 1, 3, 5, 10, 25, 50, 100)
        },
        "dosa-10-scaled": Contender(
            dosa_at("10%", multiply_by_parameter_scale=True), rate_scale=32
        ),
        "dosa-10-orthogonal": Contender(orthogonal, rate_scale=2),
        "dosa-10-orthogonal-short": Contender(orthogonal, rate_scale=2, length=0.7),
        **{f"with-{name}": Contender(dosa_at("10%", **given)) for name, given in VARIANTS.items()},
    }
