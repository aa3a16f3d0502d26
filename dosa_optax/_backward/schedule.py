"""Deciding when each tensor steps: a layer at a time inside a scan, or whole after a segment."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp

from dosa_optax._backward import slicing
from dosa_optax._backward.graph import Graph, Node, Scan, Value

# They turn terms into a gradient, and commute with a mean over microbatches.
_LINEAR = frozenset(
    "add_any convert_element_type copy name reshape reshard sharding_constraint transpose".split()  # noqa: SIM905
)
_ALL = -1
FROZEN, UNSCANNED = "frozen", "no scan goes through its layers"


def dependence(nodes: Iterable[Node], graph: Graph, gradients: list[Value]) -> dict[Value, int]:
    """For each value that depends on gradients, a set of bits that says on which."""
    bits: dict[Value, int] = collections.defaultdict(int)
    for index, gradient in enumerate(gradients):
        bits[gradient] |= 1 << index
    for node in nodes:
        if found := functools.reduce(operator.or_, (bits[x] for x in node.inputs), 0):
            for value in node.outputs:
                bits[value] |= _ALL if value in graph.pooled else found
    return bits


@dataclasses.dataclass
class Loop:
    """A scan of the backward pass, and the later nodes that move into it.

    Attributes:
      nodes: each with the axis that counts layers in its results.
      axes: that axis, for each value that exists one layer at a time.
      stopped: the nodes that read such values but cannot move.
    """

    scan: Node
    nodes: dict[Node, int]
    axes: dict[Value, int]
    stopped: list[Node]


class Backward:
    """The nodes of `value_and_grad`. Its *tail* only adds up and reshapes gradients' terms."""

    def __init__(self, graph: Graph, results: list[Value], gradients: list[Value]) -> None:
        effects = [node for node in graph.nodes if node.has_effects]
        needed = [*results, *gradients, *(x for node in effects for x in node.inputs)]
        nodes = sorted({*graph.ancestors(needed), *effects}, key=lambda node: node.index)
        self.graph, self.end = graph, len(graph.nodes)
        self.nodes: list[Node] = []
        self.terms, read = set(gradients), set(results)
        for node in reversed(nodes):
            linear = node.name in _LINEAR and jnp.issubdtype(node.inputs[0].aval.dtype, jnp.inexact)
            if linear and node.outputs[0] not in read:
                self.terms.update(node.inputs)
            else:
                read.update(node.inputs)
                self.nodes.append(node)
        self.nodes.reverse()
        self._tail = sorted(set(nodes) - set(self.nodes), key=lambda node: node.index)
        self._private = self.terms - read
        self.members = set(self.nodes)
        self.last_read = {x: node.index for node in self.nodes for x in node.inputs}

    def later(self, outputs: list[Value]) -> list[Node]:
        """The tail, and the nodes added since that `outputs` need."""
        return self._tail + [n for n in self.graph.ancestors(outputs) if n.index >= self.end]

    def ready_after(self, later: list[Node]) -> dict[Value, int]:
        """For each value, the last node of the backward pass that it needs."""
        ready: dict[Value, int] = collections.defaultdict(lambda: -1)
        ready |= {value: node.index for node in self.nodes for value in node.outputs}
        for node in later:
            ready |= dict.fromkeys(node.outputs, max((ready[x] for x in node.inputs), default=-1))
        return ready

    def loops(self, later: list[Node], among: set[Value] | None = None) -> list[Loop]:
        """Moves all that it can into each scan that stacks terms of gradients, or those `among`."""
        ready, loops = self.ready_after(later), []
        for scan in (node for node in self.nodes if node.name == "scan"):
            stacks = set(scan.outputs[Scan.of(scan).carries :]) & self._private
            axes = dict.fromkeys(stacks if among is None else stacks & among, 0)
            if axes and Scan.of(scan).length > 1:
                loops.append(self._moved_into(Loop(scan, {}, axes, []), later, ready))
        return loops

    def _moved_into(self, loop: Loop, later: list[Node], ready: dict[Value, int]) -> Loop:
        for node in later:
            if not any(x in loop.axes for x in node.inputs):
                continue
            in_time = all(x in loop.axes or ready[x] < loop.scan.index for x in node.inputs)
            axis = slicing.result_axis(node, loop.axes) if in_time else None
            if axis is None:
                loop.stopped.append(node)
                continue
            loop.nodes[node] = axis
            loop.axes |= {x: axis for x in node.outputs if x.shape and x not in self.graph.pooled}
        return loop


class Segment(NamedTuple):
    """Some of the backward pass, then the nodes that step the tensors which it has finished."""

    nodes: list[Node]
    loop: Loop | None
    steps: list[Node]


class Schedule(NamedTuple):
    """`why_whole` is None for a tensor that steps a layer at a time."""

    segments: list[Segment]
    later: list[Node]
    why_whole: list[str | None]


def schedule(
    backward: Backward,
    params: list[Value],
    gradients: list[Value | None],
    stepped: list[Value],
    outputs: list[Value],
) -> Schedule:
    """`stepped` are the new parameters, and a frozen one has no gradient."""
    later = backward.later(outputs)
    possible = backward.loops(later)
    why_whole = [
        _why_whole(backward, possible, *tensor)
        for tensor in zip(params, gradients, stepped, strict=True)
    ]
    early = [new for new, why in zip(stepped, why_whole, strict=True) if why is None]
    feeding = {x for node in backward.graph.ancestors(early, backward.members) for x in node.inputs}
    loops = {loop.scan: loop for loop in backward.loops(later, feeding)}

    bits = dependence(later, backward.graph, [x or Value(None) for x in gradients])
    of_tensor = collections.defaultdict(list)
    for node in later:
        of_tensor[bits[node.outputs[0]]].append(node)
    ready = backward.ready_after(later)
    due: dict[int, list[Node]] = collections.defaultdict(list)
    for index, (param, gradient) in enumerate(zip(params, gradients, strict=True)):
        if gradient and why_whole[index] and not _is_vector(param.shape):
            due[max(ready[gradient], backward.last_read.get(param, -1))] += of_tensor[1 << index]

    segments = [Segment([], None, [])]
    for node in backward.nodes:
        if node in loops:
            segments.append(Segment([node], loops[node], []))
        else:
            segments[-1].nodes.append(node)
        segments[-1].steps.extend(due[node.index])
        if node in loops or due[node.index]:
            segments.append(Segment([], None, []))
    return Schedule([each for each in segments if each.nodes], later, why_whole)


def _why_whole(
    backward: Backward, loops: list[Loop], param: Value, gradient: Value | None, stepped: Value
) -> str | None:
    if gradient is None:
        return FROZEN
    path = set(backward.graph.ancestors([stepped], backward.members))
    for loop in reversed(loops):
        stopped = next((node for node in loop.stopped if node in path), None)
        if stepped not in loop.axes and stopped is None:
            continue
        if _is_vector(param.shape, Scan.of(loop.scan).length):
            return "each layer has only a vector"
        if backward.last_read.get(param, -1) > loop.scan.index:
            return "it is used outside its scan too"
        if stopped is None:
            return None
        if stopped.call:
            return stopped.call.why_whole or "`stacked` gives it another axis than its scan has"
        if stopped.index < backward.end:
            return "it is reshaped for its scan, or used outside it too"
        return f"{stopped.origin()} mixes its layers"
    return UNSCANNED


def _is_vector(shape: tuple[int, ...], layers: int = 1) -> bool:
    """It is too small to be worth the kernels that stepping early costs."""
    return math.prod(shape) // layers in (0, 1, *shape)
