"""`Promotion` and `radius`, checked against each other and with defaults filled in."""

import dataclasses

from dosa_optax._checks import require_choice, require_options
from dosa_optax._options import MOMENTUM_SIZES, TIERS, Promotion


@dataclasses.dataclass(frozen=True)
class Rules:
    """Plain values only, so that they can ride in the state. `score` may be `"fixed"`."""

    score: str
    radius: str
    tiers: tuple[str, ...]
    interval: int
    max_per_round: int | None
    max_total: int | None
    price: float
    per_byte: bool
    hysteresis: float | None
    confidence: float
    directions: str
    gradients: str
    sigma: float | None
    seed: int

    @property
    def momentum_sizes(self) -> tuple[int, ...]:
        return tuple(MOMENTUM_SIZES[tier] for tier in self.tiers if tier != "v")

    @classmethod
    def resolve(cls, promotion: Promotion | None, radius: str) -> "Rules":
        require_options("promotion", promotion, Promotion)
        require_choice("radius", radius, ("empirical", "paper"))
        given = promotion or Promotion()
        wants_eq_1 = {
            "radius='paper'": radius == "paper",
            "directions='sketch'": given.directions == "sketch",
            "gradients='batches'": given.gradients == "batches",
        }
        reason = next((option for option, chosen in wants_eq_1.items() if chosen), None)
        score = "fixed" if callable(given.score) else given.score
        score = score or ("one_step" if reason else "horizon")
        if reason and score != "one_step":
            raise ValueError(
                f"{reason} applies to Eq. 1, and conflicts with this `Promotion.score`. Use "
                "score='one_step', or drop the option."
            )
        if given.sigma is not None and radius != "paper":
            raise ValueError("`Promotion.sigma` is only read with radius='paper'.")
        one_step = score == "one_step"
        tiers = tuple(t for t in TIERS if t in (given.tiers or (("v",) if one_step else TIERS)))
        if one_step and tiers != ("v",):
            raise ValueError(
                "The one-step score favours momentum merely because its steps are shorter, so "
                "`Promotion.tiers` must be ('v',) with it. Use score='horizon' for momentum."
            )
        values = {f.name: getattr(given, f.name, None) for f in dataclasses.fields(cls)}
        values |= {"score": score, "radius": radius, "tiers": tiers}
        if score != "horizon":
            values["hysteresis"] = None
        return cls(**values)  # type: ignore[arg-type]
