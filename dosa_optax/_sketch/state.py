"""The second stage: a model's CountSketches, their widths, and how each tensor lies in them."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._core import checks
from dosa_optax._core.noise import Noise, derive_seed
from dosa_optax._core.numerics import clean, mix, newest_weight
from dosa_optax._core.sizes import spell_bytes
from dosa_optax._core.trees import Tree, per_leaf
from dosa_optax._layout.blueprint import Blueprint, Options, PerTensor, Slot
from dosa_optax._layout.striping import Striping
from dosa_optax._layout.tensors import Layout, Tensor
from dosa_optax._moments.scalars import Scalars
from dosa_optax._moments.sweep import Job, Jobs, Part, Passed
from dosa_optax._sketch import count_sketch
from dosa_optax._sketch import widths as policies
from dosa_optax._sketch.count_sketch import Backend

# A policy's name, or explicit widths: an integer, a tree, or a function of the parameters.
Widths = Tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sketch:
    """How moments are sketched.

    Attributes:
      backend: `"scatter"` is the paper's CountSketch. `"fold"` hashes only the signs; its
        collisions are regular, and it trains worse.
      share: the part of what the budget leaves after momentum that goes to sketches. None is
        half beside a pool, and otherwise all. At 1 there is no pool, which is the paper's
        "promotions suppressed".
      moments: `"v"` or `"mv"`. By default `scale_by_dosa` sketches `m` only if promotion reads it.
      tail_masses: the result of `calibrate`, for `widths="linear"` and `"sqrt"`.
      seed: selects the hash functions.
    """

    backend: Backend = "scatter"
    share: float | None = None
    moments: Literal["v", "mv"] | None = None
    tail_masses: Tree = None
    seed: int = 0

    def __post_init__(self) -> None:
        checks.require_choice("Sketch.backend", self.backend, ("scatter", "fold"))
        if self.share is not None:
            checks.require_number("Sketch.share", self.share, "(0, 1]")
        checks.require_choice("Sketch.moments", self.moments, ("v", "mv", None))
        checks.require_integer("Sketch.seed", self.seed, 0, 2**32 - 1)


@dataclasses.dataclass(frozen=True)
class Sketcher(Part):
    """Sketches one tensor: each layer of each stripe to `width` buckets."""

    striping: Striping
    width: int
    backend: Backend
    seed: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.striping.stripes, self.striping.layers, self.width)

    @property
    def why_whole(self) -> str:
        return "it is sketched"

    @property
    def takes_groups(self) -> bool:
        return False

    def __call__(
        self, grad: jax.Array, old: dict[str, jax.Array], scalars: Scalars, noise: Noise
    ) -> Passed:
        """Steps the sketch of each moment in `old`."""
        decays = {"m": scalars.hyper.b1, "v": scalars.hyper.b2}
        weights = {moment: newest_weight(decays[moment], scalars.step) for moment in old}
        new = {k: mix(old[k], self.encode(grad, square=k == "v"), weights[k]) for k in old}
        return Passed(None, new)

    def encode(self, x: jax.Array, square: bool) -> jax.Array:
        def transform(part: jax.Array) -> jax.Array:
            return jnp.square(clean(part)) if square else clean(part)

        stripes = self.striping.to_stripes(x)
        return count_sketch.encode(stripes, self.width, self.seed, self.backend, transform)

    def decode(self, buckets: jax.Array) -> jax.Array:
        decoded = count_sketch.decode(buckets, self.striping.length, self.seed, self.backend)
        return self.striping.from_stripes(decoded)


class SketchState(NamedTuple):
    """Bias-corrected sketches of the moments, at each sketched parameter's path.

    Attributes:
      header: JSON that says how this state is laid out.
      m: None if only `v` is sketched.
    """

    blueprint: "SketchBlueprint"
    header: jax.Array
    m: Tree
    v: Tree

    def decoded(self, index: int, moment: str = "v") -> jax.Array:
        """One tensor's estimate. Like the other methods, this is for a bare state."""
        return self.blueprint.sketchers[index].decode(getattr(self, moment)[index])

    def jobs(self) -> Jobs:
        moments, sketchers = self.blueprint.moments, self.blueprint.sketchers
        return {k: Job(x, {m: getattr(self, m)[k] for m in moments}) for k, x in sketchers.items()}

    def with_buckets(self, buckets: dict[int, dict[str, jax.Array]]) -> "SketchState":
        def of(moment: str) -> PerTensor:
            return getattr(self, moment).updated({k: each[moment] for k, each in buckets.items()})

        return self._replace(m=of("m") if self.m else None, v=of("v"))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SketchBlueprint(Blueprint):
    """`widths` are per layer and stripe, for each of `layout.sketchable`."""

    widths: tuple[int, ...]
    moments: str
    backend: Backend
    seed: int

    @functools.cached_property
    def sketchers(self) -> dict[int, Sketcher]:
        """By tensor index."""
        return {
            t.index: Sketcher(t.striping, width, self.backend, derive_seed(self.seed, t.index))
            for t, width in zip(self.layout.sketchable, self.widths, strict=True)
        }

    def tensor_slot(self, tensor: Tensor) -> Slot | None:
        sketcher = self.sketchers.get(tensor.index)
        return Slot(sketcher.shape, spec=self.layout.stripe_axes) if sketcher else None

    def design(self) -> SketchState:
        sketches = PerTensor(map(self.tensor_slot, self.layout.tensors))
        return SketchState(self, self.header, sketches if "m" in self.moments else None, sketches)  # type: ignore[arg-type]

    def describe(self) -> dict[str, object]:
        """The buckets' shapes tell the stripes, the layers and the widths."""
        axes = {k: sketcher.striping.sharded_axes for k, sketcher in self.sketchers.items()}
        stripes = self.layout.by_kind([axes.get(t.index) for t in self.layout.compressed])
        return {"hash": [self.backend, self.seed], "stripes": stripes}


