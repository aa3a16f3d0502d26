"""Tracing a schedule's nodes again, in their new order and their new loops."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp

from dosa_optax._backward import slicing
from dosa_optax._backward.backward_pass import Backward, Loop
from dosa_optax._backward.graph import Node, Scan, Value
from dosa_optax._backward.microbatches import Batch
from dosa_optax._backward.schedule import Schedule, Segment
from dosa_optax._backward.tracing import Tree
from dosa_optax._core import xla

Arrays = dict[Value, jax.Array]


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
        self.backward, self.batch = backward, batch
        self.whole = {x: batch.mean(each[x]) for x in self.terms.intersection(each)}
        self.each, self.replaces, self.varying = dict(each), replaces, backward.varying
        self.readers: dict[Value, set[Node | None]] = collections.defaultdict(set)
        for node in backward.nodes + schedule.later:
            for value in node.inputs:
                self.readers[value].add(node)
        self.done, self.moved = set(backward.members), set[Node]()
        self.kept = set[Value]()

    def run(
        self, results: list[Value], outputs: list[Value], keep: Iterable[Value] = ()
    ) -> list[jax.Array]:
        """`results` are the loss function's, and come stacked if there are microbatches.

        The values to `keep` stay in `whole` or `each`, for a second pass.
        """
        self.kept = {*results, *keep}
        for value in results + outputs:
            self.readers[value].add(None)
        segments = self.schedule.segments
        for segment, following in zip(segments, [*segments[1:], None], strict=False):
            if segment.loop:
                self._loop(segment.loop)
            else:
                self._segment(segment.nodes)
            self._finish(segment.steps)
            if following and segment.steps:
                self._hold_back(following, segment.steps)
        self._finish([*self.schedule.later, *(x.node for x in outputs if x.node)])
        return [self._stacked(x, bool(self.varying)) for x in results] + [*map(self.read, outputs)]

    def read(self, value: Value) -> jax.Array:
        value = self.graph.pooled.get(value, value)
        return self.whole[value] if value.node else self.whole.get(value, value.array)

    def _stacked(self, value: Value, varies: bool) -> jax.Array:
        if value in self.varying:
            return self.each[value]
        return jax.lax.broadcast(self.read(value), [self.batch.count] if varies else [])

    def _finish(self, nodes: Iterable[Node]) -> None:
        """Runs later nodes whole, after those that they need."""
        for node in self.graph.including(list(nodes), short_of=self.done):
            self._store(self.whole, node, node.run(list(map(self.read, node.inputs))))
            self.done.add(node)

    def _store(self, arrays: Arrays, node: Node, results: list[jax.Array]) -> None:
        arrays |= zip((self.graph.pooled.get(x, x) for x in node.outputs), results, strict=True)

    def _hold_back(self, following: Segment, steps: list[Node]) -> None:
        """Keeps XLA from putting these steps off, and their gradients with them."""
        inside = set(steps)
        made = (x for node in steps for x in node.outputs if x not in self.graph.pooled)
        results = [x for x in made if self.readers[x] - inside]
        read = dict.fromkeys(x for node in following.nodes for x in node.inputs if x.node)
        waiting = [x for x in read if x.shape and not x.is_ref and not self._is_view(x)]
        waiting = [x for x in waiting if x not in self.schedule.offloaded]
        places = [(self.whole, x) for x in results]
        places += [(self.each if x in self.varying else self.whole, x) for x in waiting]
        places = [(arrays, x) for arrays, x in places if x in arrays]
        fenced = jax.lax.optimization_barrier([arrays[x] for arrays, x in places])
        for (arrays, value), array in zip(places, fenced, strict=True):
            arrays[value] = array

    def _is_view(self, value: Value) -> bool:
        """Whether a layer of it may be computed again. A loop does not keep its nodes' inputs."""
        if value.node is None or value.node in self.backward.members:
            return self.backward.is_view(value)
        return value.node.unpacks or not (value.node.call or value.node in self.moved)

    def _segment(self, nodes: list[Node]) -> None:
        varying = [node for node in nodes if node in self.backward.repeated]
        inside = set(varying)
        for node in (node for node in nodes if node not in inside):
            self._store(self.whole, node, self._run(node, self.read))
        if not varying:
            return

        given = list(dict.fromkeys(x for node in varying for x in node.inputs if x in self.each))
        terms, kept = self._wanted([x for node in varying for x in node.outputs], inside)

        def one(arrays: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            found = dict(zip(given, arrays, strict=True))

            def read(value: Value) -> jax.Array:
                return found[value] if value in self.varying else self.read(value)

            for node in varying:
                self._store(found, node, self._run(node, read))
            for value in (x for x in kept if x in self.schedule.offloaded):
                found[value] = jax.device_put(found[value], jax.memory.Space.Host)
            return [found[x] for x in terms], [found[x] for x in kept]

        arrays = [self.each[x] for x in given]
        means, stacks = self.batch.mean_and_stack(one, arrays)
        self.whole |= zip(terms, means, strict=True)
        self.each |= zip(kept, stacks, strict=True)

    def _wanted(self, made: list[Value], inside: set[Node]) -> tuple[list[Value], list[Value]]:
        """The gradients' terms among `made`, and what the rest of the backward pass reads."""
        outside = self.backward.members - inside
        kept = [x for x in made if x in self.kept or self.readers[x] & outside]
        return [x for x in made if x in self.terms], kept

    def _run(self, node: Node, read: Callable[[Value], jax.Array]) -> list[jax.Array]:
        """A scan reads views of stacks a layer at a time, so that they are never stored."""
        unpacked = self.backward.unpacked
        if unpacked.intersection(node.outputs):
            return node.run(list(map(read, node.inputs)))
        afresh = functools.partial(_afresh, unpacked=unpacked, read=read)
        if node.name != "scan":
            return node.run(afresh(node.inputs))
        scan, parts = Scan.of(node), [x for x in _sliced_constants(node) if x in unpacked]
        constants, carries, stacks = scan.inputs(node.inputs)
        if not parts and not any(x.node and self._is_view(x) for x in stacks):
            return node.run(afresh(node.inputs))
        whole = [x for x in constants if x not in parts] + carries
        arrays = dict(zip(whole, afresh(whole), strict=True))

        def trip(
            carries: list[jax.Array], index: jax.Array
        ) -> tuple[list[jax.Array], list[jax.Array]]:
            layer = slicing.Layer(index, scan.length, read, self._is_view)
            slices = (layer.of(x, 0)[0] for x in stacks)
            found = arrays | dict(zip(parts, afresh(parts, after=index), strict=True))
            results = scan.body(*(found[x] for x in constants), *carries, *slices)
            return results[: scan.carries], results[scan.carries :]

        last, stacked = scan.again(trip, [arrays[x] for x in carries])
        return last + stacked

    def _loop(self, loop: Loop) -> None:
        """Weights and state ride in the carry. Scanned and also written, they would exist twice."""
        node, scan, inside = loop.scan, Scan.of(loop.scan), {*loop.nodes, *loop.totals}
        needs = [x for each in inside for x in each.inputs if x not in loop.axes]
        self._finish(x.node for x in needs if x.node)
        made = [x for each in loop.nodes for x in each.outputs]
        pools = list(dict.fromkeys(self.graph.pooled[x] for x in made if x in self.graph.pooled))
        leaving = [x for x in made if self.readers[x] - inside and x not in self.graph.pooled]
        rewritten = [x for x in leaving if x in self.replaces and x in loop.axes]
        carried = [self.replaces[x] for x in rewritten] + pools
        stacks = node.outputs[scan.carries :]
        terms = [x for x in stacks if x in self.terms and self.readers[x] - inside]
        emitted = terms + [x for x in leaving if x not in rewritten]

        def trip(carry: Tree, index: jax.Array) -> tuple[Tree, Tree]:
            held = dict(zip(carried, carry[1], strict=True))
            layer = slicing.Layer(
                index, scan.length, lambda x: held[x] if x in pools else self.read(x), self._is_view
            )
            places = [(self.replaces[x], loop.axes[x]) for x in rewritten]
            slices = xla.read_first(lambda: [layer.cut(held[x], a) for x, a in places], index)
            layer.known |= zip(places, slices, strict=True)
            carries, means, kept = self._body(node, layer, carry[0])
            layer.known |= {(x, 0): mean[None] for x, mean in means.items()}
            for each, axis in loop.nodes.items():
                for value, array in zip(each.outputs, layer.run(each, axis), strict=True):
                    if value in self.graph.pooled:
                        held[self.graph.pooled[value]] = array
            for value in rewritten:
                old, axis = self.replaces[value], loop.axes[value]
                held[old] = layer.put(held[old], layer.of(value, axis), axis)
            parts = [_on_this_mesh(layer.known[x, loop.axes.get(x, 0)]) for x in emitted]
            totals = [
                each.run([layer.of(x, axis) for x in each.inputs], index)[0]
                for each, axis in loop.totals.items()
            ]
            return (carries, list(held.values())), (parts, totals, [kept.get(x) for x in stacks])

        varies = node in self.backward.repeated
        carries = [self._stacked(x, varies) for x in scan.inputs(node.inputs)[1]]
        first = carries, [_placed(self.read(x)) for x in carried]
        (carries, held), (parts, totals, kept) = scan.again(trip, first)

        self.whole |= zip(rewritten + pools, held, strict=True)
        for value, part in zip(emitted, parts, strict=True):
            self.whole[value] = _joined(part, value, loop.axes.get(value, 0))
        for each, part in zip(loop.totals, totals, strict=True):
            self.whole[each.outputs[0]] = slicing.total(each, part)
        for value, array in zip(node.outputs, carries + kept, strict=True):
            if array is not None:
                swap = varies and value in stacks
                (self.each if varies else self.whole)[value] = (
                    array.swapaxes(0, 1) if swap else array
                )
            if varies and value in self.terms and value not in stacks:
                self.whole[value] = self.batch.mean(array)
        self.done |= inside
        self.moved |= inside

    def _body(
        self, node: Node, layer: slicing.Layer, carries: list[jax.Array]
    ) -> tuple[list[jax.Array], Arrays, Arrays]:
        """One layer's backward pass: its carries, its gradients' terms, and its other results."""
        scan = Scan.of(node)
        constants, _, stacks = scan.inputs(node.inputs)
        terms, kept = self._wanted(node.outputs[scan.carries :], {node})

        inputs = [*constants, *node.outputs[: scan.carries], *stacks]
        shared = [None if x in self.varying else self.read(x) for x in constants] + carries
        shared += [None if x in self.varying else layer.of(x, 0)[0] for x in stacks]
        repeated = node in self.backward.repeated

        def one(own: tuple[jax.Array, list[jax.Array]]) -> tuple[list[jax.Array], Tree]:
            arrays = [*shared[: scan.constants], *own[1], *shared[scan.constants + scan.carries :]]
            for place, value in enumerate(inputs):
                if arrays[place] is None:
                    at = (own[0],) if place < scan.constants else (own[0], layer.index)
                    arrays[place] = _entry(self.each[value], at, value in self.schedule.offloaded)
            results = scan.body(*arrays)
            found = dict(zip(node.outputs, results, strict=True))
            return [found[x] for x in terms], (results[: scan.carries], [found[x] for x in kept])

        if repeated:
            microbatches = jnp.arange(self.batch.count), carries
            means, (carries, others) = self.batch.mean_and_stack(one, microbatches)
        else:
            means, (carries, others) = one((jnp.int32(0), carries))
        return carries, dict(zip(terms, means, strict=True)), dict(zip(kept, others, strict=True))


def _afresh(
    values: Sequence[Value],
    unpacked: set[Value],
    read: Callable[[Value], jax.Array],
    after: jax.Array | None = None,
) -> list[jax.Array]:
    """The arrays of `values`. Those among `unpacked` are made again, once the others exist.

    Otherwise XLA would keep every unpacked tensor from the forward pass to the backward one.
    """
    nodes: dict[Node, None] = {}

    def visit(value: Value) -> None:
        if value in unpacked and value.node:
            for each in value.node.inputs:
                visit(each)
            nodes[value.node] = None

    for value in values:
        visit(value)
    given = [*values, *(x for node in nodes for x in node.inputs)]
    found = {x: read(x) for x in given if x not in unpacked}
    if nodes:
        fenced = [x for x in found if x.shape and not x.is_ref]
        arrays, _ = jax.lax.optimization_barrier(([found[x] for x in fenced], after))
        found |= zip(fenced, arrays, strict=True)
    for node in nodes:
        found |= zip(node.outputs, node.run([found[x] for x in node.inputs]), strict=True)
    return [found[x] for x in values]


def _sliced_constants(node: Node) -> list[Value]:
    """The constants of a scan of which a trip reads only a part, as of a head in chunks."""
    body, count = node.params["jaxpr"].jaxpr, Scan.of(node).constants
    parts = ("dynamic_slice", "gather")
    whole = {id(x) for each in body.eqns if each.primitive.name not in parts for x in each.invars}
    pairs = zip(node.inputs[:count], body.invars, strict=False)
    return [value for value, inner in pairs if id(inner) not in whole]


def _entry(stack: jax.Array, indices: tuple[jax.Array, ...], is_on_host: bool) -> jax.Array:
    """`stack[indices]` as a single slice, so that only that much is copied to the device."""
    shape = stack.shape[len(indices) :]
    starts = [*indices, *[jnp.zeros_like(indices[0])] * len(shape)]
    sizes = (1,) * len(indices) + shape
    part = jax.lax.dynamic_slice(stack, starts, sizes, allow_negative_indices=False)
    part = jax.device_put(part, jax.memory.Space.Device) if is_on_host else part
    return part.squeeze(tuple(range(len(indices))))


def _placed(x: jax.Array) -> jax.Array:
    """Under an Explicit mesh, an array that is on none cannot take a layer that is."""
    lacks_one = jax.typeof(x).sharding.mesh.empty and jax.sharding.get_abstract_mesh().explicit_axes
    return jax.sharding.reshard(x, jax.P()) if lacks_one else x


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
