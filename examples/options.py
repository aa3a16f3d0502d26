"""The options that every example takes, and the optimizer that they describe."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import optax

import dosa_optax as dosa
from examples.cli import InputError, require_positive

WARMUP_SHARE = 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions:
    optimizer: Literal["dosa", "adamw", "adafactor"] = "dosa"
    """DOSA, or a baseline to compare it with."""
    budget: str = "10%"
    """DOSA's state: a share of AdamW's, such as 10%, or a size, such as 512MiB."""
    learning_rate: float
    """The peak of a linear warm-up and decay."""
    weight_decay: float = 0.01
    steps: int
    batch_size: int
    seed: int = 0
    output: Path | None = None
    """A folder for checkpoints and results.json. The same command then resumes from it."""
    checkpoint_every: int = 200
    """Steps between checkpoints."""

    def __post_init__(self) -> None:
        require_positive(self, "learning_rate", "steps", "batch_size", "checkpoint_every")
        if self.seed < 0:
            raise InputError(f"--seed must be zero or more, got {self.seed}.")
        if not self.weight_decay >= 0:
            raise InputError(f"--weight-decay must be zero or more, got {self.weight_decay}.")


def make_optimizer(
    options: TrainOptions, sharding: dosa.Sharding | None = None, stacked: Any = None
) -> optax.GradientTransformation:
    peak, warmup = options.learning_rate, int(WARMUP_SHARE * options.steps)
    rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
    fall = optax.linear_schedule(peak, 0.0, options.steps - warmup)
    rate = optax.join_schedules([rise, fall], [warmup])
    match options.optimizer:
        case "dosa":
            return dosa.dosa(
                rate,
                weight_decay=options.weight_decay,
                budget=options.budget,
                promotion=True,
                sharding=sharding,
                stacked=stacked,
            )
        case "adamw":
            return optax.adamw(rate, weight_decay=options.weight_decay)
        case "adafactor":
            # Set up so that the rate and the weight decay mean what they do for the other two.
            return optax.chain(
                optax.adafactor(min_dim_size_to_factor=2, multiply_by_parameter_scale=False),
                optax.add_decayed_weights(-options.weight_decay),
                optax.scale_by_learning_rate(rate, flip_sign=False),
            )
