"""Compiling one optimizer's step for one accelerator, and reading its cost."""

import dataclasses
import math
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

import dosa_optax as dosa
from benchmarks.compilers import hlo, time_model
from benchmarks.harness.models import AXIS, DEVICES
from benchmarks.harness.weights import parameter_count
from dosa_optax._backward.accelerators import Target, devices, one_device
from dosa_optax._layout.mirror import is_stage
from dosa_optax._pool.state import SelectState

_BACKWARD = "backward"
_PAGE_LOOP = re.compile(r"pages_(\d+)/while")


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of a step without a decision, on one device. Bytes are per parameter that it holds."""

    moved: float
    temporaries: float
    state: float
    kernels: int
    waits: int
    times: list[time_model.KernelTime] = dataclasses.field(repr=False)
    cycles: int
    compile_seconds: float
    largest_collective: int
    hlo: str = dataclasses.field(repr=False)

    @property
    def modelled_seconds(self) -> float:
        return time_model.step_seconds(self.times, self.kernels, self.waits)


def measure(
    tx: optax.GradientTransformation,
    shapes: Any,
    target: Target,
    specs: Any = None,
    model_time: bool = False,
) -> Cost:
    """With `specs` the parameters are sharded over eight devices. `model_time` is slow."""
    mesh = Mesh(np.array(devices(target)[: 1 if specs is None else DEVICES]), (AXIS,))
    replicated, state = NamedSharding(mesh, jax.P()), jax.eval_shape(tx.init, shapes)
    specs = jax.tree.broadcast(jax.P() if specs is None else specs, shapes)
    of_params = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    shardings = of_params, _state_shardings(state, shapes, of_params, mesh)
    params, state = jax.tree.map(lambda x, s: x.update(sharding=s), (shapes, state), shardings)

    def step(params: Any, state: Any, seed: jax.Array) -> tuple[Any, Any]:
        updates, state = tx.update(_gradients(params, seed, of_params), state, params)
        return optax.apply_updates(params, updates), state

    jax.clear_caches()
    start, seed = time.perf_counter(), jax.ShapeDtypeStruct((), jnp.float32, sharding=replicated)
    jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=shardings)
    with tempfile.TemporaryDirectory() as dump:
        compiled = jitted.lower(params, state, seed).compile(
            {"xla_dump_to": dump} if model_time else None
        )
        seconds, text = time.perf_counter() - start, compiled.as_text() or ""
        module, parameters = hlo.Module(text), parameter_count(shapes) / mesh.size
        kernels = list(module.launches(full_pool(state), without=f"/{_BACKWARD}/"))
        times = time_model.kernel_times(kernels, Path(dump)) if model_time else []
    memory: Any = compiled.memory_analysis()
    return Cost(
        moved=sum(each.times * each.nbytes for each in kernels) / parameters,
        temporaries=max(memory.temp_size_in_bytes - _local_bytes(params), 0) / parameters,
        state=_local_bytes(state) / parameters,
        kernels=sum(each.times for each in kernels),
        waits=module.waits(full_pool(state)),
        times=times,
        cycles=sum(each.times * each.cycles for each in kernels),
        compile_seconds=seconds,
        largest_collective=module.largest_collective(),
        hlo=text,
    )


def operations(tx: optax.GradientTransformation) -> int:
    """Those that the update of one large matrix lowers to for a GPU, before XLA optimises them."""
    params = {"matrix": jax.ShapeDtypeStruct((4096, 4096), jnp.float32)}
    traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)
    return traced.lower(lowering_platforms=("cuda",)).as_text().count(" = ")


def ptx(tx: optax.GradientTransformation, shapes: Any) -> list[str]:
    """The source of each kernel of an update on an H100."""
    device = one_device(devices("h100")[0])
    arguments = shapes, jax.eval_shape(tx.init, shapes), shapes
    lowered = jax.jit(tx.update).lower(
        *jax.tree.map(lambda x: x.update(sharding=device), arguments)
    )
    with tempfile.TemporaryDirectory() as dump:
        lowered.compile({"xla_dump_to": dump})
        return [path.read_text() for path in Path(dump).glob("*.ptx")]


def _gradients(params: Any, seed: jax.Array, shardings: Any) -> Any:
    """Stands for a backward pass: all gradients exist, and the step may overwrite them."""
    leaves, treedef = jax.tree.flatten(params)
    with jax.named_scope(_BACKWARD):
        # They differ, or XLA would merge those of equal shape.
        grads = jax.tree.unflatten(
            treedef, (jnp.full(p.shape, seed + k, p.dtype) for k, p in enumerate(leaves))
        )
        return jax.lax.optimization_barrier(jax.lax.with_sharding_constraint(grads, shardings))


def _selects(state: Any) -> list[SelectState]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, SelectState))
    return [node for node in nodes if isinstance(node, SelectState)]


def _state_shardings(state: Any, shapes: Any, of_params: Any, mesh: Mesh) -> Any:
    if any(map(is_stage, jax.tree.leaves(state, is_leaf=is_stage))):
        return dosa.state_shardings(state, mesh)
    pairs = zip(jax.tree.leaves(shapes), jax.tree.leaves(of_params), strict=True)
    by_shape = {param.shape: sharding for param, sharding in pairs}
    return jax.tree.map(lambda x: by_shape.get(x.shape, NamedSharding(mesh, jax.P())), state)


def full_pool(state: Any) -> Callable[[hlo.Instruction], int | None]:
    """The trips of each loop over pages when the pool is full. A GPU has no such loops."""
    blueprints = (select.blueprint for select in _selects(state))
    share = max((each.pages / each.candidates.tiles for each in blueprints), default=0.0)

    def trips(loop: hlo.Instruction) -> int | None:
        found = _PAGE_LOOP.search(loop.attributes)
        return math.ceil(share * int(found[1])) if found else None

    return trips


def _local_bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
