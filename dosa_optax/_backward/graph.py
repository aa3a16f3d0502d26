"""Jaxprs as one flat graph."""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from dosa_optax._backward.tracing import Closed, T, Tree
from dosa_optax._core.marking import Call, per_tensor_p

# The type of an array, of a `Ref` or of a token. JAX has no public class for all three.
Aval = Any
# The tracebacks of the calls around an equation, from the outside in, then its own.
Sites = tuple[Any, ...]

_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call")
_REMATS = ("checkpoint", "remat2", "remat")
_BODIES = ("jaxpr", "call_jaxpr")
# Optax's plumbing, whose names would tell a user nothing.
_WRAPPERS = ("chain", "with_extra_args_support")


@dataclasses.dataclass(eq=False)
class Value:
    """An array. One that no node makes is an input, and has `array`."""

    aval: Aval
    node: "Node | None" = None
    array: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.aval.dtype.itemsize if hasattr(self.aval, "dtype") else 0

    @property
    def is_floating(self) -> bool:
        return jnp.issubdtype(self.aval.dtype, jnp.floating)

    @property
    def is_ref(self) -> bool:
        return hasattr(self.aval, "inner_aval")

    def is_sharded_along(self, axis: int) -> bool:
        """Only an Explicit mesh says so."""
        return self.aval.sharding.spec[axis] is not None


@dataclasses.dataclass(eq=False)
class Node:
    """An equation.

    Attributes:
      jaxpr: holds this one alone.
    """

    index: int
    jaxpr: core.Jaxpr
    sites: Sites
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def _equation(self) -> core.JaxprEqn:
        return self.jaxpr.eqns[0]

    @property
    def name(self) -> str:
        return self._equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self._equation.params

    @property
    def call(self) -> Call | None:
        """The `Call` of a stage's function of one tensor, or None."""
        return self.params["call"] if self._equation.primitive is per_tensor_p else None

    @property
    def unpacks(self) -> bool:
        return bool(self.call and self.call.unpacks)

    @property
    def context(self) -> AbstractContextManager[None]:
        """The mesh and the settings that it was traced under."""
        return self._equation.ctx.manager

    @property
    def has_effects(self) -> bool:
        return bool(self._equation.effects)

    @property
    def channels(self) -> set[Hashable]:
        """Its `Ref`s and ordered effects. Nodes that share one must keep their order."""
        ordered = {x for x in self._equation.effects if type(x).__name__.startswith("Ordered")}
        return ordered | {x for x in self.inputs + self.outputs if x.is_ref}

    def run(
        self,
        arrays: Sequence[jax.Array],
        layer: jax.Array | None = None,
        **changes: tuple[int, ...],
    ) -> list[jax.Array]:
        """With `layer`, the arrays may be one layer's, and `changes` adapt the parameters."""
        with self.context:
            if self.call:
                mesh = jax.sharding.get_abstract_mesh()
                if layer is not None and jax.typeof(layer).sharding.mesh.explicit_axes:
                    layer = jax.sharding.reshard(layer, jax.NamedSharding(mesh, jax.P()))
                return self.call(layer, *arrays)
            if layer is None:
                return jax.core.eval_jaxpr(self.jaxpr, [], *arrays)
            result = self._equation.primitive.bind(*arrays, **self.params | changes)
        return result if self._equation.primitive.multiple_results else [result]

    def origin(self) -> str:
        """The transformation that made this: the owner of the innermost `update` on its stack."""
        for site in filter(None, self.sites):
            for frame in site.frames:
                if Path(frame.file_name).parent == Path(__file__).parent:
                    break
                names = frame.function_name.split(".")
                if names[-1].lstrip("_").startswith("update"):
                    return "`tx`" if names[0] in _WRAPPERS else names[0]
        return f"a `{self.name}` in `tx`"


