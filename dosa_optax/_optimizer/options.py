"""Checking the options that the four stages and the whole optimizer have in common."""

import dataclasses
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from dosa_optax._core import checks
from dosa_optax._core.trees import Mask, Tree
from dosa_optax._layout.blueprint import Options
from dosa_optax._layout.hidden import Hidden, hidden_tensors
from dosa_optax._layout.tensors import Layout
from dosa_optax._moments.scalars import Thresholds, as_scalar
from dosa_optax._optimizer.update import Finish
from dosa_optax._paper.alpha_rules import RULES, Rule
from dosa_optax._paper.one_step import OneStep
from dosa_optax._pool.promotion import Promotion
from dosa_optax._pool.scores import Horizon, Score
from dosa_optax._sketch.state import Sketch, Widths
from dosa_optax._weights.trees import unpack

Alpha: TypeAlias = optax.ScalarOrSchedule | str | None


def score_for(promotion: Promotion | None, radius: str) -> Score:
    checks.require_choice("radius", radius, ("empirical", "paper"))
    if promotion is None:
        if radius == "paper":
            raise ValueError(
                "`radius` bounds promotions, and there is no pool. Pass promotion=True."
            )
        return Horizon()
    wants_eq_1 = {
        "radius='paper'": radius == "paper",
        "directions='sketch'": promotion.directions == "sketch",
        "gradients='batches'": promotion.gradients == "batches",
    }
    reason = next((option for option, chosen in wants_eq_1.items() if chosen), None)
    if reason and promotion.score not in (None, "one_step"):
        raise ValueError(
            f"{reason} applies to Eq. 1, and conflicts with this `Promotion.score`. Use "
            "score='one_step', or drop the option."
        )
    if promotion.sigma is not None and radius != "paper":
        raise ValueError("`Promotion.sigma` is only read with radius='paper'.")
    if reason or promotion.score == "one_step":
        return OneStep(radius, promotion.directions, promotion.gradients)
    return Horizon()


@dataclasses.dataclass(frozen=True)
class Finishing:
    """The last stage's options that shape no state."""

    alpha: Alpha
    floor: ArrayLike
    clipping_threshold: ArrayLike | str | None
    orthogonalize: Mask
    multiply_by_parameter_scale: bool

    def __post_init__(self) -> None:
        if isinstance(self.alpha, str):
            checks.require_choice("alpha", self.alpha, RULES)
        elif self.alpha is not None and not callable(self.alpha):
            checks.require_number("alpha", self.alpha, "[0, 1]")
        checks.require_number("floor", self.floor, "(0, 1]")
        checks.require_static("multiply_by_parameter_scale", self.multiply_by_parameter_scale)
        Thresholds.of(self.clipping_threshold)

    @property
    def rule(self) -> Rule | None:
        return Rule(self.alpha) if isinstance(self.alpha, str) else None

    def hidden(self, layout: Layout, treedef: PyTreeDef) -> Hidden:
        return hidden_tensors(self.orthogonalize, layout, treedef)

    def inputs(self, layout: Layout, params: Tree, count: jax.Array) -> Finish:
        """`count` is the number of updates so far."""
        scaling: list[jax.Array | None] = [None] * len(layout.tensors)
        if self.multiply_by_parameter_scale:
            if params is None:
                raise ValueError(
                    "`multiply_by_parameter_scale` needs the parameters. Pass them to `update`."
                )
            scaling = [*layout.gradient_leaves(unpack(params))]
        given = self.alpha(count) if callable(self.alpha) else self.alpha
        alpha = None if given is None or isinstance(given, str) else as_scalar(given)
        thresholds = jax.tree.map(as_scalar, Thresholds.of(self.clipping_threshold))
        return Finish(thresholds, scaling, alpha, jnp.float32(self.floor))


def spelt(**options: object) -> Options:
    """Options as text. A tree is known only by its presence: it may need the parameters."""

    def text(value: object) -> str:
        return str(value) if isinstance(value, str | int | float | None) else "given"

    return tuple((name, text(value)) for name, value in options.items())


def spelt_sketch(sketch: Sketch | None, widths: Widths) -> Options:
    text = sketch and f"{sketch.moments} by {sketch.backend} {sketch.seed} in {sketch.share}"
    return spelt(sketch=text, widths=widths)


def spelt_promotion(promotion: Promotion | None, score: Score) -> Options:
    if promotion is None:
        return spelt(promotion=False)
    name = "fixed" if callable(promotion.score) else " ".join(score.describe())
    fields = spelt(
        tiers=promotion.tiers and promotion.tiers[0],
        candidates=promotion.candidates,
        probes=promotion.probes and int(promotion.probes),
        seed=int(promotion.seed),
    )
    return *spelt(promotion=name), *((f"Promotion.{field}", text) for field, text in fields)


def known(value: ArrayLike) -> float | None:
    return None if isinstance(value, jax.core.Tracer) else float(value)  # type: ignore[arg-type]
