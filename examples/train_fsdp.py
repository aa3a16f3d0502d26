"""`train_text` with the batch, the parameters and DOSA's state sharded over every device.

Without several accelerators, try it on virtual ones:

JAX_NUM_CPU_DEVICES=4 python -m examples.train_fsdp --steps 100
"""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding

import dosa_optax as dosa
from examples import cli, loop, train_text

AXIS = "data"


def fsdp_spec(param: jax.Array, devices: int) -> jax.P:
    """Shards a matrix along the first axis that the devices divide."""
    for axis, size in enumerate(param.shape):
        if param.ndim > 1 and size % devices == 0:
            return jax.P(*[None] * axis, AXIS)
    return jax.P()


def main(options: train_text.Options) -> dict[str, Any]:
    devices = jax.device_count()
    if options.batch_size % devices:
        raise cli.InputError(
            f"--batch-size must be a multiple of the {devices} devices, got {options.batch_size}."
        )
    mesh = jax.make_mesh((devices,), (AXIS,), (AxisType.Auto,))
    task, params = train_text.prepare(options)
    specs = jax.tree.map(lambda param: fsdp_spec(param, devices), params)
    params = jax.device_put(params, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

    def loss(params: Any, model_state: None, windows: jax.Array, key: jax.Array) -> Any:
        windows = jax.lax.with_sharding_constraint(windows, jax.P(AXIS))
        return task.loss(params, model_state, windows, key)

    # The default of 8 stripes suits 1, 2, 4 or 8 devices, and checkpoints move among them.
    sharding = dosa.Sharding(specs, stripes=math.lcm(8, devices))
    sharded_task = dataclasses.replace(task, loss=loss, sharding=sharding)
    with jax.set_mesh(mesh):
        return loop.train_and_report(sharded_task, params, None, options)


if __name__ == "__main__":
    cli.run(main, train_text.Options)