class Scan(NamedTuple):
    """A scan's parts. Its inputs are constants, carries and stacks; its outputs the last two."""

    body: Callable[..., list[jax.Array]]
    length: int
    reverse: bool
    constants: int
    carries: int
    unroll: int | bool

    def again(self, trip: Callable[[T, jax.Array], tuple[T, Tree]], carry: T) -> tuple[T, Tree]:
        """A scan over the same layers in the same order, which `trip` gets by index."""
        indices = jnp.arange(self.length)
        return jax.lax.scan(trip, carry, indices, reverse=self.reverse, unroll=self.unroll)

    def inputs(self, inputs: list[Value]) -> tuple[list[Value], list[Value], list[Value]]:
        stacks = self.constants + self.carries
        return inputs[: self.constants], inputs[self.constants : stacks], inputs[stacks:]

    @classmethod
    def of(cls, node: Node) -> "Scan":
        closed = node.params["jaxpr"]

        def unstacked(outer: list[Value], inner: Sequence[Aval]) -> int:
            same = [len(a.shape) == b.ndim for a, b in zip(outer, inner, strict=True)]
            if same != sorted(same, reverse=True):
                raise ValueError("a scan's stacks do not come last")
            return sum(same)

        carries = unstacked(node.outputs, closed.out_avals)
        constants = unstacked(node.inputs, closed.in_avals) - carries
        length, reverse, unroll = (node.params[key] for key in ("length", "reverse", "unroll"))
        return cls(core.jaxpr_as_fun(closed), length, reverse, constants, carries, unroll)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        # What each array that tensors write in turn began as: see `Operands.pooled`.
        self.pooled: dict[Value, Value] = {}

    @staticmethod
    def input(array: jax.Array) -> Value:
        return Value(jax.typeof(array), array=array)

    def add(self, function: Callable[..., Tree], *arguments: Tree) -> Tree:
        """Traces `function` on trees of values, and returns a tree of values."""
        return trace(function, *arguments)(self, *arguments)

    def inline(self, closed: Closed, inputs: Sequence[Value], around: Sites = ()) -> list[Value]:
        jaxpr = closed.jaxpr if hasattr(closed, "jaxpr") else closed
        consts = getattr(closed, "consts", ())
        known = dict(zip(jaxpr.constvars, map(self.input, consts), strict=True))
        known |= zip(jaxpr.invars, inputs, strict=True)

        def read(atom: core.Var | core.Literal) -> Value:
            return (
                Value(atom.aval, array=atom.val) if isinstance(atom, core.Literal) else known[atom]
            )

        for equation in jaxpr.eqns:
            operands, name = list(map(read, equation.invars)), equation.primitive.name
            sites = (*around, equation.source_info.traceback)
            if name in _REMATS and _hides_a_scan(equation):
                results = self.inline(_body(equation), self._recomputed(operands), sites)
            elif name in _CALLS and _can_inline(equation):
                operands = self._constrained(operands, equation.params.get("in_shardings"))
                results = self.inline(_body(equation), operands, sites)
                results = self._constrained(results, equation.params.get("out_shardings"))
            else:
                results = self._append(_alone(equation, jaxpr), sites, operands)
            known |= zip(equation.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    def ancestors(self, values: Iterable[Value], short_of: Container[Node] = ()) -> list[Node]:
        """The nodes that these need, in order."""
        found, waiting = set(), list(values)
        while waiting:
            value = waiting.pop()
            if value.node and value.node not in found and value.node not in short_of:
                found.add(value.node)
                waiting += value.node.inputs
        return sorted(found, key=lambda node: node.index)

    def with_effects(self, values: list[Value]) -> list[Node]:
        """The nodes that have effects, and those that they or these values need, in order."""
        return self.including([node for node in self.nodes if node.has_effects], values)

    def including(
        self, nodes: list[Node], values: Iterable[Value] = (), short_of: Container[Node] = ()
    ) -> list[Node]:
        nodes = [node for node in nodes if node not in short_of]
        needed = self.ancestors([*values, *(x for node in nodes for x in node.inputs)], short_of)
        return sorted({*nodes, *needed}, key=lambda node: node.index)

    def _constrained(self, values: list[Value], shardings: Sequence[object] | None) -> list[Value]:
        """What a `jit` asks of its arguments or results, as equations that outlive it."""

        def constrained(value: Value, sharding: object) -> Value:
            if not isinstance(sharding, jax.NamedSharding):
                return value
            return self.add(lambda x: jax.lax.with_sharding_constraint(x, sharding), value)

        return list(map(constrained, values, shardings)) if shardings else values

    def _append(self, jaxpr: core.Jaxpr, sites: Sites, inputs: list[Value]) -> list[Value]:
        node = Node(len(self.nodes), jaxpr, sites, inputs)
        node.outputs = [Value(var.aval, node) for var in jaxpr.outvars]
        self.nodes.append(node)
        if node.call and (count := node.call.counts.pooled):
            # No tensor waits for the one before it.
            node.inputs[-count:] = [self.pooled.get(x, x) for x in inputs[-count:]]
            self.pooled |= zip(node.outputs[-count:], node.inputs[-count:], strict=True)
        return node.outputs

    def _recomputed(self, operands: list[Value]) -> list[Value]:
        """Keeps XLA from merging a remat with the forward pass, as the remat itself would."""
        made = [value for value in operands if value.node and not value.node.unpacks]
        fenced = dict(zip(made, self.add(jax.lax.optimization_barrier, made), strict=True))
        return [fenced.get(value, value) for value in operands]


def trace(function: Callable[..., Tree], *like: Tree) -> Callable[..., Tree]:
    """`function`, traced once, as `(graph, *trees of values) -> a tree of values`."""
    closed, results = jax.make_jaxpr(function, return_shape=True)(*_avals(like))

    def add(graph: Graph, *arguments: Tree) -> Tree:
        values = graph.inline(closed, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), values)

    return add


