"""`max_norm`: one backward pass measures the global norm, and a second one steps, as in LOMO.

A layer must step before the next one's gradient exists, so a single pass could only estimate the
norm. Estimates fail where layers differ in their share of it, or where one of them spikes alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dosa_optax._backward.backward_pass import Backward
from dosa_optax._backward.execute import Arrays, Execution
from dosa_optax._backward.graph import Graph, Node, Value
from dosa_optax._backward.microbatches import Batch
from dosa_optax._backward.schedule import Schedule, Segment
from dosa_optax._core.numerics import squares, widen
from dosa_optax._layout.mirror import is_stage
from dosa_optax._moments.state import AnchorState


class Clipping(NamedTuple):
    """Its values in the graph.

    Attributes:
      squares: each gradient's squared norm. What is not finite adds nothing.
      measured: the global norm, as the result of the first pass.
      norm: the same as an input of the second pass, so that no layer waits for another there.
      clipped: the gradients. What is not finite stays so, for DOSA to count.
    """

    squares: list[Value]
    measured: Value
    norm: Value
    clipped: list[Value]

    @classmethod
    def add(cls, graph: Graph, gradients: list[Value], max_norm: ArrayLike) -> "Clipping":
        def clip(gradients: list[jax.Array], norm: jax.Array) -> list[jax.Array]:
            factor = max_norm / jnp.maximum(max_norm, norm)
            return [
                ((x if jnp.iscomplexobj(x) else widen(x)) * factor).astype(x.dtype)
                for x in gradients
            ]

        parts = graph.add(lambda gradients: [squares(x).sum() for x in gradients], gradients)
        measured = graph.add(lambda parts: jnp.sqrt(sum(parts, jnp.float32(0))), parts)
        norm = Value(measured.aval)
        return cls(parts, measured, norm, graph.add(clip, gradients, norm))

    def run(
        self,
        backward: Backward,
        order: Schedule,
        batch: Batch,
        each: Arrays,
        replaces: dict[Value, Value],
        results: list[Value],
        outputs: list[Value],
    ) -> list[jax.Array]:
        """Both passes, with what a single `Execution` would be given and would return."""
        again = _second_pass(backward, order, outputs)
        inputs = dict.fromkeys(x for node in again for x in node.inputs if x.node not in again)
        first = Execution(backward, self._measuring(backward, order), batch, each, {})
        *found, norm = first.run(results, [self.measured], keep=inputs)

        # Unless its inputs differ, XLA merges the second pass with the first, gradients and all.
        # That goes for the zeros that a gradient starts from, too.
        given = {x: first.each[x] if x in backward.varying else first.read(x) for x in inputs}
        fills = {node.inputs[0] for node in again if node.name == "broadcast_in_dim"}
        differing = backward.varying | {x for x in fills if x.is_floating}
        fenced = [x for x in given if (x.shape or x in differing) and x not in order.saved]
        arrays, norm = jax.lax.optimization_barrier(([given[x] for x in fenced], norm))
        given |= zip(fenced, arrays, strict=True)

        segments = [x._replace(nodes=[n for n in x.nodes if n in again]) for x in order.segments]
        varying = {x: array for x, array in given.items() if x in backward.varying}
        second = Execution(
            backward, order._replace(segments=segments), batch, each | varying, replaces
        )
        # A term that the second pass does not make again, such as the loss, is the first one's.
        once = backward.members.difference(again)
        second.whole |= {x: first.read(x) for x in backward.terms if x.node in once}
        second.whole |= {x: array for x, array in given.items() if x not in varying}
        second.whole[self.norm] = norm
        return found + second.run([], outputs)

    def _measuring(self, backward: Backward, order: Schedule) -> Schedule:
        """It takes each gradient's norm where `order` steps it, and so holds no more."""
        later = backward.graph.ancestors([self.measured], backward.members)
        by_layer = {x for segment in order.segments if segment.loop for x in segment.loop.axes}
        loops = {loop.scan: loop for loop in backward.loops(later, by_layer)}
        ready, segments = backward.ready_after(later), []
        for nodes, loop, _ in order.segments:
            due = [
                x.node
                for x in self.squares
                if x.node and nodes[0].index <= ready[x] <= nodes[-1].index
            ]
            segments.append(Segment(nodes, loop and loops[loop.scan], due))
        return order._replace(segments=segments, later=later)


def with_norm(state: optax.OptState, norm: jax.Array) -> optax.OptState:
    """Notes the norm in any DOSA's state, for `metrics`. No step reads it."""

    def store(node: object) -> object:
        if not is_stage(node) or not isinstance(node, AnchorState):
            return node
        return node._replace(norm=jax.tree.map(lambda old: norm.astype(old.dtype), node.norm))

    return jax.tree.map(store, state, is_leaf=is_stage)


def _second_pass(backward: Backward, order: Schedule, outputs: list[Value]) -> dict[Node, None]:
    """The nodes that run again. The forward scans do not, since what they saved is still there."""
    loops = {segment.loop.scan for segment in order.segments if segment.loop}
    saving = {x.node for node in loops for x in node.inputs if x in order.saved and x.node} - loops
    # Beside the gradients, the optimizer may read unpacked weights. The loss is known already.
    read = {*outputs, *(x for node in order.later for x in node.inputs)}
    needed = {x for x in read if x.node in backward.members} - (backward.terms & backward.results)
    again = dict.fromkeys(backward.graph.ancestors(needed, short_of=saving))
    if any(node.channels for node in again):
        raise ValueError(
            "`max_norm` runs the backward pass twice, and would repeat the loss's use of a `Ref` "
            "or of an ordered callback. Return the value as `aux`, or leave `max_norm` out."
        )
    return again
