"""Putting state on devices, on Auto and Explicit meshes alike."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from dosa_optax._storage.blueprint import Slot
from dosa_optax._storage.layout import Layout


def allocate(slots: Any, params: Any) -> Any:
    """Arrays for `slots`, sharded over the mesh that is in force or that holds `params`."""
    mesh = _concrete_mesh(params) or abstract_mesh(params)

    def create(slot: Slot) -> jax.Array:
        if isinstance(mesh, Mesh):
            sharding = NamedSharding(mesh, slot.spec_on(mesh))
            return jnp.full(slot.shape, slot.fill, slot.dtype, device=sharding)
        array = jnp.full(slot.shape, slot.fill, slot.dtype)
        return array if mesh is None else _constrain(array, slot, mesh)

    return jax.tree.map(create, slots)


def allocate_like(slot: Slot, param: Any, params: Any) -> jax.Array:
    """Zeros for a slot of a parameter's shape: by its spec, or else sharded as the parameter."""
    return allocate(slot, params) if any(slot.spec) else jnp.zeros_like(param, slot.dtype)


def keep_sharded(state: Any, slots: Any, inputs: Any) -> Any:
    """Holds an updated state to its specs, so that XLA does not choose other shardings."""
    mesh = abstract_mesh(inputs)
    if mesh is None:
        return state
    return jax.tree.map(lambda array, slot: _constrain(array, slot, mesh), state, slots)


def call_on_any_mesh(function: Callable[..., Any], *arguments: Any, like: Any) -> Any:
    """Calls `function`, whose result has the structure and shardings of `like`.

    On an Explicit mesh every reshape would need an annotation, so XLA is left to partition
    the inside, as it does on an Auto mesh.
    """
    mesh = abstract_mesh(arguments)
    if mesh is None or not mesh.explicit_axes:
        return function(*arguments)
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, jax.typeof(x).sharding.spec), like)

    @jax.jit
    def automatic(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, out_sharding=shardings)(*arguments)

    return automatic(*arguments)


def abstract_mesh(tree: Any) -> AbstractMesh | None:
    """The mesh around `tree`. None on one device and inside `shard_map`."""
    meshes = [jax.sharding.get_abstract_mesh()] + [
        jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if _is_array(leaf)
    ]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return None if mesh is None or mesh.manual_axes else mesh


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array)


def _concrete_mesh(tree: Any) -> Mesh | None:
    # Under a trace even a constant is a tracer, and only the abstract mesh may be used.
    if isinstance(jnp.zeros(()), jax.core.Tracer):
        return None
    for leaf in filter(_is_array, jax.tree.leaves(tree)):
        sharding = None if isinstance(leaf, jax.core.Tracer) else leaf.sharding
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
            return sharding.mesh
    return None


def _constrain(array: jax.Array, slot: Slot, mesh: AbstractMesh) -> jax.Array:
    spec = slot.spec_on(mesh)

    def along(kind: tuple[str, ...]) -> NamedSharding:
        entries = [(entry,) if isinstance(entry, str) else entry or () for entry in spec]
        kept = [tuple(axis for axis in entry if axis in kind) or None for entry in entries]
        return NamedSharding(mesh, PartitionSpec(*kept))

    if mesh.explicit_axes:
        return jax.sharding.reshard(array, along(mesh.explicit_axes))
    return jax.lax.with_sharding_constraint(array, along(mesh.auto_axes))


def by_platform(
    layout: Layout, grads: Any, *, cpu: Callable[[], Any], fused: Callable[[], Any]
) -> Any:
    """Runs `cpu`, which may loop over small pieces, only on a single CPU device."""
    mesh = abstract_mesh(grads)
    if layout.stripes or (mesh is not None and mesh.size > 1):
        return fused()
    return jax.lax.platform_dependent(cpu=cpu, default=fused)
