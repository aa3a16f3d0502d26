"""A small tied model, and the ordinary step to compare `value_and_step` with."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dosa_optax as dosa
from tests.support import EVERY_OTHER_STEP, normal_tree

SHAPES = {"embed": (48, 64), "layers": {"w": (3, 64, 64), "b": (3, 64)}}
STACKED = {"embed": False, "layers": True}
PARAMS = normal_tree(SHAPES, scale=0.2)
TOKENS = np.random.default_rng(0).integers(48, size=(6, 8, 5))


def block(x, layer):
    return x + jnp.tanh(x @ layer["w"] + layer["b"][None, None]), None


def scanned(x, layers):
    return jax.lax.scan(block, x, layers)[0]


def unrolled(x, layers):
    return functools.reduce(lambda x, layer: block(x, layer)[0], layers, x)


def tied_loss(params, tokens, through=scanned):
    x = through(params["embed"][tokens[:, :-1]], params["layers"])
    logits = (x @ params["embed"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def optimizer(**options):
    return dosa.dosa(optax.linear_schedule(0.02, 0.01, 6), **{"stacked": STACKED} | options)


def with_a_pool(**options):
    return optimizer(budget="25%", momentum="int4", **{"promotion": EVERY_OTHER_STEP} | options)


def ordinary(loss_fn, tx, **options):
    def step(params, state, *args):
        value, grads = jax.value_and_grad(loss_fn, **options)(params, *args)
        updates, state = tx.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    return jax.jit(step)


def train(step, params, state, batches=TOKENS):
    """It compiles a `value_and_step`, and calls any other step as it is."""
    step, losses = jax.jit(step) if hasattr(step, "explain") else step, []
    for batch in batches:
        loss, params, state = step(params, state, batch)
        losses.append(loss)
    return np.array(losses), params, state


def in_parts(count):
    """The options for microbatches of a loss that is a mean over its first argument."""
    return {"microbatches": count, "batch_argnums": 1, "weigh": "equally"}
