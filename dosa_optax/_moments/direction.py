"""A tensor's *direction*, `g / (sqrt(v) + eps)`, which small arrays describe until it is read."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from dosa_optax._core import xla
from dosa_optax._core.numerics import clean, narrow, widen
from dosa_optax._layout.matrix import Matrix
from dosa_optax._moments.scalars import Hyperparameters, Scalars


class Estimate(Protocol):
    """Of `v`. It is a pytree."""

    def root(self) -> jax.Array:
        """`sqrt(v)`, in a shape that broadcasts to the tensor."""


class Sizes(NamedTuple):
    """What the passes over a gradient have found, for each matrix or each of its lines.

    Attributes:
      limit: the gradient's elements saturate at this.
      energy: each line's mean square in the direction, and `mean_square` each matrix's.
      density: the share of a line's elements in which the gradient is not idle.
    """

    limit: jax.Array
    energy: jax.Array
    mean_square: jax.Array
    density: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Direction:
    """With no `estimate`, `grad` has been overwritten by the direction itself."""

    grad: jax.Array
    estimate: Estimate | None
    sizes: Sizes

    @property
    def clean_grad(self) -> jax.Array:
        return clean(self.grad, self.sizes.limit)

    def elements(self, hyper: Hyperparameters) -> jax.Array:
        if self.estimate is None:
            return widen(self.grad)
        return self.clean_grad / hyper.denominator(self.estimate.root())

    def clip(self, scalars: Scalars) -> jax.Array:
        """What each matrix is multiplied by."""
        return clipping_factor(self.sizes.mean_square, scalars.thresholds.compressed)

    def stored(self, scalars: Scalars) -> "Direction":
        """In the gradient's place and dtype, for an estimate too dear to compute twice."""

        def elements(grad: jax.Array) -> jax.Array:
            return narrow(dataclasses.replace(self, grad=grad).elements(scalars.hyper), grad.dtype)

        return Direction(xla.overwritten(self.grad, elements, scalars.step), None, self.sizes)

    def measured(self, matrix: Matrix, hyper: Hyperparameters) -> "Direction":
        """With its energy taken from its elements, in a pass of their own."""
        energy = xla.total(self.elements(hyper) ** 2, matrix.along) / matrix.line_length
        mean_square = jnp.mean(energy, matrix.across, keepdims=True)
        sizes = self.sizes._replace(energy=energy, mean_square=mean_square)
        return dataclasses.replace(self, sizes=sizes)


def clipping_factor(mean_square: jax.Array, threshold: jax.typing.ArrayLike | None) -> jax.Array:
    """What scales an RMS down to `threshold`."""
    if threshold is None:
        return jnp.ones_like(mean_square)
    return 1 / jnp.maximum(1.0, jnp.sqrt(mean_square) / threshold)
