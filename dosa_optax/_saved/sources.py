"""What another optimizer's state knows of each tensor, for `convert`."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dosa_optax._core.numerics import Shape, as_real, ratio
from dosa_optax._core.trees import named_leaves
from dosa_optax._layout.tensors import Tensor
from dosa_optax._moments.scalars import Hyperparameters
from dosa_optax._optimizer.state import Stages
from dosa_optax._pool.paging import Paging
from dosa_optax._saved.fitting import Known

Source: TypeAlias = Stages | optax.ScaleByAdamState | optax.FactoredState
OPTAX_STATES = optax.ScaleByAdamState, optax.FactoredState


class Outline(NamedTuple):
    """A tensor as the old optimizer saw it. Adafactor's state does not tell its shape."""

    name: str
    shape: Shape | None

    def __str__(self) -> str:
        return f"{self.name} {self.shape or ''}".strip()


def outlines(source: Source) -> list[Outline]:
    if isinstance(source, Stages):
        return [Outline(t.name, t.own_shape) for t in source.anchor.blueprint.layout.tensors]
    if isinstance(source, optax.FactoredState):
        return [Outline(leaf.name, None) for leaf in named_leaves(source.v)]
    return [
        Outline(leaf.name, jax.eval_shape(as_real, leaf.value).shape)
        for leaf in named_leaves(source.mu)
    ]


def count_of(source: Source) -> jax.Array:
    (count,) = jax.tree.leaves(source.anchor.count if isinstance(source, Stages) else source.count)
    return count


def recall(source: Source, tensors: tuple[Tensor, ...], hyper: Hyperparameters) -> dict[int, Known]:
    """By the index, and in the shape, of the new optimizer's `tensors`."""
    count = count_of(source)
    if isinstance(source, Stages):
        old = source.anchor.blueprint.layout.tensors
        known = {k: jax.tree.map(old[k].in_own_axes, x) for k, x in _dosa(source, hyper).items()}
    else:
        read: Callable[..., Known] = (
            _adafactor if isinstance(source, optax.FactoredState) else _adam
        )
        moments = zip(tensors, *map(jax.tree.leaves, source[1:]), strict=True)
        known = {t.index: read(t, *arrays, count, hyper) for t, *arrays in moments if t.size}
    return {
        k: jax.tree.map(tensors[k].layers_first, _grown(x, tensors[k].own_shape))
        for k, x in known.items()
    }


def _adam(
    tensor: Tensor, mu: jax.Array, nu: jax.Array, count: jax.Array, hyper: Hyperparameters
) -> Known:
    if tensor.is_complex:
        nu = jnp.stack([jnp.real(nu) / 2] * 2, axis=-1)
    return Known.from_adam(as_real(mu), nu, count, hyper)


def _adafactor(
    tensor: Tensor, row: jax.Array, column: jax.Array, v: jax.Array, count: jax.Array, _: object
) -> Known:
    """Optax factors the two longest axes, and leaves a single element in what it does not use."""
    shape, is_factored = tensor.own_shape, v.shape != tensor.own_shape
    if is_factored:
        second, longest = map(int, np.argsort((1, 1, *shape))[-2:] - 2)
        expected = [tuple(np.delete(shape, axis)) for axis in (longest, second) if axis >= 0]
        if [row.shape, column.shape] != expected:
            raise ValueError(
                f"`state` was made for {tensor.name!r} in another shape than {shape}. Convert it "
                "with the old parameters first."
            )
        row, column = jnp.expand_dims(row, longest), jnp.expand_dims(column, second)
        v = ratio(row, jnp.mean(row, second, keepdims=True)) * column
    age = jnp.full(shape, count * (not is_factored), jnp.int32)
    return Known(v.astype(jnp.float32), jnp.zeros(shape, jnp.float32), age)


def _dosa(source: Stages, hyper: Hyperparameters) -> dict[int, Known]:
    anchor, _, select, last = source
    layout, count = anchor.blueprint.layout, anchor.count

    def dense(tensor: Tensor) -> Known:
        if tensor.why_exact:
            return Known.from_adam(last.mu[tensor.index], anchor.nu[tensor.index], count, hyper)
        v = jnp.broadcast_to(anchor.estimate(tensor).root() ** 2, tensor.shape)
        kept = last.blueprint.momenta.get(tensor.index)
        momentum = kept.read(last.stored(tensor), tensor.shape) if kept else jnp.zeros_like(v)
        return Known(v, momentum, jnp.full(v.shape, count if "v" in tensor.pins else 0, jnp.int32))

    known = {tensor.index: dense(tensor) for tensor in layout.filled}
    if select is None:
        return known
    candidates = select.blueprint.candidates
    pages, ages = map(candidates.by_member, select.ledger)
    for member in candidates.members:
        k, shape = member.tensor.index, member.tensor.shape
        exact = Paging(member.tiling, select.blueprint.pages_of(member)).v(
            select.pool, pages[k], shape
        )
        age = jnp.broadcast_to(member.tiling.spread(ages[k]), shape)
        known[k] = known[k]._replace(v=jnp.where(age > 0, exact, known[k].v), v_age=age)
    return known


def _grown(known: Known, shape: Shape) -> Known:
    """New rows have no momentum, and the usual `v`: one of zero would make their steps huge."""
    if known.v.shape == shape:
        return known
    widths = [(0, new - old) for old, new in zip(known.v.shape, shape, strict=True)]
    padded = jax.tree.map(lambda x: jnp.pad(x, widths), known)
    return padded._replace(v=jnp.pad(known.v, widths, "mean"))