@functools.cache
def require_known_jaxprs() -> None:
    """Checks that this JAX's backward pass of a small scan reads as expected."""

    def loss(weights: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, w: (jnp.sin(x * w), None), jnp.float32(1), weights)[0]

    unknown = RuntimeError(
        f"dosa-optax cannot read the jaxprs of JAX {jax.__version__}. Upgrade dosa-optax, or "
        "install an earlier JAX."
    )
    graph = Graph()
    try:
        grad = graph.add(jax.grad(jax.jit(loss)), graph.input(jnp.ones(3, jnp.float32)))
        scan = Scan.of(grad.node)
        jax.eval_shape(grad.node.run, _avals(grad.node.inputs))
    except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
        raise unknown from error
    if (scan.length, scan.reverse, scan.constants, scan.carries, scan.unroll) != (3, True, 0, 1, 1):
        raise unknown


def _avals(values: Tree) -> Tree:
    return jax.tree.map(lambda value: value.aval, values)


def _body(equation: core.JaxprEqn) -> Closed:
    return next(equation.params[key] for key in _BODIES if key in equation.params)


def _can_inline(equation: core.JaxprEqn) -> bool:
    """Whether sharding constraints can say all that a `jit` asks for."""

    def is_plain(sharding: object) -> bool:
        if not isinstance(sharding, jax.NamedSharding):
            return not isinstance(sharding, jax.sharding.Sharding)
        return not sharding.mesh.explicit_axes and sharding.memory_kind != "pinned_host"

    params = equation.params
    layouts = (*params.get("in_layouts", ()), *params.get("out_layouts", ()))
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    return not any(layouts) and all(map(is_plain, shardings))


def _hides_a_scan(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name not in _CALLS + _REMATS:
        return equation.primitive.name == "scan"
    return any(map(_hides_a_scan, _body(equation).eqns))


def _alone(equation: core.JaxprEqn, within: core.Jaxpr) -> core.Jaxpr:
    inputs = [core.Var(atom.aval) for atom in equation.invars]
    outputs = [core.Var(var.aval) for var in equation.outvars]
    return within.replace(
        constvars=[],
        invars=inputs,
        outvars=outputs,
        eqns=[equation.replace(invars=[*inputs], outvars=outputs)],
        effects=equation.effects,
    )
