"""Marking the function of one tensor, so that `value_and_step` can run it on one layer."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import mlir

from dosa_optax._core.trees import Tree

_marking = jax.make_user_context(False)
per_tensor_p = core.Primitive("dosa_per_tensor")
per_tensor_p.multiple_results = True
per_tensor_p.def_abstract_eval(lambda *_, call: call.results)
# For one inside a wrapper's control flow, where it stays whole.
mlir.register_lowering(per_tensor_p, mlir.lower_fun(lambda *leaves, call: call(None, *leaves)))

# The index of one layer of a stack, or None for the whole tensor.
Layer = jax.Array | None
# (the layer, *Operands) -> results
PerTensorFunction = Callable[[Layer, Tree, Tree, Tree], Tree]


class Operands(NamedTuple):
    """Trees of arrays, by what a layer needs of them.

    Attributes:
      own: in a stack, they have its first axis or broadcast along it. So do the results, except
        for scalars, which add up over the layers.
      shared: every layer reads all of these.
      pooled: tensors write their own parts of these, in any order. They end the results too.
    """

    own: Tree
    shared: Tree = None
    pooled: Tree = None


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A marked function.

    Attributes:
      why_whole: the reason that it cannot take a single layer, if there is one.
      by_rows: it can take a part of any axis but the last, and not only of the first.
      unpacks: its result is a packed tensor's values, which are cheaper to make than to keep.
    """

    function: PerTensorFunction
    structure: Any
    results: list[Any]
    why_whole: str | None = None
    by_rows: bool = False
    unpacks: bool = False

    def __call__(self, layer: jax.Array | None, *leaves: Any) -> list[jax.Array]:
        return jax.tree.leaves(self.function(layer, *self.structure.unflatten(leaves)))

    @property
    def counts(self) -> Operands:
        """How many arrays there are of each kind."""
        return Operands(*(child.num_leaves for child in self.structure.children()))


def marking() -> Any:
    """In this context, `per_tensor` is traced as one equation."""
    return _marking(True)


def is_marking() -> bool:
    return _marking.value


def per_tensor(function: PerTensorFunction, operands: Operands, why_whole: str | None) -> Any:
    """`function(None, *operands)`."""
    return _marked(function, operands, why_whole)


def per_row(function: PerTensorFunction, operands: Operands, unpacks: bool = False) -> Tree:
    """The same, for a function that treats each row along the last axis by itself."""
    return _marked(function, operands, None, by_rows=True, unpacks=unpacks)


def _marked(
    function: PerTensorFunction, operands: Operands, why_whole: str | None, **kind: bool
) -> Tree:
    if not is_marking():
        return function(None, *operands)
    leaves, structure = jax.tree.flatten(operands)
    whole = jax.make_jaxpr(lambda operands: function(None, *operands), return_shape=True)
    jaxpr, shapes = whole(operands)
    call = Call(function, structure, jaxpr.out_avals, why_whole, **kind)
    return jax.tree.unflatten(jax.tree.structure(shapes), per_tensor_p.bind(*leaves, call=call))