def is_policy(widths: Widths) -> bool:
    return widths is None or isinstance(widths, str)


def check_widths(widths: Widths, options: Sketch) -> None:
    checks.require_static("widths", widths)
    if isinstance(widths, str):
        checks.require_choice("widths", widths, policies.POLICIES)
    needs_tails = isinstance(widths, str) and widths in policies.TAIL_POLICIES
    if needs_tails and options.tail_masses is None:
        raise ValueError(
            f"`widths={widths!r}` needs each tensor's tail mass. Measure them with "
            "dosa.calibrate(...) and pass sketch=dosa.Sketch(tail_masses=...)."
        )
    if not needs_tails and options.tail_masses is not None:
        raise ValueError("`Sketch.tail_masses` is only read with widths='linear' or 'sqrt'.")


def design_sketches(
    layout: Layout,
    params: Tree,
    allowance: int | None,
    widths: Widths,
    options: Sketch,
    made_with: Options = (),
) -> SketchBlueprint | None:
    """The widest sketches that fit in `allowance` bytes, or None if even the narrowest do not.

    Explicit widths need no allowance.
    """
    moments, tensors = options.moments or "mv", layout.sketchable
    if not tensors:
        return None
    if too_long := [t.name for t in tensors if t.striping.length > count_sketch.LONGEST]:
        raise ValueError(
            f"{too_long[0]} has 2**32 elements or more in one layer on one device, which is too "
            "many to sketch. Mark its layers with `stacked`, or shard it with `sharding`."
        )
    parts = [tensor.striping.parts for tensor in tensors]

    def per_tensor(name: str, option: Tree) -> list[Tree]:
        values = per_leaf(name, option, params)
        return [values[tensor.index] for tensor in tensors]

    def with_totals(totals: list[int]) -> SketchBlueprint:
        pairs = zip(tensors, totals, strict=True)
        each = tuple(min(max(int(n) // t.striping.parts, 1), t.striping.length) for t, n in pairs)
        hashes = options.backend, int(options.seed)
        return SketchBlueprint(layout, each, moments, *hashes, made_with=made_with)

    if is_policy(widths):
        total = ((allowance or 0) - with_totals(parts).header.nbytes) // (4 * len(moments))
        tails = per_tensor("Sketch.tail_masses", options.tail_masses or 1.0)
        for tail in tails:
            checks.require_number("Sketch.tail_masses", tail, "[0, 1]")
        sizes = [tensor.striping.parts * tensor.striping.length for tensor in tensors]
        weights = policies.policy_weights(widths or "proportional", sizes, tails)
        fit = total >= sum(parts)
        return with_totals(policies.share_widths(total, weights, parts, sizes)) if fit else None

    totals = per_tensor("widths", widths)
    for width in totals:
        checks.require_integer("widths", width, 1, 2**62)
    blueprint = with_totals(totals)
    if allowance is not None and blueprint.nbytes > allowance:
        raise ValueError(
            f"These `widths` need {spell_bytes(blueprint.nbytes)}, but the budget leaves "
            f"{spell_bytes(max(allowance, 0))} for sketches. Narrow them or raise `budget`."
        )
    return blueprint
