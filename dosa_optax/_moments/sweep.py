"""The one loop over tensors. Each stage gives it a part of every tensor's update.

A tensor's gradient flows through its parts in turn, and comes out as its update. Tensors with
equal parts are stacked and step together, because the time to compile goes with their number.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._core import noise, xla
from dosa_optax._core.marking import Layer, Operands, is_marking, per_tensor
from dosa_optax._core.noise import Noise
from dosa_optax._core.trees import Tree
from dosa_optax._layout.tensors import UNMARKED, Layout, Tensor
from dosa_optax._moments.scalars import Scalars

# A group waits for all its gradients and copies them, so it holds at most this share of a model.
_GROUP_SHARE = 1 / 8
# A group of at most so many elements costs little memory in any model.
_SMALL_GROUP = 2**25
# Stacking and unstacking fewer tensors takes more kernels than it saves.
_FEWEST = 3
# A CPU takes longer to copy a larger tensor than to compile its kernels.
_SMALL_TENSOR = 2**16


class Passed(NamedTuple):
    """What a part passes on, and what its stage keeps. A scalar in that is a sum over tensors."""

    flow: Tree
    kept: Tree = None


@dataclasses.dataclass(frozen=True)
class Part:
    """What one stage does to one tensor. It is static, so equal tensors are traced once.

    Its arrays may have more leading axes than the tensor, or hold only one layer of a stack.
    """

    def __call__(self, flow: Tree, own: Tree, scalars: Scalars, noise: Noise) -> Passed:
        raise NotImplementedError

    def with_shared(
        self, flow: Tree, own: Tree, scalars: Scalars, noise: Noise, shared: Tree
    ) -> tuple[Passed, Tree]:
        """For a part that reads or writes arrays that all tensors use in turn."""
        return self(flow, own, scalars, noise), shared

    @property
    def uses_shared(self) -> bool:
        return False

    @property
    def why_whole(self) -> str | None:
        """The reason that it cannot take one layer at a time, if there is one."""
        return None

    @property
    def takes_groups(self) -> bool:
        return True

    @property
    def flow_is_kept(self) -> bool:
        """Whether what it passes on is read from the `Stored` that it keeps, and nothing else."""
        return False


class Job(NamedTuple):
    """A part, and the tensor's arrays that it needs. In a stack, they have its first axis."""

    part: Part
    own: Tree = None


# One stage's, by tensor index.
Jobs = dict[int, Job]


class Swept(NamedTuple):
    """By tensor index: what came out, and for each stage what it keeps."""

    flows: dict[int, Tree]
    kept: list[dict[int, Tree]]
    shared: Tree


def sweep(
    layout: Layout,
    flows: dict[int, Tree],
    stages: Sequence[Jobs],
    scalars: Scalars,
    shared: Tree = None,
    *,
    together: bool,
) -> Swept:
    """Takes each tensor's flow through its job in every stage: alone, unless `together`."""
    tensors = [t for t in layout.filled if any(t.index in jobs for jobs in stages)]
    parts, operands = {}, {}
    for tensor in tensors:
        k = tensor.index
        parts[k] = tuple(jobs[k].part for jobs in stages if k in jobs)
        operands[k] = flows[k], [jobs[k].own for jobs in stages if k in jobs], _salt(tensor)

    def in_turn(groups: list[list[Tensor]]) -> tuple[dict[int, Tree], Tree]:
        results: dict[int, Tree] = {}
        carried = shared
        for group in groups:
            first, indices = group[0], [tensor.index for tensor in group]
            own_parts = parts[first.index]
            uses_shared = any(part.uses_shared for part in own_parts)
            reasons = [None if first.is_stack else UNMARKED, *(p.why_whole for p in own_parts)]
            flow, kept, after = per_tensor(
                functools.partial(_through_parts, own_parts),
                Operands(
                    _stacked([operands[k] for k in indices]),
                    scalars,
                    carried if uses_shared else None,
                ),
                next(filter(None, reasons), None),
            )
            carried = after if uses_shared else carried
            each = [(flow, kept)] if len(group) == 1 else _unstacked(flow, kept, scalars.step)
            results |= dict(zip(indices, each, strict=True))
        return results, carried

    # Inside the backward pass, each tensor steps as soon as it can.
    limits = (_SMALL_TENSOR, layout.parameters) if together and not is_marking() else (0, 0)
    on_cpu, usual = (_groups(tensors, parts, operands, each, layout.parameters) for each in limits)
    if on_cpu == usual:
        results, shared = in_turn(usual)
    else:
        results, shared = xla.cpu_or_other(lambda: in_turn(on_cpu), lambda: in_turn(usual))
    kept = {k: iter(each) for k, (_, each) in results.items()}
    by_stage = [{k: next(kept[k]) for k in jobs if k in kept} for jobs in stages]
    return Swept(flows | {k: flow for k, (flow, _) in results.items()}, by_stage, shared)


