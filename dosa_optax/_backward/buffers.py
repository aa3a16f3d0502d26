"""Naming the large arrays of a step, from their shapes, with what would shrink each."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import optax
from jax.extend import core

from dosa_optax._backward import tracing
from dosa_optax._backward.explanation import Row
from dosa_optax._backward.graph import Aval, Scan
from dosa_optax._backward.schedule import UNSCANNED, Schedule
from dosa_optax._weights.tensor import is_packed

_FLOAT32 = 4


class Buffer(NamedTuple):
    """Its size is that of one copy. A compiler may keep several, or fuse it away."""

    name: str
    nbytes: int
    remedy: str


def of_softmaxes(step: tracing.Closed) -> Iterator[Buffer]:
    """Matrix products whose exponentials the jaxpr `step` takes. Attention's have batch axes."""
    equations = [each for jaxpr in tracing.nested(step) for each in jaxpr.eqns]

    def shapes(name: str) -> list[tuple[core.JaxprEqn, Aval]]:
        return [(x, x.outvars[0].aval) for x in equations if x.primitive.name == name]

    exponentials = {(aval.size, aval.shape[-1]) for _, aval in shapes("exp") if aval.shape}
    sizes = {False: 0, True: 0}
    for equation, aval in shapes("dot_general"):
        if any((aval.size, length) in exponentials for length in aval.shape):
            batched = bool(equation.params["dimension_numbers"][1][0])
            sizes[batched] = max(sizes[batched], aval.size * _FLOAT32)
    yield Buffer("logits", sizes[False], "Use dosa.chunked_cross_entropy, or a smaller `chunk`.")
    yield Buffer(
        "attention scores",
        sizes[True],
        "Use jax.nn.dot_product_attention(implementation='cudnn'), or attend in blocks of queries.",
    )


def of_saved(order: Schedule, microbatches: int) -> Iterator[Buffer]:
    """What the forward scans keep for the backward ones."""
    on_device = sum(x.nbytes for x in order.saved - order.offloaded) * microbatches
    nbytes = on_device + sum(x.nbytes for x in order.offloaded)
    scans = {x.node for x in order.saved if x.node}
    inputs = sum(
        x.nbytes * scan.length
        for node, scan in zip(scans, map(Scan.of, scans), strict=True)
        for x in node.outputs[: scan.carries]
    )
    if sum(x.nbytes for x in order.saved) > 2 * inputs:
        yield Buffer("saved activations", nbytes, "Put `jax.checkpoint` around each layer.")
    elif microbatches > 1 and 2 * on_device > nbytes:
        yield Buffer("saved layer inputs", nbytes, "Pass `offload=True`.")
    else:
        yield Buffer("saved layer inputs", nbytes, "Use more `microbatches`, or fewer tokens.")


def of_gradients(rows: tuple[Row, ...], microbatches: int) -> Iterator[Buffer]:
    """Those of stacks exist together. Of the other tensors, the largest stands for all."""
    stacks = [row for row in rows if row.whole and row.why != UNSCANNED]
    if stacks:
        row = max(stacks, key=lambda row: row.nbytes)
        yield Buffer(
            f"whole gradients, as of {row.name!r}",
            sum(row.nbytes for row in stacks),
            f"Mend the cause: {row.why or 'it has another use beside its scan'}.",
        )
    if others := [row for row in rows if row.why == UNSCANNED]:
        row = max(others, key=lambda row: row.nbytes)
        remedy = "Freeze it"
        if microbatches > 1:
            remedy += ", or drop `microbatches`, which add a float32 sum"
        yield Buffer(f"the whole gradient of {row.name!r}", row.nbytes, f"{remedy}.")


def of_weights(params: optax.Params) -> Iterator[Buffer]:
    plain = [x for x in jax.tree.leaves(params, is_leaf=is_packed) if not is_packed(x)]
    wide = sum(x.size * x.dtype.itemsize for x in plain if x.dtype.itemsize > 2)
    yield Buffer("weights of 32 bits or more", wide, "Store them in bfloat16.")
    narrow = sum(2 * x.size for x in plain if x.dtype.itemsize == 2)
    yield Buffer("weights of 16 bits", narrow, "Hold them in fewer with dosa.pack.")
