"""The optimizers under comparison, each a function of the same four settings."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import dosa_optax as dosa
from benchmarks.tuned.galore import scale_by_galore
from benchmarks.tuned.weights import Holder, LoRA, Whole
from benchmarks.tuned.workloads import Tree, Workload


class Hyper(NamedTuple):
    """`decayed` masks the matrices, and `hidden` those that Muon and GaLore take."""

    rate: optax.Schedule
    b2: Any
    weight_decay: Any
    decayed: Tree
    hidden: Tree
    workload: Workload

    def after(self, *scalings: optax.GradientTransformation) -> optax.GradientTransformation:
        decay = optax.add_decayed_weights(self.weight_decay, self.decayed)
        return optax.chain(*scalings, decay, optax.scale_by_learning_rate(self.rate))


class Contender(NamedTuple):
    """
    Attributes:
      rate_scale: multiplies the workload's rate, where its search starts.
      like: the contender whose tuned settings it takes, if it has no search of its own.
      length: the share of the workload's steps that it takes.
    """

    make: Callable[[Hyper], optax.GradientTransformation]
    rate_scale: float = 1.0
    weights: Holder = Whole()
    like: str | None = None
    length: float = 1.0


def adamw(h: Hyper) -> optax.GradientTransformation:
    return h.after(optax.scale_by_adam(b2=h.b2))


def adafactor(h: Hyper, *scalings: optax.GradientTransformation) -> optax.GradientTransformation:
    """Its decay rises with the steps as usual, but no higher than `b2`."""

    def decay(step: Any, exponent: float) -> jax.Array:
        return jnp.minimum(1 - (step + 1.0) ** -exponent, h.b2)

    factored = optax.scale_by_factored_rms(min_dim_size_to_factor=32, decay_rate_fn=decay)
    return h.after(factored, optax.clip_by_block_rms(1.0), *scalings)


def muon(h: Hyper) -> optax.GradientTransformation:
    """Optax's, with AdamW on the other tensors, scaled so that the two share a rate."""
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    both = optax.contrib.muon(
        1.0,
        adam_b2=h.b2,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=jax.tree.map(lambda x: axes if x else None, h.hidden),
    )
    return h.after(both, optax.scale(-1))


def galore(h: Hyper) -> optax.GradientTransformation:
    """The authors' recipe: a quarter of the width, a scale of 0.25, and a gap of 200 steps."""
    pairs = zip(*map(jax.tree.leaves, (h.workload.shapes, h.hidden)), strict=True)
    width = max(min(x.shape[-2:]) for x, hidden in pairs if hidden)
    return h.after(scale_by_galore(width // 4, h.hidden, 0.25, h.b2, gap=200))


def dosa_with(**options: Any) -> Callable[[Hyper], optax.GradientTransformation]:
    def make(h: Hyper) -> optax.GradientTransformation:
        shared = {"weight_decay": h.weight_decay, "mask": h.decayed, "stacked": h.workload.stacked}
        return dosa.dosa(h.rate, b2=h.b2, **shared, **options)

    return make


def _first(part: str) -> Callable[[str, str], float]:
    return lambda name, tier: 1.0 + (part in name)


def _at_random(name: str, tier: str) -> float:
    return 1 + random.Random(f"1 {name} {tier}").random()


def _pool(score: Any) -> Contender:
    promotion = dosa.Promotion(score=score, tiers=("v",))
    return Contender(dosa_with(budget="15%", momentum="int4", promotion=promotion), like="dosa")


_ORTHOGONAL = dosa_with(orthogonalize="auto")
_SUBSPACE = dosa_with(momentum="rank8")

CONTENDERS = {
    "adamw": Contender(adamw),
    "adafactor": Contender(adafactor),
    "adafactor-scaled": Contender(lambda h: adafactor(h, optax.scale_by_param_block_rms()), 16),
    "muon": Contender(muon, 2),
    "galore": Contender(galore, 2),
    "lora": Contender(adamw, 8, LoRA(rank=24)),
    "untrained": Contender(lambda h: optax.set_to_zero(), like="adamw"),
    "dosa": Contender(dosa_with()),
    "dosa-orthogonal": Contender(_ORTHOGONAL),
    "dosa-orthogonal-0.65": Contender(_ORTHOGONAL, like="dosa-orthogonal", length=0.65),
    "dosa-orthogonal-4-bit": Contender(
        dosa_with(orthogonalize="auto", momentum="int4"), like="dosa-orthogonal"
    ),
    # What else a budget can buy.
    "dosa-floor": Contender(dosa_with(budget=0.0)),
    "dosa-subspace": Contender(_SUBSPACE, like="dosa"),
    "dosa-10%": Contender(dosa_with(budget="10%", promotion=True), like="dosa"),
    "dosa-float32-momentum": Contender(dosa_with(momentum="float32"), like="dosa"),
    "paper-pool": Contender(dosa_with(budget="10%", momentum=None, promotion=True)),
    "paper-blend": Contender(dosa_with(budget="10%", momentum=None, alpha=0.75)),
    # Narrower weights.
    "dosa-bfloat16": Contender(dosa_with(), weights=Whole(16)),
    "dosa-10-bits": Contender(dosa_with(), weights=Whole(10), like="dosa-bfloat16"),
    "dosa-8-bits": Contender(dosa_with(), weights=Whole(8), like="dosa-bfloat16"),
    "dosa-16-gb": Contender(_SUBSPACE, weights=Whole(10), like="dosa-bfloat16"),
    # Who gets an exact `v`, at equal bytes.
    "pool-lcb": _pool("horizon"),
    "pool-random": _pool(_at_random),
    "pool-embedding-first": _pool(_first("embed")),
    "pool-experts-first": _pool(_first("experts")),
}
