"""Deciding when each tensor steps: a layer at a time inside a scan, or whole after a segment."""

import collections
import functools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from dosa_optax._backward.backward_pass import Backward, Loop
from dosa_optax._backward.graph import Graph, Node, Scan, Value

FROZEN, UNSCANNED = "frozen", "no scan goes through its layers"
OTHER_AXIS = "`stacked` gives it another axis than its scan has"
_ALL = -1
# Unless told otherwise, a device keeps this many bytes of a microbatch's saved inputs.
_SMALL_ENOUGH_TO_KEEP = 2**26


class Segment(NamedTuple):
    """Some of the backward pass, then the nodes that step the tensors which it has finished."""

    nodes: list[Node]
    loop: Loop | None
    steps: list[Node]


class Placement(NamedTuple):
    """How one tensor steps.

    Attributes:
      why_whole: None if it steps a layer at a time, in `layers` parts.
      shared: it does, but another of its uses gives a term of its gradient that is whole.
    """

    why_whole: str | None
    layers: int = 1
    shared: bool = False


class Schedule(NamedTuple):
    """`saved` is what scans stack for later scans, and `offloaded` the part of it on the host."""

    segments: list[Segment]
    later: list[Node]
    placements: list[Placement]
    saved: set[Value]
    offloaded: set[Value]


def dependence(nodes: Iterable[Node], graph: Graph, gradients: list[Value]) -> dict[Value, int]:
    """For each value that depends on gradients, a set of bits that says on which."""
    bits: dict[Value, int] = collections.defaultdict(int)
    for index, gradient in enumerate(gradients):
        bits[gradient] |= 1 << index
    for node in nodes:
        if found := _union(bits, node.inputs):
            for value in node.outputs:
                bits[value] |= _ALL if value in graph.pooled else found
    return bits


def schedule(
    backward: Backward,
    params: list[Value],
    gradients: list[Value | None],
    stepped: list[Value],
    outputs: list[Value],
    offload: bool | None,
) -> Schedule:
    """`stepped` are the new parameters, and a frozen one has no gradient."""
    later = backward.later(outputs)
    possible = backward.loops(later)
    # One tensor's gradient may be a term of another's, which the tail adds up.
    updating = [node for node in later if node.index >= backward.end]
    bits = dependence(updating, backward.graph, [x or Value(None) for x in gradients])
    of_tensor = collections.defaultdict(list)
    for node in (node for node in updating if not node.channels):
        of_tensor[_union(bits, node.outputs[:1] or node.inputs)].append(node)
    placements = [
        _place(backward, possible, *tensor, of_tensor[1 << index])
        for index, tensor in enumerate(zip(params, gradients, stepped, strict=True))
    ]
    early = [new for new, place in zip(stepped, placements, strict=True) if not place.why_whole]
    feeding = {x for node in backward.graph.ancestors(early, backward.members) for x in node.inputs}
    loops = {loop.scan: loop for loop in backward.loops(later, feeding)}

    ready = backward.ready_after(later)
    due: dict[int, list[Node]] = collections.defaultdict(list)
    for index, (param, gradient) in enumerate(zip(params, gradients, strict=True)):
        if gradient and placements[index].why_whole and not _is_vector(param.shape):
            needs = (ready[x] for node in of_tensor[1 << index] for x in node.inputs)
            due[max([*needs, backward.last_read.get(param, -1)])] += of_tensor[1 << index]
    if backward.varying:
        due = _where_least_is_kept(due, backward, loops)

    segments = [Segment([], None, [])]
    for node in backward.nodes:
        if node in loops:
            segments.append(Segment([node], loops[node], []))
        else:
            segments[-1].nodes.append(node)
        segments[-1].steps.extend(due[node.index])
        if node in loops or due[node.index]:
            segments.append(Segment([], None, []))
    segments = [each for each in segments if each.nodes]
    return Schedule(segments, later, placements, *_saved(backward, loops, offload))


