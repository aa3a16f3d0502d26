"""The anchored residual blend of section 3.3 and its closed-form coefficients."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._core.noise import Noise
from dosa_optax._core.numerics import TINY, ratio
from dosa_optax._layout.matrix import Matrix
from dosa_optax._moments.direction import Direction, Estimate
from dosa_optax._moments.scalars import Scalars
from dosa_optax._moments.sweep import Job, Jobs, Part, Passed
from dosa_optax._sketch.state import Sketcher, SketchState

ANCHOR_SHARE = 0.1


def blend(
    anchor: ArrayLike, decoded: ArrayLike, alpha: ArrayLike, floor: ArrayLike = ANCHOR_SHARE
) -> jax.Array:
    """Eq. 8, held above `floor * anchor` (our extension): decoded values can be negative."""
    anchor = jnp.asarray(anchor)
    return jnp.maximum(anchor + alpha * (decoded - anchor), floor * anchor)


def optimal_alpha(residual: ArrayLike, sketch_error: ArrayLike) -> jax.Array:
    """Proposition 4: `r**2 / (r**2 + e**2)`. If both are 0 any value is optimal; this gives 0."""
    bias = jnp.square(residual)
    return ratio(bias, bias + jnp.square(sketch_error))


def log_importance(grad: ArrayLike, v: ArrayLike, eps: ArrayLike = 0.0) -> jax.Array:
    """`log(g**2 / (4 (v + eps)**3))`, the weights `w` less the rate, which cancels in Eq. 9."""
    log_v = jnp.log(jnp.maximum(jnp.asarray(v) + eps, TINY))
    return 2 * jnp.log(jnp.abs(grad) / 2) - 3 * log_v


def ema_error_factor(b2: ArrayLike) -> jax.Array:
    """`sqrt((1 - b2) / (1 + b2))`: how averaging shrinks noise that is fresh at every step."""
    return jnp.sqrt((1 - jnp.asarray(b2)) / (1 + b2))


def global_alpha(log_weight: ArrayLike, residual: ArrayLike, sketch_error: ArrayLike) -> jax.Array:
    """Eq. 9 over tensors, with `log_weight = log(kappa_T n_T)`.

    As published, `sketch_error` is `e_T * ema_error_factor(b2)`. With a fixed hash the same
    coordinates collide at every step and nothing averages out: pass plain `e_T` for that form.
    """
    weight = jnp.nan_to_num(jax.nn.softmax(jnp.asarray(log_weight)))
    bias = jnp.sum(weight * jnp.square(residual))
    return ratio(bias, bias + jnp.sum(weight * jnp.square(sketch_error)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blended:
    """The estimate of Eq. 8."""

    anchor: Estimate
    buckets: jax.Array
    alpha: jax.Array
    floor: jax.Array
    sketcher: Sketcher = dataclasses.field(metadata={"static": True})

    def root(self) -> jax.Array:
        decoded = self.sketcher.decode(self.buckets)
        return jnp.sqrt(blend(self.anchor.root() ** 2, decoded, self.alpha, self.floor))


@dataclasses.dataclass(frozen=True)
class Blend(Part):
    """Gives the direction the blend in place of the anchor."""

    sketcher: Sketcher

    @property
    def why_whole(self) -> str:
        return self.sketcher.why_whole

    @property
    def takes_groups(self) -> bool:
        return False

    def __call__(
        self, direction: Direction, own: tuple[jax.Array, ...], scalars: Scalars, noise: Noise
    ) -> Passed:
        assert direction.estimate is not None
        buckets, alpha, floor = own
        estimate = Blended(direction.estimate, buckets, alpha, floor, self.sketcher)
        return Passed(dataclasses.replace(direction, estimate=estimate))


@dataclasses.dataclass(frozen=True)
class Measure(Part):
    """Stores a blended direction, which is too dear to decode twice, and takes its size anew."""

    matrix: Matrix

    def __call__(self, direction: Direction, _: None, scalars: Scalars, noise: Noise) -> Passed:
        stored = direction.stored(scalars)
        return Passed(stored.measured(self.matrix, scalars.hyper))


def blend_jobs(sketches: SketchState, alpha: jax.Array, floor: jax.Array) -> tuple[Jobs, Jobs]:
    """Those that come before the pool is read, and after. `alpha` may differ between tensors."""
    blueprint, before, after = sketches.blueprint, {}, {}
    tensors = blueprint.layout.sketchable
    for tensor, each in zip(tensors, jnp.broadcast_to(alpha, len(tensors)), strict=True):
        if "v" not in tensor.pins:
            k = tensor.index
            before[k] = Job(Blend(blueprint.sketchers[k]), (sketches.v[k], each, floor))
            after[k] = Job(Measure(tensor.matrix))
    return before, after
