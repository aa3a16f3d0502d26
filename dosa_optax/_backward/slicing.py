"""Running equations that were traced on a whole stack on one layer of it."""

import math
from collections.abc import Callable
from typing import Any

import jax

from dosa_optax._backward.graph import Node, Value

# The axis that counts layers in each input, or None for an input that every layer reads whole.
Axes = list[int | None]

_ELEMENT_WISE = frozenset(
    """abs add add_any and atan2 bitcast_convert_type cbrt ceil clamp convert_element_type copy
    cos div eq erf exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max
    mesh_cast min mul name ne neg not or pow reduce_precision rem reshard round rsqrt select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sqrt square
    stop_gradient sub tanh xor""".split()  # noqa: SIM905
)


def input_axes(node: Node, axis: int) -> Axes | None:
    """What one index of the results' `axis` needs of each input. None if it mixes the layers."""
    shape = node.outputs[0].shape

    def same(value: Value, at: int = axis) -> int | None:
        return at if value.shape[at : at + 1] == (shape[axis],) else None

    if node.call:
        own = node.call.counts.own
        axes = [same(value) if k < own else None for k, value in enumerate(node.inputs)]
        return None if axis or node.call.why_whole else axes
    if node.name in _ELEMENT_WISE and all(len(x.shape) in (0, len(shape)) for x in node.inputs):
        return list(map(same, node.inputs))
    if node.name == "transpose":
        return [node.params["permutation"][axis]]
    if node.name == "broadcast_in_dim":
        kept = node.params["broadcast_dimensions"]
        return [same(node.inputs[0], kept.index(axis)) if axis in kept else None]
    if node.name == "reshape" and node.params["dimensions"] is None:
        old = node.inputs[0].shape
        aligned = (a for a in range(len(old)) if math.prod(old[:a]) == math.prod(shape[:axis]))
        found = next((a for a in aligned if old[a] == shape[axis]), None)
        return None if found is None else [found]
    return None


def result_axis(node: Node, known: dict[Value, int]) -> int | None:
    """The axis that counts layers in the results, given that of some inputs, if there is one."""
    for axis in range(len(node.outputs[0].shape)):
        axes = input_axes(node, axis)
        if axes and all(known.get(x, a) == a for x, a in zip(node.inputs, axes, strict=True)):
            return axis
    return None


class Layer:
    """One layer of any value, with an axis of length one where the layers were.

    A cast, a transpose or a decayed moment of a whole stack would be as large as the stack, so
    each is computed again from the layer of its inputs.
    """

    def __init__(
        self, index: jax.Array, whole: Callable[[Value], Any], is_view: Callable[[Value], bool]
    ) -> None:
        self.index, self._whole, self._is_view = index, whole, is_view
        self.known: dict[tuple[Value, int], Any] = {}

    def of(self, value: Value, axis: int | None) -> Any:
        if axis is None:
            return self._whole(value)
        if (value, axis) not in self.known:
            if value.node and self._is_view(value) and input_axes(value.node, axis):
                self.run(value.node, axis)
            else:
                array = self._whole(value)
                self.known[value, axis] = jax.lax.dynamic_slice_in_dim(array, self.index, 1, axis)
        return self.known[value, axis]

    def run(self, node: Node, axis: int) -> list[Any]:
        arrays = list(map(self.of, node.inputs, input_axes(node, axis) or ()))
        shape = node.outputs[0].shape
        name = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}.get(node.name)
        changes = {name: (*shape[:axis], 1, *shape[axis + 1 :])} if name else {}
        results = node.run(arrays, self.index, **changes)
        self.known |= zip(((value, axis) for value in node.outputs), results, strict=True)
        return results
