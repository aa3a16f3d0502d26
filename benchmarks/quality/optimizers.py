"""The optimizers under comparison. Add one by adding an entry to `contenders`."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import dosa_optax as dosa
from benchmarks.quality.training import Factory, Workload

WEIGHT_DECAY = 1e-4


class Contender(NamedTuple):
    factory: Factory
    rate_scale: float = 1.0
    """Where its search starts, as a multiple of the workload's `rate_guess`."""


def adamw(b1: float = 0.9) -> Factory:
    return lambda rate, shapes: optax.adamw(rate, b1=b1, weight_decay=WEIGHT_DECAY)


def adafactor(*, parameter_scale: bool, momentum: float | None = None) -> Factory:
    def factory(rate: optax.Schedule, shapes: Any) -> optax.GradientTransformation:
        # Adafactor's own weight decay ignores the rate. Applying both outside it gives AdamW's.
        descent = optax.adafactor(
            min_dim_size_to_factor=2,
            multiply_by_parameter_scale=parameter_scale,
            momentum=momentum,
            dtype_momentum=jnp.bfloat16,
        )
        return optax.chain(
            descent,
            optax.add_decayed_weights(-WEIGHT_DECAY),
            optax.scale_by_learning_rate(rate, flip_sign=False),
        )

    return factory


def lion(rate: optax.Schedule, shapes: Any) -> optax.GradientTransformation:
    return optax.lion(rate, weight_decay=WEIGHT_DECAY)


def galore(rate: optax.Schedule, shapes: Any) -> optax.GradientTransformation:
    """A quarter of the largest matrix's rank, with projectors renewed often for short runs."""
    largest = max(jax.tree.leaves(shapes), key=lambda shape: shape.size)
    rank = min(largest.shape) // 4
    return optax.contrib.galore(rate, rank=rank, update_proj_gap=50, weight_decay=WEIGHT_DECAY)


def dosa_at(budget: str, **options: Any) -> Factory:
    return lambda rate, shapes: dosa.dosa(rate, weight_decay=WEIGHT_DECAY, budget=budget, **options)


def dosa_scaled(rate: optax.Schedule, shapes: Any) -> optax.GradientTransformation:
    """Adafactor's parameter scaling, added after DOSA."""
    return optax.chain(
        dosa.scale_by_dosa("10%"),
        optax.scale_by_param_block_rms(),
        optax.add_decayed_weights(WEIGHT_DECAY),
        optax.scale_by_learning_rate(rate),
    )


def fixed_allocation(priority: Callable[[str], float]) -> Factory:
    """A 10% budget of int8 momentum, the tier that pays best, handed out by tensor name."""
    promotion = dosa.Promotion(score=lambda name, tier: priority(name), tiers=("int8",))
    return dosa_at("10%", promotion=promotion)


def random_order(draw: int) -> Callable[[str], float]:
    return lambda name: 1 + random.Random(f"{draw} {name}").random()


# Alternatives to the defaults, each at a 10% budget.
VARIANTS: dict[str, dict[str, Any]] = {
    "one-step": {"promotion": dosa.Promotion(score="one_step")},
    "paper-radius": {"radius": "paper"},
    "v-only": {"promotion": dosa.Promotion(tiers=("v",))},
    "interval-50": {"promotion": dosa.Promotion(interval=50)},
    "no-eviction": {"promotion": dosa.Promotion(hysteresis=None)},
    "blend-half": {"alpha": 0.75},
    "blend-only": {"alpha": 0.75, "sketch": dosa.Sketch(share=1.0)},
}


def contenders(workload: Workload) -> dict[str, Contender]:
    """Every optimizer by name. An entry may depend on `workload`, such as on its output layer."""
    return {
        "adamw": Contender(adamw()),
        "adamw-no-momentum": Contender(adamw(b1=0.0)),
        "adafactor": Contender(adafactor(parameter_scale=False)),
        "adafactor-scaled": Contender(adafactor(parameter_scale=True), rate_scale=16),
        "adafactor-momentum": Contender(adafactor(parameter_scale=False, momentum=0.9)),
        "adafactor-scaled-momentum": Contender(
            adafactor(parameter_scale=True, momentum=0.9), rate_scale=16
        ),
        "lion": Contender(lion, rate_scale=1 / 4),
        "galore": Contender(galore, rate_scale=2),
        **{f"dosa-{share}": Contender(dosa_at(f"{share}%")) for share in (0, 5, 10, 25, 50, 100)},
        "dosa-10-scaled": Contender(dosa_scaled, rate_scale=16),
        "fixed-output-first": Contender(
            fixed_allocation(lambda name: 1 + name.startswith(workload.output_layer))
        ),
        **{f"fixed-random-{k}": Contender(fixed_allocation(random_order(k))) for k in (1, 2, 3)},
        **{f"with-{name}": Contender(dosa_at("10%", **given)) for name, given in VARIANTS.items()},
    }
