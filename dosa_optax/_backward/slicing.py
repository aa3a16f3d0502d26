"""Running equations that were traced on a whole stack on one layer of it."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from dosa_optax._backward.graph import Node, Value

# The axis that counts layers in each input, or None for an input that every layer reads whole.
Axes = list[int | None]

_ELEMENT_WISE = frozenset(
    """abs add add_any and atan2 bitcast_convert_type cbrt ceil clamp conj convert_element_type
    copy cos div eq erf exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p
    logistic lt max mesh_cast min mul name ne neg not or pow real reduce_precision rem reshard
    round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sqrt square stop_gradient sub tanh xor""".split()  # noqa: SIM905
)


# How the results for each layer make the result for all.
_REDUCTIONS: dict[str, Callable[..., jax.Array]] = {
    "reduce_and": jnp.all,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_or": jnp.any,
    "reduce_sum": jnp.sum,
}


def input_axes(node: Node, axis: int, layers: int) -> Axes | None:
    """What one layer of the results needs of each input. None if it mixes the layers.

    A layer is one of `layers` equal parts of `axis`. That is a single index, unless a reshape has
    merged the layers with a later axis.
    """
    axes = _input_axes(node, axis, layers)
    cut = [(node.outputs[0], axis), *zip(node.inputs, axes or (), strict=False)]
    if any(at is not None and (x.shape[at] % layers or x.is_sharded_along(at)) for x, at in cut):
        return None
    return axes


def _input_axes(node: Node, axis: int, layers: int) -> Axes | None:
    shape = node.outputs[0].shape

    def same(value: Value, at: int = axis) -> int | None:
        return at if value.shape[at : at + 1] == (shape[axis],) else None

    if node.call and node.call.by_rows:
        return list(map(same, node.inputs)) if axis < len(shape) - 1 else None
    if node.call:
        own = node.call.counts.own
        axes = [same(value) if k < own else None for k, value in enumerate(node.inputs)]
        return None if axis or shape[0] != layers or node.call.why_whole else axes
    if node.name in _ELEMENT_WISE and all(len(x.shape) in (0, len(shape)) for x in node.inputs):
        return list(map(same, node.inputs))
    if node.name in _REDUCTIONS:
        return [[a for a in range(len(node.inputs[0].shape)) if a not in node.params["axes"]][axis]]
    if node.name == "transpose":
        return [node.params["permutation"][axis]]
    if node.name == "broadcast_in_dim":
        kept = node.params["broadcast_dimensions"]
        return [same(node.inputs[0], kept.index(axis)) if axis in kept else None]
    if node.name == "reshape" and node.params["dimensions"] is None:
        old = node.inputs[0].shape
        aligned = (a for a in range(len(old)) if math.prod(old[:a]) == math.prod(shape[:axis]))
        found = next((a for a in aligned if old[a] % layers == 0), None)
        return None if found is None else [found]
    return None


def result_axis(node: Node, known: dict[Value, int], layers: int) -> int | None:
    """The axis that counts layers in the results, given that of some inputs, if there is one."""
    for axis in range(len(node.outputs[0].shape) if node.outputs else 0):
        axes = input_axes(node, axis, layers)
        if axes and all(known.get(x, a) == a for x, a in zip(node.inputs, axes, strict=True)):
            return axis
    return None


def is_cheap(node: Node) -> bool:
    """Whether it only casts, moves, unpacks or combines elements."""
    moves = node.name in ("broadcast_in_dim", "reshape", "transpose")
    return (moves or node.name in _ELEMENT_WISE or node.unpacks) and not node.channels


def is_total(node: Node, axis: int) -> bool:
    """Whether it reduces its inputs along `axis`, and each layer to less than the layer."""
    if node.name == "dot_general":
        return not node.outputs[0].shape and all(len(x.shape) == 1 for x in node.inputs)
    axes = node.params["axes"] if node.name in _REDUCTIONS else ()
    return axis in axes and (len(axes) > 1 or not node.outputs[0].shape)


def total(node: Node, parts: jax.Array) -> jax.Array:
    return _REDUCTIONS.get(node.name, jnp.sum)(parts, axis=0).astype(parts.dtype)


class Layer:
    """One layer of any value, which keeps the axis where the layers were.

    A cast, a transpose or a decayed moment of a whole stack would be as large as the stack, so
    each is computed again from the layer of its inputs.
    """

    def __init__(
        self,
        index: jax.Array,
        layers: int,
        whole: Callable[[Value], jax.Array],
        is_view: Callable[[Value], bool],
    ) -> None:
        self.index, self._layers, self._whole, self._is_view = index, layers, whole, is_view
        self.known: dict[tuple[Value, int], jax.Array] = {}

    def of(self, value: Value, axis: int | None) -> jax.Array:
        if axis is None:
            return self._whole(value)
        if (value, axis) not in self.known:
            if value.node and self._is_view(value) and input_axes(value.node, axis, self._layers):
                self.run(value.node, axis)
            else:
                self.known[value, axis] = self.cut(self._whole(value), axis)
        return self.known[value, axis]

    def cut(self, array: jax.Array, axis: int) -> jax.Array:
        extent, mesh = array.shape[axis] // self._layers, jax.typeof(array).sharding.mesh
        start = self._start(extent)
        if mesh.empty or mesh == jax.sharding.get_abstract_mesh():
            return jax.lax.dynamic_slice_in_dim(array, start, extent, axis)
        # The stages make their arrays on Auto axes, also under Explicit ones.
        with jax.sharding.use_abstract_mesh(mesh):
            start = jax.sharding.reshard(start, jax.NamedSharding(mesh, jax.P()))
            return jax.lax.dynamic_slice_in_dim(array, start, extent, axis)

    def put(self, array: jax.Array, layer: jax.Array, axis: int) -> jax.Array:
        start = self._start(layer.shape[axis])
        return jax.lax.dynamic_update_slice_in_dim(array, layer, start, axis)

    def run(self, node: Node, axis: int) -> list[jax.Array]:
        arrays = list(map(self.of, node.inputs, input_axes(node, axis, self._layers) or ()))
        shape = list(node.outputs[0].shape)
        shape[axis] //= self._layers
        name = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}.get(node.name)
        results = node.run(arrays, self.index, **{name: tuple(shape)} if name else {})
        self.known |= zip(((value, axis) for value in node.outputs), results, strict=True)
        return results

    def _start(self, extent: int) -> jax.Array:
        return self.index if extent == 1 else self.index * extent