@functools.partial(jax.jit, static_argnums=0)
def _through_parts(
    parts: tuple[Part, ...], _: Layer, operands: Tree, scalars: Scalars, shared: Tree
) -> tuple[Tree, list[Tree], Tree]:
    (flow, owns, salt), kept = operands, []
    for part, own in zip(parts, owns, strict=True):
        passed, shared = part.with_shared(flow, own, scalars, Noise(scalars.keys, salt), shared)
        flow = passed.flow
        kept.append(passed.kept)
    if shared is not None:
        # The next tensor writes it in place, so this one must have finished reading it.
        if parts[-1].flow_is_kept:
            factor, shared = xla.finished((kept[-1].factor, shared), scalars.step)
            kept[-1] = kept[-1]._replace(factor=factor)
        else:
            flow, shared = xla.finished((flow, shared), scalars.step)
    return flow, kept, shared


def _salt(tensor: Tensor) -> np.ndarray:
    layers = tensor.shape[:1] if tensor.is_stack else ()
    return noise.salt(tensor.index, layers + (1,) * (len(tensor.shape) - len(layers)))


def _groups(
    tensors: list[Tensor],
    parts: dict[int, tuple[Part, ...]],
    operands: dict[int, Tree],
    largest_tensor: int,
    parameters: int,
) -> list[list[Tensor]]:
    """Runs of equal tensors. Adam's step is one kernel, so a large exact tensor stays alone."""
    kinds: dict[Hashable, list[Tensor]] = {}
    for tensor in sorted(tensors, key=_natural_order):
        k, (leaves, structure) = tensor.index, jax.tree.flatten(operands[tensor.index])
        alone = tensor.size > min(largest_tensor, _SMALL_TENSOR if tensor.why_exact else math.inf)
        alone = alone or not all(part.takes_groups for part in parts[k])
        kind = parts[k], tensor.spec, structure, tuple((x.shape, x.dtype) for x in leaves)
        kinds.setdefault(k if alone else kind, []).append(tensor)

    groups, room = [], max(_GROUP_SHARE * parameters, _SMALL_GROUP)
    for equal in kinds.values():
        # Runs of one length share their kernels, so the longest that leaves least over is best.
        most = min(max(int(room // equal[0].size), 1), len(equal))
        length = min(range(most, most // 2, -1), key=lambda length: len(equal) % length > 0)
        for run in (equal[start : start + length] for start in range(0, len(equal), length)):
            groups += [run] if len(run) >= _FEWEST else [[tensor] for tensor in run]
    # The small go first, so that a large one's temporaries can take their gradients' place.
    return sorted(groups, key=lambda group: len(group) * group[0].size)


def _natural_order(tensor: Tensor) -> list[str]:
    """Neighbouring layers get their gradients at about the same time. Trees put 10 before 2."""
    return [part.zfill(9) if part.isdecimal() else part for part in re.split(r"(\d+)", tensor.name)]


def _stacked(trees: list[Tree]) -> Tree:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *x: jnp.stack(x), *trees)


@jax.jit
def _unstacked(flow: Tree, kept: list[Tree], step: jax.Array) -> list[tuple[Tree, list[Tree]]]:
    """Each tensor's flow and what its stages keep."""
    count = len(jax.tree.leaves(flow)[0])

    def apart(tree: Tree, is_stored: bool) -> list[Tree]:
        def slices(x: jax.Array) -> list[jax.Array]:
            if not x.ndim:
                return [x, *[jnp.zeros_like(x)] * (count - 1)]
            if is_stored or x.size <= count * _SMALL_TENSOR:
                return xla.unstack(x, step)
            return list(jnp.unstack(x))

        leaves, structure = jax.tree.flatten(tree)
        split = list(map(slices, leaves))
        return [jax.tree.unflatten(structure, (x[k] for x in split)) for k in range(count)]

    return list(zip(apart(flow, is_stored=False), apart(kept, is_stored=True), strict=True))
