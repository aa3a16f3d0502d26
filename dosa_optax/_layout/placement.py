"""Putting state on devices, on Auto and Explicit meshes alike."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from dosa_optax._core.numerics import Shape
from dosa_optax._core.sizes import format_bytes
from dosa_optax._core.trees import Tree
from dosa_optax._layout.blueprint import Blueprint, Slot
from dosa_optax._layout.sharding import Spec, as_spec, padded
from dosa_optax._layout.tensors import Layout, Tensor, moved_first

_CHEAP_TO_REPLICATE = 2**20


def dividing(spec: Spec, shape: Shape, mesh: Mesh | AbstractMesh) -> Spec:
    """`spec`, less the entries whose mesh axes do not divide the array."""
    return tuple(
        axes if size % math.prod(mesh.shape.get(axis, 1) for axis in axes) == 0 else ()
        for axes, size in zip(spec, shape, strict=False)
    )


def sharding_on(mesh: Mesh | AbstractMesh, spec: Spec, shape: Shape) -> NamedSharding:
    """The part of `spec` that this mesh can give the array."""
    present = tuple(tuple(axis for axis in axes if axis in mesh.axis_names) for axes in spec)
    return NamedSharding(mesh, PartitionSpec(*(a or None for a in dividing(present, shape, mesh))))


def allocate(blueprint: Blueprint, params: Tree) -> Tree:
    """Arrays for the slots, placed as the parameters are, or else as their specs say."""
    leaves = jax.tree.leaves(params)
    # Under a trace even a constant is a tracer, and only the abstract mesh may be used.
    traced = isinstance(jnp.zeros(()), jax.core.Tracer)
    seen = [_sharding_of(leaf, traced) for leaf in leaves]
    specs = [as_spec(each) if isinstance(each, NamedSharding) else () for each in seen]
    in_use = tuple(dict.fromkeys(axis for spec in specs for axes in spec for axis in axes))
    meshes = [each.mesh for each in seen if isinstance(each, NamedSharding) and not each.mesh.empty]
    mesh = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), mesh_around(params))

    if mesh is not None:
        require_sharded(blueprint, mesh)

    def spec_of(slot: Slot, mesh: Mesh | AbstractMesh) -> Spec:
        if any(axis in mesh.axis_names for axes in slot.spec for axis in axes):
            return slot.spec
        if slot.follows is not None:
            tensor = blueprint.layout.tensors[slot.follows]
            return moved_first(padded(specs[tensor.index], len(tensor.shape)), tensor.layer_axis)
        return () if slot.divisible is None else (*[()] * slot.divisible, in_use)

    def create(slot: Slot) -> jax.Array:
        if mesh is None:
            device = seen[slot.follows or 0]
            single = device and not isinstance(device, NamedSharding) and device.num_devices == 1
            return jnp.full(slot.shape, slot.fill, slot.dtype, device=device if single else None)
        spec = spec_of(slot, mesh)
        if isinstance(mesh, Mesh):
            device = sharding_on(mesh, spec, slot.shape)
            return jnp.full(slot.shape, slot.fill, slot.dtype, device=device)
        array = jnp.full(slot.shape, slot.fill, slot.dtype)
        return constrain(array, spec, mesh) if any(spec) else array

    return jax.tree.map(create, blueprint.slots)


def require_sharded(blueprint: Blueprint, mesh: Mesh | AbstractMesh) -> None:
    """Refuses a pool or sketches that every device would hold whole, far past its budget."""
    layout = blueprint.layout
    striped = (s for s in jax.tree.leaves(blueprint.slots) if s.follows is None and any(s.spec))
    size = sum(slot.nbytes for slot in striped)
    for axes, stripes in zip(layout.stripe_axes, layout.stripes, strict=True):
        devices = math.prod(mesh.shape.get(axis, 1) for axis in axes)
        if stripes % devices and size > _CHEAP_TO_REPLICATE:
            raise ValueError(
                f"{format_bytes(size)} of DOSA's state would be replicated along {axes}, because "
                f"its {devices} devices do not divide {stripes} stripes. Pass "
                f"sharding=dosa.Sharding(..., stripes={devices}). For a saved state, dosa.migrate "
                "changes the stripes."
            )


def keep_sharded(state: Tree, inputs: Tree) -> Tree:
    """Holds an updated bare state to its specs, so that XLA does not choose other shardings."""
    mesh, layout = mesh_around(inputs), state.blueprint.layout
    if mesh is None or mesh.explicit_axes or not _names_this_mesh(layout, mesh):
        return state
    return jax.tree.map(lambda x, slot: constrain(x, slot.spec, mesh), state, state.blueprint.slots)


def held_to(array: jax.Array, spec: Spec | None) -> jax.Array:
    """Stops XLA from sharding `array` otherwise. None leaves it free."""
    mesh = mesh_around(array)
    return array if spec is None or mesh is None else constrain(array, spec, mesh)


def differs_from_pool(layout: Layout, tensor: Tensor, inputs: Tree) -> bool:
    """Whether a tensor is sharded along other mesh axes than the pool is.

    XLA would spread either one's sharding to the other, and then gather all of it.
    """
    mesh = mesh_around(inputs)
    own = set(filter(None, tensor.spec))
    return mesh is not None and _names_this_mesh(layout, mesh) and own != set(layout.stripe_axes)


def tiles_are_local(layout: Layout, inputs: Tree) -> bool:
    """Whether a slice of a tile is known to need nothing from another device."""
    mesh = mesh_around(inputs)
    if mesh is None or mesh.size == 1:
        return True
    return _names_this_mesh(layout, mesh) and all(
        tensor.striping.cut(axis) % math.prod(mesh.shape[name] for name in axes) == 0
        for tensor in layout.unpinned
        for axis, axes in enumerate(tensor.spec)
    )


def shardings_are_known(layout: Layout, inputs: Tree) -> bool:
    """Whether tensors with equal specs are known to lie alike."""
    mesh = mesh_around(inputs)
    return mesh is None or mesh.size == 1 or any(any(tensor.spec) for tensor in layout.tensors)


def call_on_any_mesh(function: Callable[..., Tree], *arguments: Tree, like: Tree = None) -> Tree:
    """Calls `function`. Where `like`, a prefix of its result, has an array, so is that sharded.

    On an Explicit mesh every reshape would need an annotation, so XLA is left to partition
    the inside, as it does on an Auto mesh.
    """
    mesh = mesh_around(arguments)
    if mesh is None or not mesh.explicit_axes:
        return function(*arguments)

    def sharding(x: jax.Array | None) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec() if x is None else jax.typeof(x).sharding.spec)

    @jax.jit
    def automatic(*arguments: Tree) -> Tree:
        shardings = jax.tree.map(sharding, like, is_leaf=lambda node: node is None)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, out_sharding=shardings)(*arguments)

    return automatic(*arguments)


def mesh_around(tree: Tree) -> AbstractMesh | None:
    """The mesh that is in force or that holds `tree`. None on one device and in `shard_map`."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return None if mesh is None or mesh.manual_axes else mesh


def _sharding_of(leaf: object, traced: bool) -> jax.sharding.Sharding | None:
    if not isinstance(leaf, jax.Array):
        return None
    if traced or isinstance(leaf, jax.core.Tracer):
        return jax.typeof(leaf).sharding
    return leaf.sharding if leaf.committed else None


def _names_this_mesh(layout: Layout, mesh: AbstractMesh) -> bool:
    """False without specs, and for logical names, whose meaning only the user's rules know."""
    names = {name for tensor in layout.tensors for axes in tensor.spec for name in axes}
    return bool(names) and names <= set(mesh.axis_names)


def constrain(array: jax.Array, spec: Spec, mesh: Mesh | AbstractMesh) -> jax.Array:
    kind = mesh.explicit_axes or mesh.auto_axes
    spec = tuple(tuple(axis for axis in axes if axis in kind) for axes in spec)
    place = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    return place(array, sharding_on(mesh, spec, array.shape))
