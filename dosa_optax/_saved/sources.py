"""What another optimizer's state knows of each tensor, for `convert`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dosa_optax._saved import transfer
from dosa_optax._saved.transfer import Known
from dosa_optax._state.anchors import AnchorState
from dosa_optax._state.layout import Tensor
from dosa_optax._state.trees import named_leaves
from dosa_optax._states import Stages
from dosa_optax._step.numerics import Hyperparameters, as_real, ratio

OPTAX_STATES = optax.ScaleByAdamState, optax.FactoredState


class Outline(NamedTuple):
    """A tensor as the old optimizer saw it. Adafactor's state does not tell its shape."""

    name: str
    shape: tuple[int, ...] | None

    def __str__(self) -> str:
        return f"{self.name} {self.shape or ''}".strip()


def outlines(source: Any) -> list[Outline]:
    if isinstance(source, Stages):
        return [Outline(t.name, t.own_shape) for t in source.anchor.blueprint.layout.tensors]
    if isinstance(source, optax.FactoredState):
        return [Outline(leaf.name, None) for leaf in named_leaves(source.v)]
    return [
        Outline(leaf.name, jax.eval_shape(as_real, leaf.value).shape)
        for leaf in named_leaves(source.mu)
    ]


def count_of(source: Any) -> jax.Array:
    (count,) = jax.tree.leaves(source.anchor.count if isinstance(source, Stages) else source.count)
    return count


def recall(source: Any, tensors: tuple[Tensor, ...], hyper: Hyperparameters) -> dict[int, Known]:
    """By the index, and in the shape, of the new optimizer's `tensors`."""
    count = count_of(source)
    if isinstance(source, Stages):
        old = source.anchor.blueprint.layout.tensors
        known = {k: jax.tree.map(old[k].in_own_axes, x) for k, x in _dosa(source, hyper).items()}
    else:
        read: Any = _adafactor if isinstance(source, optax.FactoredState) else _adam
        moments = zip(tensors, *map(jax.tree.leaves, source[1:]), strict=True)
        known = {t.index: read(t, *arrays, count, hyper) for t, *arrays in moments if t.size}
    return {
        k: jax.tree.map(tensors[k].layers_first, _grown(x, tensors[k].own_shape))
        for k, x in known.items()
    }


def _adam(tensor: Tensor, mu: Any, nu: Any, count: jax.Array, hyper: Hyperparameters) -> Known:
    if tensor.is_complex:
        nu = jnp.stack([jnp.real(nu) / 2] * 2, axis=-1)
    return Known.from_adam(as_real(mu), nu, count, hyper)


def _adafactor(tensor: Tensor, row: Any, column: Any, v: Any, count: jax.Array, _: Any) -> Known:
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
    zeros, never = jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)
    return Known(v.astype(jnp.float32), zeros, never + count * (not is_factored), never, zeros)


def _dosa(source: Stages, hyper: Hyperparameters) -> dict[int, Known]:
    anchor, _, select, last = source
    layout, count = anchor.blueprint.layout, anchor.count

    def dense(tensor: Tensor) -> Known:
        if tensor.why_exact:
            return Known.from_adam(last.mu[tensor.index], anchor.nu[tensor.index], count, hyper)
        v = jnp.broadcast_to(root(anchor, tensor) ** 2, tensor.shape)
        kept, age = last.blueprint.dense.get(tensor.index), jnp.full(v.shape, count)
        momentum = kept.read(last.stored(tensor)) if kept else jnp.zeros_like(v)
        ages = age * ("v" in tensor.pins), age * (kept is not None)
        return Known(v, momentum, *ages, jnp.zeros_like(v))

    known = {tensor.index: dense(tensor) for tensor in layout.tensors if tensor.size}
    if select is None or select.pool is None:
        return known
    if select.blueprint.scoring.score == "horizon":
        candidates = select.blueprint.candidates
        shares = select.probes.remembered[candidates.group_of_layer]
        per_tile, edges = jnp.repeat(shares, candidates.layer_tiles), candidates.first_tiles
        for (tensor, _, tiling), start, end in zip(
            candidates.members, edges, edges[1:], strict=False
        ):
            known[tensor.index] = known[tensor.index]._replace(
                oscillating=tiling.spread(per_tile[start:end])
            )
    return transfer.read_pool(select, known)


def root(anchor: AnchorState, tensor: Tensor) -> jax.Array:
    kind = anchor.blueprint.kind(tensor)
    return kind.root(kind.prepare(tensor.matrix, anchor.arrays(tensor)))


def _grown(known: Known, shape: tuple[int, ...]) -> Known:
    """New rows have no momentum, and the usual `v`: one of zero would make their steps huge."""
    if known.v.shape == shape:
        return known
    widths = [(0, new - old) for old, new in zip(known.v.shape, shape, strict=True)]
    padded = jax.tree.map(lambda x: jnp.pad(jnp.broadcast_to(x, known.v.shape), widths), known)
    return padded._replace(v=jnp.pad(known.v, widths, "mean"))
