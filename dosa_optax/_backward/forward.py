"""Running a model on packed weights, outside a training step."""

import functools
from collections.abc import Callable

import jax
import optax

from dosa_optax._backward import graph, microbatches
from dosa_optax._backward.backward_pass import Backward
from dosa_optax._backward.execute import Execution
from dosa_optax._backward.schedule import Schedule, Segment
from dosa_optax._backward.tracing import T, Tree
from dosa_optax._core import marking
from dosa_optax._weights.trees import has_packed, unpack


def unpacking(function: Callable[..., T]) -> Callable[..., T]:
    """Lets `function(params, ...)` take packed `params`, and unpacks them a layer at a time.

    Use it under `jax.jit` to evaluate or to generate. `function(dosa.unpack(params), ...)` has the
    same result, but may hold the whole model unpacked. Plain `params` pass straight through.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> def predict(stack, x):
      ...     return jax.lax.scan(lambda x, w: (x @ w, None), x, stack)[0]
      >>> packed = dosa.pack(jnp.stack([jnp.eye(64)] * 4))
      >>> round(float(jax.jit(dosa.unpacking(predict))(packed, jnp.ones(64))[0]), 1)
      1.0
    """

    @functools.wraps(function)
    def call(params: optax.Params, /, *args: Tree, **kwargs: Tree) -> T:
        if not has_packed(params):
            return function(params, *args, **kwargs)
        graph.require_known_jaxprs()
        whole = graph.Graph()
        with marking.marking():
            weights = whole.add(unpack, jax.tree.map(whole.input, params))
        results, treedef = jax.tree.flatten(
            whole.add(lambda x: function(x, *args, **kwargs), weights)
        )
        forward = Backward(whole, results, [], ())
        order = Schedule([Segment(forward.nodes, None, [])], [], [], set(), set())
        nothing = microbatches.undivided(((), {}))
        return jax.tree.unflatten(
            treedef, Execution(forward, order, nothing, {}, {}).run(results, [])
        )

    return call
