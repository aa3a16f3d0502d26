"""`max_norm` against clipping by the global norm."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from tests.backward.steps import PARAMS, TOKENS, block, in_parts, tied_loss
from tests.support import abstract

LAYERS, STEPS = 16, 100


def scanned(stack, grads):
    """Its gradient is the mean of `grads` over their first axis."""

    def layer(total, pair):
        return total + jnp.sum(pair[0] * pair[1]).real, None

    return jax.lax.scan(layer, 0.0, (stack, grads.mean(0)))[0]


def unrolled(layers, grads):
    return sum(jnp.sum(w * grad) for w, grad in zip(layers, grads.mean(0), strict=True))


def histories():
    """Gradients of two examples at each step, by the name of what their norm does."""
    rng = np.random.default_rng(0)
    even = rng.normal(size=(LAYERS, 8, 8)) + rng.normal(size=(STEPS, 2, LAYERS, 8, 8))
    uneven = even * np.geomspace(1, 30, LAYERS).reshape(-1, 1, 1)
    spike = np.where(np.arange(STEPS) == 10, 1000, 0.5)
    norms = {"spike": spike, "steady": 10, "falling": np.geomspace(30, 0.03, STEPS), "calm": 0.5}
    found = {}
    for shares, grads in {"even": even, "uneven": uneven}.items():
        unit = grads.T / np.linalg.norm(grads.mean(1).reshape(STEPS, -1), axis=1)
        found |= {f"{name}, {shares}": np.float32(unit * norm).T for name, norm in norms.items()}
    for layer in 0, LAYERS - 1:
        found[f"layer {layer} spikes"] = grads = found["calm, even"].copy()
        grads[10, 0, layer] *= 1000
    return found


def clipped_adam(history):
    weights = m = v = 0
    for count, grad in enumerate(np.float64(history).mean(1), 1):
        grad = grad / max(1, np.linalg.norm(grad))
        m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
        weights -= 0.01 * m / (1 - 0.9**count) / (np.sqrt(v / (1 - 0.999**count)) + 1e-8)
    return weights


@pytest.mark.parametrize(
    ("loss", "microbatches", "tx"),
    [
        (scanned, 1, dosa.dosa(0.01, weight_decay=0.0, budget="100%", stacked=True)),
        (scanned, 2, optax.adam(0.01)),
        (unrolled, 1, optax.adam(0.01)),
        (unrolled, 2, optax.adam(0.01)),
    ],
    ids=["scanned", "scanned in parts", "unrolled", "unrolled in parts"],
)
def test_the_weights_move_as_under_global_clipping_and_adam(loss, microbatches, tx):
    step = jax.jit(dosa.value_and_step(loss, tx, max_norm=1.0, **in_parts(microbatches)))
    zeros = np.zeros((LAYERS, 8, 8), np.float32)
    zeros = zeros if loss is scanned else list(zeros)
    for name, history in histories().items():
        params, state = jax.device_put((zeros, tx.init(zeros)))
        for grads in history:
            _, params, state = step(params, state, grads)
        np.testing.assert_allclose(params, clipped_adam(history), atol=1e-3, err_msg=name)


@pytest.mark.parametrize("unit", [1, 1 + 2j], ids=["real", "complex"])
def test_what_is_not_finite_adds_nothing_to_the_norm_and_stays_as_it_is(unit):
    grads = np.random.default_rng(0).normal(size=(3, 8, 8)).astype("f4") * unit
    grads[1, 0, 0] = np.nan if unit == 1 else 0
    step = dosa.value_and_step(scanned, optax.identity(), max_norm=2.0)
    clipped = jax.jit(step)(np.zeros_like(grads), optax.EmptyState(), grads[None])[1]
    np.testing.assert_allclose(clipped, 2 * grads / np.linalg.norm(np.nan_to_num(grads)), rtol=1e-5)


def test_weighed_and_offloaded_microbatches_share_their_dropout_between_the_passes():
    def loss(params, tokens, key):
        def layer(x, inputs):
            return block(x * jax.random.bernoulli(inputs[1], 0.5, x.shape), inputs[0])

        def through(x, layers):
            return jax.lax.scan(jax.checkpoint(layer), x, (layers, jax.random.split(key, 3)))[0]

        value = tied_loss(params, tokens, through)
        return value, value

    def step(**options):
        options |= in_parts(2) | {"weigh": lambda tokens, key: tokens.sum(), "offload": True}
        step = dosa.value_and_step(loss, optax.identity(), has_aux=True, **options)
        values, new, _ = jax.jit(step)(PARAMS, optax.EmptyState(), TOKENS[0], jax.random.key(0))
        return values, optax.tree.sub(new, PARAMS)

    (values, grads), found = step(), step(max_norm=0.5)
    expected = values, optax.tree.scale(0.5 / optax.tree.norm(grads), grads)
    chex.assert_trees_all_close(found, expected, atol=1e-6)


def test_the_layers_run_forwards_once_and_no_whole_gradient_exists():
    seen = []

    def loss(stack, x, note=lambda _: None):
        def layer(x, w):
            note(x)
            return jnp.tanh(x @ w), None

        return jnp.mean(jax.lax.scan(layer, x, stack)[0] ** 2)

    noting = functools.partial(loss, note=functools.partial(jax.debug.callback, seen.append))
    tx, stack = optax.sgd(0.1), np.ones((3, 4, 4), np.float32)
    jax.jit(dosa.value_and_step(noting, tx, max_norm=1.0))(stack, tx.init(stack), stack[0])
    jax.effects_barrier()
    assert len(seen) == 3
    peak = dosa.peak_memory(loss, abstract((32, 128, 128)), abstract((1, 128)), tx=tx, max_norm=1.0)
    assert peak.dosa.total < 1.2 * peak.dosa.weights


def test_a_ref_that_the_second_pass_would_change_again_is_refused():
    ref = jax.new_ref(jnp.ones(()))

    def loss(w):
        ref[...] += 1
        return jnp.sum(w * ref[...])

    with pytest.raises(ValueError, match=r"`max_norm`.*`Ref`.*as `aux`"):
        dosa.value_and_step(loss, optax.identity(), max_norm=1.0)(np.ones(3), optax.EmptyState())
    assert ref[...] == 1
