"""The graph of `value_and_grad`, and what can move into its scans."""

import collections
import dataclasses
from collections.abc import Iterable

import jax.numpy as jnp

from dosa_optax._backward import slicing
from dosa_optax._backward.graph import Graph, Node, Scan, Value

# They turn terms into a gradient, and commute with a mean over microbatches.
_LINEAR = frozenset(
    "add_any convert_element_type copy name reshape reshard sharding_constraint transpose".split()  # noqa: SIM905
)


@dataclasses.dataclass
class Loop:
    """A scan of the backward pass, and the later nodes that move into it.

    Attributes:
      axes: the axis that counts layers, for each value that exists one layer at a time.
      nodes: each with that axis in its results.
      totals: reductions over the layers, which reduce each layer here, with their inputs' axis.
      stopped: the nodes that read such values but cannot move.
    """

    scan: Node
    layers: int
    axes: dict[Value, int]
    nodes: dict[Node, int] = dataclasses.field(default_factory=dict)
    totals: dict[Node, int] = dataclasses.field(default_factory=dict)
    stopped: list[Node] = dataclasses.field(default_factory=list)

    def take(self, later: list[Node], ready: dict[Value, int], graph: Graph) -> None:
        for node in later:
            known = [self.axes[x] for x in node.inputs if x in self.axes]
            if not known:
                continue
            if not all(x in self.axes or ready[x] < self.scan.index for x in node.inputs):
                self.stopped.append(node)
            elif (axis := slicing.result_axis(node, self.axes, self.layers)) is not None:
                self.nodes[node] = axis
                self.axes |= {x: axis for x in node.outputs if x.shape and x not in graph.pooled}
            elif slicing.is_total(node, known[0]):
                self.totals[node] = known[0]
            else:
                self.stopped.append(node)


class Backward:
    """The nodes of `value_and_grad`. Its *tail* only adds up and reshapes gradients' terms.

    Attributes:
      terms: the values that the tail, or the optimizer, reads.
      repeated: the nodes that run for each microbatch.
      varying: their results, and the microbatch's own arrays.
      unpacked: the values of packed weights, and the views of those.
    """

    def __init__(
        self, graph: Graph, results: list[Value], gradients: list[Value], batch: Iterable[Value]
    ) -> None:
        self.graph, self.end = graph, len(graph.nodes)
        nodes = graph.with_effects([*results, *gradients])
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
        self.members, self.results = set(self.nodes), set(results)
        self._tail = [node for node in nodes if node not in self.members]
        self._private = self.terms - read
        self.last_read = {x: node.index for node in self.nodes for x in node.inputs}

        self.varying, self.repeated = set(batch), set[Node]()
        for node in self.nodes if self.varying else ():
            if node.channels or not node.outputs or self.varying.intersection(node.inputs):
                self.repeated.add(node)
                self.varying.update(node.outputs)
        self._views, self.unpacked = set[Value](), set[Value]()
        for node in self.nodes:
            if slicing.is_cheap(node) and all(not x.shape or self.is_view(x) for x in node.inputs):
                self._views.update(set(node.outputs) - self.varying)
                if node.unpacks or self.unpacked.intersection(node.inputs):
                    self.unpacked.update(set(node.outputs) - self.varying)

    def is_view(self, value: Value) -> bool:
        """Whether it is a cheap function of inputs and constants, as a transposed stack is."""
        if value.node is None:
            return value not in self.varying and not value.is_ref
        return value in self._views

    def later(self, outputs: list[Value]) -> list[Node]:
        """The tail, and the nodes added since that have effects or that `outputs` need."""
        return self._tail + [n for n in self.graph.with_effects(outputs) if n.index >= self.end]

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
        for node in (node for node in self.nodes if node.name == "scan"):
            scan = Scan.of(node)
            stacks = set(node.outputs[scan.carries :]) & self._private
            axes = dict.fromkeys(stacks if among is None else stacks & among, 0)
            if axes and scan.length > 1:
                loops.append(Loop(node, scan.length, axes))
                loops[-1].take(later, ready, self.graph)
        return loops

    def layer_axes(self, gradients: list[Value]) -> list[int | None]:
        """For each, the axis whose entries a scan makes one at a time, if there is one."""
        axes = {
            value: axis
            for loop in self.loops(self._tail)
            for value, axis in loop.axes.items()
            if value.shape[axis] == loop.layers
        }
        return list(map(axes.get, gradients))
