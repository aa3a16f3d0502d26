"""One tensor's whole update, in two halves: its second moment, and then all that follows.

For a matrix with gradient `g`, under the default anchor:

    r = (1 - w) r + w mean(g**2, along each line)     Factored.advance
    c = (1 - w) c + w mean(g**2, across the lines)
    d = g / (sqrt(r c / mean(c)) + eps)               Direction.elements
    d = d / max(1, rms(d))                            Direction.clip
    m = round(decay m + (1 - decay) d)                Momentum.average

and `m` is the update. Vectors and small matrices follow Adam.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from dosa_optax._core import xla
from dosa_optax._core.noise import Noise
from dosa_optax._core.numerics import clean, narrow, widen
from dosa_optax._layout.matrix import Matrix
from dosa_optax._moments import finish
from dosa_optax._moments.anchors import Anchor, Arrays
from dosa_optax._moments.direction import Direction, clipping_factor
from dosa_optax._moments.momentum import Levels, Momentum, Stored
from dosa_optax._moments.scalars import Scalars
from dosa_optax._moments.sweep import Part, Passed


class Exact(NamedTuple):
    """An exact tensor's gradient, and Adam's `nu` with that gradient in it."""

    grad: jax.Array
    nu: jax.Array


@dataclasses.dataclass(frozen=True)
class SecondMoment(Part):
    """From the gradient to the direction. With no `anchor`, the tensor is exact."""

    anchor: Anchor | None

    def __call__(self, grad: jax.Array, old: Arrays, scalars: Scalars, noise: Noise) -> Passed:
        """Keeps the new arrays, and the count of elements that are not finite."""
        if self.anchor is None:
            b2 = scalars.hyper.b2
            nu = b2 * old[0] + (1 - b2) * clean(grad) ** 2
            return Passed(Exact(grad, nu), ((nu,), xla.count_not_finite(grad)))
        new, direction, not_finite = self.anchor.advance(old, grad, scalars, noise.other(1))
        return Passed(direction, (new, not_finite))


@dataclasses.dataclass(frozen=True)
class FirstMoment(Part):
    """From the direction to the update.

    Attributes:
      momentum: a compressed tensor's, if it has any.
      layers_together: orthogonalise all layers at once, because they lie on different devices.
      gain: what the update is multiplied by at the end.
    """

    matrix: Matrix
    momentum: Momentum | None
    nesterov: bool = False
    orthogonalized: bool = False
    layers_together: bool = False
    gain: float = 1.0
    scaled: bool = False

    def __call__(
        self,
        direction: Direction | Exact,
        own: tuple[Stored, jax.Array | None],
        scalars: Scalars,
        noise: Noise,
    ) -> Passed:
        """`own` is the momentum, and the parameter if the update is scaled by it."""
        (stored, param), dtype = own, direction.grad.dtype
        if isinstance(direction, Exact):
            update, stored = self._adam(direction, stored.values, scalars)
        elif self.momentum and self.orthogonalized:
            update, stored = self.momentum.ahead(stored, direction, scalars, noise)
        elif self.momentum:
            update, stored = self.momentum.average(stored, direction, scalars, noise, self.nesterov)
        else:
            update = direction.clip(scalars) * direction.elements(scalars.hyper)

        if self.orthogonalized:
            update = finish.orthogonalised(self.matrix, narrow(update, dtype), self.layers_together)
        if param is not None:
            update = finish.parameter_scaled(self.matrix, update, param)
        if self.gain != 1:
            update = self.gain * widen(update)
        return Passed(narrow(update, dtype), stored)

    def _adam(self, exact: Exact, mu: jax.Array, scalars: Scalars) -> tuple[jax.Array, Stored]:
        b1, (now, ahead, of_nu), grad = scalars.hyper.b1, scalars.corrections, clean(exact.grad)
        mu = (b1 * widen(mu) + (1 - b1) * grad).astype(mu.dtype)
        mean = now * widen(mu)
        if self.nesterov:
            mean = b1 * ahead * widen(mu) + (1 - b1) * now * grad
        update = mean / scalars.hyper.denominator(jnp.sqrt(of_nu * exact.nu))
        if scalars.thresholds.exact is not None:
            mean_square = jnp.mean(update * update, self.matrix.axes, keepdims=True)
            update *= clipping_factor(mean_square, scalars.thresholds.exact)
        return update, Stored(mu)

    @property
    def flow_is_kept(self) -> bool:
        return type(self.momentum) is Levels and not self.nesterov
