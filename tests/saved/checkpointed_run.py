"""A run with promotions and evictions that resumes from a folder: `FOLDER LAST_STEP`."""

import sys

import jax
import numpy as np
import orbax.checkpoint as ocp

import dosa_optax as dosa
from tests.support import gradient_stream, normal_tree, training_step

SHAPES = {"a": (64, 64), "b": (64, 64), "bias": (64,)}
OPTIMIZER = dosa.dosa(
    0.01, budget="50%", momentum=None, alpha=0.5, promotion=dosa.Promotion(interval=4)
)


def train(folder, last_step):
    """Trains from the latest checkpoint, if any, and saves at the end."""
    params = normal_tree(SHAPES)
    step = jax.jit(training_step(OPTIMIZER))
    with ocp.CheckpointManager(folder) as manager:
        first = manager.latest_step() or 0
        if first:
            template = jax.eval_shape(lambda: (params, OPTIMIZER.init(params)))
            params, state = manager.restore(first, args=ocp.args.StandardRestore(template))
            dosa.check_state(state)
        else:
            state = OPTIMIZER.init(params)
        for index, grads in list(enumerate(gradient_stream(SHAPES, last_step)))[first:]:
            grads["a" if index < 8 else "b"] *= np.float32(30 if index < 8 else 3000)
            params, state = step(params, state, grads)
        if last_step > first:
            manager.save(last_step, args=ocp.args.StandardSave((params, state)))
    return params, state


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    train(sys.argv[1], int(sys.argv[2]))