def _place(
    backward: Backward,
    loops: list[Loop],
    param: Value,
    gradient: Value | None,
    stepped: Value,
    own: list[Node],
) -> Placement:
    """`own` are the nodes that read this tensor's gradient and no other's."""
    if gradient is None:
        return Placement(FROZEN)
    path = set(backward.graph.ancestors([stepped], backward.members))
    for loop in reversed(loops):
        stopped = next((node for node in loop.stopped if node in path), None)
        if stepped not in loop.axes and stopped is None:
            continue
        if _is_vector(param.shape, loop.layers):
            return Placement("each layer has only a vector")
        if backward.last_read.get(param, -1) > loop.scan.index:
            return Placement("it is used outside its scan too")
        if stopped:
            return Placement(_why_stopped(stopped, loop, backward))
        pieces = {x for node in own for x in (*node.inputs, *node.outputs) if x in loop.axes}
        for node in loop.stopped:
            if any(x in pieces and x.size >= param.size for x in node.inputs):
                return Placement(f"{node.origin()} reads all its layers at once")
        tail = backward.graph.ancestors([gradient], backward.members)
        others = {x for node in tail for x in node.inputs if x.node in backward.members}
        shared = not all(x in loop.axes or backward.is_view(x) for x in others)
        return Placement(None, loop.layers, shared)
    return Placement(UNSCANNED)


def _why_stopped(node: Node, loop: Loop, backward: Backward) -> str:
    stacks = [(x, loop.axes[x]) for x in node.inputs if x in loop.axes]
    if node.name == "reshard":
        return "its layers are on different devices"
    if node.index < backward.end or any(x.shape[axis] != loop.layers for x, axis in stacks):
        return "it is reshaped for its scan, or used outside it too"
    if node.call:
        return node.call.why_whole or OTHER_AXIS
    return f"{node.origin()} mixes its layers"


def _where_least_is_kept(
    due: dict[int, list[Node]], backward: Backward, loops: dict[Node, Loop]
) -> dict[int, list[Node]]:
    """Puts each step off, no further than the next, to where the microbatches keep least.

    What crosses the end of a segment exists for all of them at once. Just after a head, that
    would be all that the last norm saved.
    """
    changes: dict[int, int] = collections.defaultdict(int)
    for value in backward.varying.intersection(backward.last_read):
        if value.node:
            changes[value.node.index] += value.nbytes
            changes[backward.last_read[value]] -= value.nbytes
    moved: dict[int, list[Node]] = collections.defaultdict(list)
    kept, least, place = 0, 0, None
    for node in backward.nodes:
        kept += changes[node.index]
        if node in loops or due[node.index]:
            moved[node.index], least = due[node.index], kept
            place = None if node in loops else node.index
        elif place is not None and kept < least:
            moved[node.index], least, place = moved.pop(place), kept, node.index
    return moved


def _saved(
    backward: Backward, loops: dict[Node, Loop], offload: bool | None
) -> tuple[set[Value], set[Value]]:
    """Only what a loop reads a layer at a time, for one microbatch after another, can move."""
    made, by_layer, whole = set[Value](), set[Value](), backward.results | backward.terms
    for node in backward.nodes:
        stacks = Scan.of(node).inputs(node.inputs)[2] if node.name == "scan" else []
        by_layer.update(stacks)
        whole.update(node.inputs[: len(node.inputs) - len(stacks) * (node in loops)])
        if node.name == "scan" and node not in loops:
            made.update(node.outputs[Scan.of(node).carries :])
    movable = {x for x in made & by_layer & backward.varying - whole if x.is_floating}
    if offload is None:
        return made & by_layer, {x for x in movable if x.nbytes > _SMALL_ENOUGH_TO_KEEP}
    return made & by_layer, movable if offload else set()


def _union(bits: dict[Value, int], values: list[Value]) -> int:
    return functools.reduce(operator.or_, (bits[x] for x in values), 0)


def _is_vector(shape: tuple[int, ...], layers: int = 1) -> bool:
    """It is too small to be worth the kernels that stepping early costs."""
    return math.prod(shape) // layers in (0, 1, *shape)
