"""Carrying a state that any release saved into today's optimizer."""

from collections.abc import Iterator
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dosa_optax._core.trees import Tree
from dosa_optax._layout.mirror import is_stage
from dosa_optax._moments.state import AnchorState, BlendState
from dosa_optax._optimizer.budget import Blueprints
from dosa_optax._optimizer.state import Stages, find
from dosa_optax._saved import format_1, format_2, format_3
from dosa_optax._saved.carry import carried
from dosa_optax._saved.fingerprints import Given, Parameter
from dosa_optax._saved.leaves import Reader, format_of, holds_moments, leaves_of, refuse
from dosa_optax._saved.room import asks_for_pool, require_room

_READERS = {1: format_1.read, 2: format_2.read, 3: format_3.read}
# The scalars that format 1 kept for an optimizer without parameters.
_FORMAT_1_BLANKS = 10


def migrate(saved: Tree, optimizer: optax.GradientTransformation, params: Tree) -> Tree:
    """Turns a state that any release saved into a state for `optimizer`.

    What `optimizer` can hold as it was stays bit for bit. The rest is fitted, a tensor at a time:
    momentum in another format, say, or a stack that is now read as many matrices. A saved pool is
    dropped if `optimizer` asks for none. If anything else would be lost, the error names the
    options that keep it.

    Args:
      saved: the old state: a raw tree (from an Orbax restore without a template, or from
        `flax.serialization.msgpack_restore`), a list of its leaves, or the bytes of a pickle.
        Like any pickle, those must come from someone you trust.
      optimizer: with the wrappers and schedules of the one that saved it. For a state of release
        0.1.0 or earlier, also with its `stacked`, `kernel_axes`, `pins`, specs and seeds.
      params: as for `optimizer.init`, so often their shapes will do. The state lies as they do.

    Raises:
      ValueError: if `saved` does not fit `optimizer` and `params`, or would not be kept whole.

    Examples:
      >>> import dosa_optax as dosa, jax, jax.numpy as jnp
      >>> params = {"w": jnp.ones((256, 256))}
      >>> old, new = dosa.dosa(1e-3), dosa.dosa(1e-3, momentum="int8")
      >>> _, state = old.update(params, old.init(params), params)
      >>> int(dosa.metrics(dosa.migrate(jax.tree.leaves(state), new, params))["step"])
      1
    """
    fresh = optimizer.init(params)
    has_dosa = any(map(is_stage, jax.tree.leaves(fresh, is_leaf=is_stage)))
    # A pickle of our wrappers around another optimizer also names classes that have moved.
    if not has_dosa and not isinstance(saved, bytes):
        raise ValueError("`optimizer` must contain DOSA, as the one that saved the state did.")
    reader = Reader(leaves_of(saved, fresh))
    leaves = list(_leaves(reader, fresh, find(fresh) if has_dosa else [], params))
    if reader.left:
        refuse("it has more arrays than the wrappers of `optimizer` keep")
    blanks, treedef = jax.tree.flatten(fresh)
    return jax.tree.unflatten(treedef, map(_placed_like, leaves, blanks))


def _leaves(reader: Reader, fresh: Tree, found: list[Stages], params: Tree) -> Iterator[Tree]:
    """Those of the new state, in order."""
    optimizers, is_idle = iter(found), False
    for path, node in jax.tree.leaves_with_path(fresh, is_leaf=holds_moments):
        if isinstance(node, AnchorState) and is_stage(node):
            yield from _optimizer(reader, next(optimizers), params)
        elif isinstance(node, AnchorState) or is_idle:
            if not is_idle:
                _skip_blanks(reader)
            is_idle = not isinstance(node, BlendState)
            yield from jax.tree.leaves(node)
        elif not is_stage(node):
            yield _wrappers_leaf(reader, jax.tree_util.keystr(path), node)


def _optimizer(reader: Reader, fresh: Stages, params: Tree) -> list[Tree]:
    blueprints = cast(Blueprints, tuple(stage and stage.blueprint for stage in fresh))
    slots = jax.tree.leaves([each.slots for each in blueprints if each])
    if all(_could_be(reader.peek(k), slot.shape, slot.fill) for k, slot in enumerate(slots)):
        return [reader.take("an array", *x.shape, dtype=np.dtype(x.dtype).name) for x in slots]
    if (version := format_of(reader.peek())) is None:
        refuse(
            "DOSA's state does not begin where `optimizer` has it, so their wrappers or schedules "
            "differ, or `vmap` or `pmap` has put an axis in front of its arrays"
        )
    saved = _READERS[version](reader, _given(blueprints))
    require_room(saved, blueprints, params)
    # The arrays belong to no mesh until they are placed.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.tree.leaves(carried(saved, blueprints))


def _could_be(leaf: np.ndarray | None, shape: tuple[int, ...], fill: Tree) -> bool:
    """Whether it has this shape and, if `fill` is a header, is that one."""
    return leaf is not None and leaf.shape == shape and (not np.ndim(fill) or all(leaf == fill))


def _given(blueprints: Blueprints) -> Given:
    first, sketches, pool, _ = blueprints
    layout, options = first.layout, dict(first.made_with)
    parameters = [
        Parameter(t.name, t.own_shape, t.is_complex, *t.marks, t.pins, t.in_own_order(t.spec))
        for t in layout.tensors
    ]
    members = pool.candidates.members if pool else ()
    return Given(
        parameters,
        stripes=dict(zip(layout.stripe_axes, layout.stripes, strict=True)),
        sketch_seed=sketches.seed if sketches else 0,
        pool_seed=pool.candidates.seed if pool else int(options.get("Promotion.seed", 0)),
        labels=[(member.tensor.index, member.label) for member in members],
        needs_v=asks_for_pool(blueprints) or any(t.why_exact == "pinned" for t in layout.tensors),
    )


def _skip_blanks(reader: Reader) -> None:
    """Masks left this optimizer no parameters. From format 2 on, it kept a few int8 scalars."""

    def at_blank() -> bool:
        return (leaf := reader.peek()) is not None and leaf.dtype == np.int8 and not leaf.ndim

    for _ in range(0 if at_blank() else _FORMAT_1_BLANKS):
        reader.take("the state of an optimizer without parameters")
    while at_blank():
        reader.left.popleft()


def _wrappers_leaf(reader: Reader, name: str, blank: Tree) -> Tree:
    is_key = jax.dtypes.issubdtype(getattr(blank, "dtype", bool), jax.dtypes.prng_key)
    if reader.left and (is_key or not hasattr(blank, "dtype")):
        return reader.left.popleft()
    return reader.take(f"the wrappers' {name}", *np.shape(blank), dtype=jnp.result_type(blank).name)


def _placed_like(value: Tree, blank: Tree) -> Tree:
    if not isinstance(blank, jax.Array):
        return value
    value = value if value.dtype == blank.dtype else value.astype(blank.dtype)
    return jax.device_put(value, blank.sharding if blank.committed else None, may_alias=False)
