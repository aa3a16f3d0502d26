"""Tracing a schedule's nodes again, in their new order and their new loops."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from dosa_optax import _xla
from dosa_optax._backward import slicing
from dosa_optax._backward.graph import Node, Scan, Value
from dosa_optax._backward.microbatches import Batch
from dosa_optax._backward.schedule import Backward, Loop, Schedule, Segment

Arrays = dict[Value, Any]


class Execution:
    """Gives every value its array.

    Attributes:
      whole: values that no microbatch changes, and the means of the gradients' terms.
      each: the others, stacked over the microbatches.
      replaces: the input whose place each new parameter or array of state takes.
    """

    def __init__(
        self,
        backward: Backward,
        schedule: Schedule,
        batch: Batch,
        each: Arrays,
        replaces: dict[Value, Value],
    ) -> None:
        self.graph, self.terms, self.schedule = backward.graph, backward.terms, schedule
        self.batch = batch
        self.whole = {x: batch.mean(each[x]) for x in self.terms.intersection(each)}
        self.each, self.replaces, self.varying = dict(each), replaces, set(each)
        for node in backward.nodes:
            if self.varying.intersection(node.inputs):
                self.varying.update(node.outputs)
        self.readers: dict[Value, set[Node | None]] = collections.defaultdict(set)
        for node in backward.nodes + schedule.later:
            for value in node.inputs:
                self.readers[value].add(node)
        self.in_backward, self.done = backward.members, set(backward.members)

    def run(self, results: list[Value], outputs: list[Value]) -> tuple[list[Any], list[Any]]:
        """`results` are the loss function's, and come stacked if there are microbatches."""
        for value in results + outputs:
            self.readers[value].add(None)
        self.results, segments = set(results), self.schedule.segments
        for segment, following in zip(segments, [*segments[1:], None], strict=False):
            if segment.loop:
                self._loop(segment.loop)
            else:
                self._segment(segment.nodes)
            self._finish(segment.steps)
            if following and segment.steps:
                self._hold_back(following, segment.steps)
        self._finish(self.schedule.later)
        count = next(map(len, self.each.values()), None)
        return [self._stacked(x, count) for x in results], list(map(self.read, outputs))

    def read(self, value: Value) -> Any:
        value = self.graph.pooled.get(value, value)
        return self.whole[value] if value.node else self.whole.get(value, value.array)

    def _stacked(self, value: Value, count: int | None) -> Any:
        if value in self.varying:
            return self.each[value]
        return jax.lax.broadcast(self.read(value), [count] if count else [])

    def _finish(self, nodes: Iterable[Node]) -> None:
        """Runs later nodes whole, after those that they need."""
        wanted = [value for node in nodes for value in node.outputs]
        for node in self.graph.ancestors(wanted, self.done):
            self._store(self.whole, node, node.run(list(map(self.read, node.inputs))))
            self.done.add(node)

    def _store(self, arrays: Arrays, node: Node, results: list[Any]) -> None:
        arrays |= zip((self.graph.pooled.get(x, x) for x in node.outputs), results, strict=True)

    def _hold_back(self, following: Segment, steps: list[Node]) -> None:
        """Keeps XLA from putting these steps off, and their gradients with them."""
        inside = set(steps)
        made = (x for node in steps for x in node.outputs if x not in self.graph.pooled)
        results = [x for x in made if self.readers[x] - inside]
        read = dict.fromkeys(x for node in following.nodes for x in node.inputs if x.node)
        waiting = [x for x in read if x.shape and not self._is_view(x)]
        places = [(self.whole, x) for x in results]
        places += [(self.each if x in self.varying else self.whole, x) for x in waiting]
        places = [(arrays, x) for arrays, x in places if x in arrays]
        fenced = jax.lax.optimization_barrier([arrays[x] for arrays, x in places])
        for (arrays, value), array in zip(places, fenced, strict=True):
            arrays[value] = array

    def _is_view(self, value: Value) -> bool:
        """Whether it is a cheap function of inputs and constants, as a transposed stack is."""
        node = value.node
        if node is None or value in self.varying or node.call:
            return node is None and value not in self.varying
        if node not in self.in_backward:
            return True
        cheap = bool(value.shape) and slicing.input_axes(node, 0) is not None
        return cheap and all(not x.shape or self._is_view(x) for x in node.inputs)

    def _segment(self, nodes: list[Node]) -> None:
        varying = [node for node in nodes if self.varying.intersection(node.inputs)]
        inside = set(varying)
        for node in (node for node in nodes if node not in inside):
            self._store(self.whole, node, self._run(node, self.read))
        if not varying:
            return

        given = list(dict.fromkeys(x for node in varying for x in node.inputs if x in self.each))
        terms, kept = self._wanted([x for node in varying for x in node.outputs], inside)

        def one(arrays: list[Any]) -> tuple[list[Any], list[Any]]:
            found = dict(zip(given, arrays, strict=True))

            def read(value: Value) -> Any:
                return found[value] if value in self.varying else self.read(value)

            for node in varying:
                self._store(found, node, self._run(node, read))
            return [found[x] for x in terms], [found[x] for x in kept]

        arrays = [self.each[x] for x in given]
        means, stacks = self.batch.mean_and_stack(one, arrays)
        self.whole |= zip(terms, means, strict=True)
        self.each |= zip(kept, stacks, strict=True)

    def _wanted(self, made: list[Value], inside: set[Node]) -> tuple[list[Value], list[Value]]:
        """The gradients' terms among `made`, and what the rest of the backward pass reads."""
        outside = self.in_backward - inside
        kept = [x for x in made if x in self.results or self.readers[x] & outside]
        return [x for x in made if x in self.terms], kept

    def _run(self, node: Node, read: Callable[[Value], Any]) -> list[Any]:
        """A scan reads views of stacks a layer at a time, so that they are never stored."""
        scan = Scan.of(node) if node.name == "scan" else None
        if not scan or not any(x.node and self._is_view(x) for x in scan.inputs(node.inputs)[2]):
            return node.run(list(map(read, node.inputs)))
        constants, carries, stacks = scan.inputs(node.inputs)

        def trip(carries: list[Any], index: jax.Array) -> tuple[list[Any], list[Any]]:
            layer = slicing.Layer(index, read, self._is_view)
            slices = (layer.of(x, 0)[0] for x in stacks)
            results = scan.body(*map(read, constants), *carries, *slices)
            return results[: scan.carries], results[scan.carries :]

        carries, stacked = scan.again(trip, list(map(read, carries)))
        return carries + stacked

    def _loop(self, loop: Loop) -> None:
        """Weights and state ride in the carry. Scanned and also written, they would exist twice."""
        node, scan, inside = loop.scan, Scan.of(loop.scan), set(loop.nodes)
        needs = [x for each in loop.nodes for x in each.inputs if x not in loop.axes]
        self._finish(x.node for x in needs if x.node)
        made = [x for each in loop.nodes for x in each.outputs]
        pools = list(dict.fromkeys(self.graph.pooled[x] for x in made if x in self.graph.pooled))
        leaving = [x for x in made if self.readers[x] - inside and x not in self.graph.pooled]
        rewritten = [x for x in leaving if x in self.replaces and x in loop.axes]
        carried = [self.replaces[x] for x in rewritten] + pools
        stacks = node.outputs[scan.carries :]
        terms = [x for x in stacks if x in self.terms and self.readers[x] - inside]
        emitted = terms + [x for x in leaving if x not in rewritten]

        def trip(carry: Any, index: jax.Array) -> tuple[Any, Any]:
            held = dict(zip(carried, carry[1], strict=True))
            layer = slicing.Layer(
                index, lambda x: held[x] if x in pools else self.read(x), self._is_view
            )
            places = [(self.replaces[x], loop.axes[x]) for x in rewritten]
            slices = _xla.read_first(
                lambda: [jax.lax.dynamic_slice_in_dim(held[x], index, 1, a) for x, a in places],
                index,
            )
            layer.known |= zip(places, slices, strict=True)
            carries, means, kept = self._body(node, layer, carry[0])
            layer.known |= {(x, 0): mean[None] for x, mean in means.items()}
            for each, axis in loop.nodes.items():
                for value, array in zip(each.outputs, layer.run(each, axis), strict=True):
                    if value in self.graph.pooled:
                        held[self.graph.pooled[value]] = array
            for value in rewritten:
                old, axis = self.replaces[value], loop.axes[value]
                new = layer.of(value, axis)
                held[old] = jax.lax.dynamic_update_slice_in_dim(held[old], new, index, axis)
            parts = [_on_this_mesh(layer.known[x, loop.axes.get(x, 0)]) for x in emitted]
            return (carries, list(held.values())), (parts, [kept.get(x) for x in stacks])

        varies = bool(self.varying.intersection(node.inputs))
        count = len(next(iter(self.each.values()))) if varies else None
        carries = [self._stacked(x, count) for x in scan.inputs(node.inputs)[1]]
        (carries, held), (parts, kept) = scan.again(trip, (carries, list(map(self.read, carried))))

        self.whole |= zip(rewritten + pools, held, strict=True)
        for value, part in zip(emitted, parts, strict=True):
            self.whole[value] = _joined(part, value, loop.axes.get(value, 0))
        for value, array in zip(node.outputs, carries + kept, strict=True):
            if array is not None:
                swap = varies and value in stacks
                (self.each if varies else self.whole)[value] = (
                    array.swapaxes(0, 1) if swap else array
                )
            if varies and value in self.terms and value not in stacks:
                self.whole[value] = self.batch.mean(array)
        self.done |= inside

    def _body(self, node: Node, layer: slicing.Layer, carries: Any) -> tuple[Any, Arrays, Arrays]:
        """One layer's backward pass: its carries, its gradients' terms, and its other results."""
        scan = Scan.of(node)
        constants, _, stacks = scan.inputs(node.inputs)
        terms, kept = self._wanted(node.outputs[scan.carries :], {node})

        def layer_of(value: Value) -> Any:
            if value in self.varying:
                return jax.lax.dynamic_index_in_dim(self.each[value], layer.index, 1, False)
            return layer.of(value, 0)[0]

        arrays = [self.each[x] if x in self.varying else self.read(x) for x in constants]
        arrays += [*carries, *map(layer_of, stacks)]
        varies = [x in self.varying for x in node.inputs]
        varies[scan.constants : scan.constants + scan.carries] = [any(varies)] * scan.carries

        def one(own: dict[int, Any]) -> tuple[list[Any], Any]:
            results = scan.body(*map(own.get, range(len(arrays)), arrays))
            found = dict(zip(node.outputs, results, strict=True))
            return [found[x] for x in terms], (results[: scan.carries], [found[x] for x in kept])

        own = {k: array for k, array in enumerate(arrays) if varies[k]}
        means, (carries, others) = self.batch.mean_and_stack(one, own) if own else one({})
        return carries, dict(zip(terms, means, strict=True)), dict(zip(kept, others, strict=True))


def _on_this_mesh(x: jax.Array) -> jax.Array:
    """The stages work on Auto axes, whose arrays JAX 0.7 cannot stack under Explicit ones."""
    own, current = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    differs = not own.empty and not current.empty and own != current
    return jax.sharding.reshard(x, jax.P()) if differs and jax.__version_info__ < (0, 10) else x


def _joined(layers: jax.Array, value: Value, axis: int) -> jax.Array:
    """A value from the stack of its layers. Scalars add up."""
    assert value.node is not None
    with value.node.context:
        layers = _on_this_mesh(layers)
        return jnp.moveaxis(layers, 0, axis).reshape(value.shape) if value.shape else layers.sum()
