"""Reading from a loss which tensors are stacks of layers."""

import collections
from collections.abc import Iterator

import jax
import optax

from dosa_optax._backward import slicing, tracing
from dosa_optax._backward.backward_pass import Backward
from dosa_optax._backward.graph import Graph, Scan, Value
from dosa_optax._backward.tracing import LossFn, Tree
from dosa_optax._layout.matrix import Stacked
from dosa_optax._weights.trees import unpacked_shapes


def find_stacked(loss_fn: LossFn, params: optax.Params, /, *args: Tree, **kwargs: Tree) -> Tree:
    """The optimizer's `stacked=`, read from the loss: the tensors whose layers a `scan` slices.

    It traces the loss and computes nothing. It sees through `jit`, `checkpoint`, casts, transposes
    and Flax's scans, but not into another scan, a `cond` or a `shard_map`.

    Args:
      loss_fn: as for `value_and_step`, with or without `aux`.
      params: the parameters, or `jax.ShapeDtypeStruct`s of them.
      *args: the loss function's other arguments, likewise.
      **kwargs: its keyword arguments.

    Returns:
      A tree of booleans like `params`, or None if no tensor is scanned. If the layers lie along
      another axis than the first, a `Stacked`. If tensors differ in that, it has the axis that
      most parameters use.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> def loss(params, x):
      ...     x = jax.lax.scan(lambda x, w: (x @ w, None), x, params["layers"])[0]
      ...     return jnp.sum(x @ params["head"])
      >>> params = {"head": jnp.ones((8, 8)), "layers": jnp.ones((4, 8, 8))}
      >>> dosa.find_stacked(loss, params, jnp.ones(8))
      {'head': False, 'layers': True}
    """
    params = unpacked_shapes(params)
    tracing.require_arrays(params)

    def scanned(params: optax.Params, rest: Tree) -> dict[int, dict[int, int]]:
        graph, (arrays, rebuild) = Graph(), tracing.arrays_of(rest)
        params, batch = jax.tree.map(graph.input, (params, arrays))

        def loss(params: optax.Params, arrays: list[jax.Array]) -> Tree:
            args, kwargs = rebuild(arrays)
            return loss_fn(params, *args, **kwargs)

        results = jax.tree.leaves(graph.add(loss, params, batch))
        slices = set(_sliced(Backward(graph, results, [], batch)))
        sizes: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for index, value in enumerate(jax.tree.leaves(params)):
            for axis in (axis for axis in range(len(value.shape)) if (value, axis) in slices):
                sizes[axis][index] = value.size
        return sizes

    sizes = tracing.while_tracing(scanned, params, (args, kwargs))
    if not sizes:
        return None
    axis = max(sorted(sizes), key=lambda axis: sum(sizes[axis].values()))
    leaves, treedef = jax.tree.flatten(params)
    mask = jax.tree.unflatten(treedef, (index in sizes[axis] for index in range(len(leaves))))
    return Stacked(mask, axis=axis) if axis else mask


def _sliced(forward: Backward) -> Iterator[tuple[Value, int]]:
    """The inputs, each with an axis, of which every trip of some scan reads one entry."""
    for node in (node for node in forward.nodes if node.name == "scan"):
        scan = Scan.of(node)
        waiting = {(x, 0) for x in scan.inputs(node.inputs)[2] if forward.is_view(x)}
        while waiting:
            value, axis = waiting.pop()
            if value.node is None:
                if value.shape[axis] == scan.length:
                    yield value, axis
            elif axes := slicing.input_axes(value.node, axis, scan.length):
                pairs = zip(value.node.inputs, axes, strict=True)
                waiting |= {(x, axis) for x, axis in pairs if axis is not None}
