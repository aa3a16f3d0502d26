"""The loss in chunks, against Optax's on all the logits."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dosa_optax as dosa
from tests.backward.steps import in_parts
from tests.support import enable_x64

RNG = np.random.default_rng(0)
HIDDEN, HEAD = (RNG.normal(size=shape).astype("f4") for shape in [(8, 5, 8), (8, 37)])
LABELS, WHERE = np.arange(40).reshape(8, 5) % 37, RNG.random((8, 5)) < 0.8


def whole(hidden, head, labels, where=None):
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ head, labels).mean(where=where)


def with_gradients(loss, **options):
    def call(hidden, head, labels, where):
        return loss(hidden, head, labels, where=where, **options)

    return jax.jit(jax.value_and_grad(call, (0, 1)))


EXPECTED = functools.cache(lambda: with_gradients(whole)(HIDDEN, HEAD, LABELS, WHERE))
IN_TENS = with_gradients(dosa.chunked_cross_entropy, chunk=10)


@pytest.mark.usefixtures("strict_ranks")
@pytest.mark.parametrize("chunk", [1, 10, 4096])
def test_the_loss_and_its_gradients_are_optaxs(chunk):
    found = with_gradients(dosa.chunked_cross_entropy, chunk=chunk)(HIDDEN, HEAD, LABELS, WHERE)
    chex.assert_trees_all_close(found, EXPECTED(), rtol=1e-5, atol=1e-6)


def test_only_the_tokens_that_count_are_read():
    hidden, labels = np.where(WHERE[..., None], HIDDEN, np.nan), np.where(WHERE, LABELS, -100)
    chex.assert_trees_all_close(IN_TENS(hidden, HEAD, labels, WHERE), EXPECTED(), atol=1e-5)
    assert not any(map(np.any, jax.tree.leaves(IN_TENS(hidden, HEAD, labels, WHERE & False))))
    past_the_end = np.where(WHERE, LABELS, 37)
    chex.assert_trees_all_close(IN_TENS(hidden, HEAD, past_the_end, WHERE), EXPECTED(), atol=1e-5)


@pytest.mark.parametrize("where", [None, WHERE | True], ids=["no mask", "a mask of all"])
def test_negative_labels_are_left_out(where):
    labels = np.where(WHERE, LABELS, RNG.choice([-1, -100], LABELS.shape))
    chex.assert_trees_all_close(IN_TENS(HIDDEN, HEAD, labels, where), EXPECTED(), atol=1e-5)


@pytest.mark.parametrize("label", [np.uint8(37), np.uint32(2**32 - 100), np.int64(2**32 + 3)])
def test_a_label_past_the_vocabulary_leaves_nothing_finite(label):
    labels = LABELS.astype(label.dtype)
    labels[3, 2] = label
    with enable_x64(label.itemsize == 8):
        found = IN_TENS(HIDDEN, HEAD, labels, None)
    assert all(np.isnan(x).all() for x in jax.tree.leaves(found))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_heads_gradient_is_summed_in_float32(dtype):
    hidden, head = np.ones((4096, 8), dtype), (HEAD / 4).astype(dtype)
    labels = np.zeros(4096, int)
    loss, (of_hidden, of_head) = IN_TENS(hidden, head, labels, None)
    assert (loss.dtype, of_hidden.dtype, of_head.dtype) == (jnp.float32, dtype, dtype)
    exact = np.exp(np.float64(head).sum(0))
    expected = np.tile(exact / exact.sum() - np.eye(37)[0], (8, 1))
    np.testing.assert_allclose(np.float64(of_head), expected, rtol=2 * float(jnp.finfo(dtype).eps))


def test_the_logits_never_all_exist():
    hidden, head = (jax.ShapeDtypeStruct(shape, "f4") for shape in [(1024, 8), (8, 4000)])
    compiled = IN_TENS.lower(hidden, head, np.zeros(1024, int), None).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024 * 4000 * 4 / 20


@pytest.mark.parametrize(("tied", "microbatches"), [(False, 1), (True, 2)])
def test_the_head_steps_inside_the_backward_pass(tied, microbatches):
    params = {"embed": HEAD.T, "layers": HIDDEN[:3, :1] * HEAD[:, :8] / 4}
    params |= {} if tied else {"head": HEAD}

    def loss(entropy, params, tokens):
        x = params["embed"][tokens]
        x = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0]
        return entropy(x, params["embed"].T if tied else params["head"], tokens[:, ::-1])

    chunked = functools.partial(loss, functools.partial(dosa.chunked_cross_entropy, chunk=10))
    step = dosa.value_and_step(chunked, optax.sgd(1.0), **in_parts(microbatches))
    traced = jax.jit(step).trace(params, step.tx.init(params), LABELS)
    grads = jax.jit(jax.grad(loss, 1), static_argnums=0)(whole, params, LABELS)
    new = traced.lower().compile()(params, step.tx.init(params), LABELS)[1]
    chex.assert_trees_all_close(new, jax.tree.map(np.subtract, params, grads), atol=1e-5)
    makers = {var: k for k, eqn in enumerate(traced.jaxpr.eqns) for var in eqn.outvars}
    made = dict(zip(sorted(params), map(makers.get, traced.jaxpr.jaxpr.outvars[1:]), strict=True))
    assert tied or made["head"] < made["layers"]
    assert step.explain(params, step.tx.init(params), LABELS).rows[-1].by_layer


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
def test_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((8,), ("d",), (jax.sharding.AxisType.Explicit,))):
        found = IN_TENS(*jax.device_put((HIDDEN, HEAD, LABELS, WHERE), jax.P("d")))
    chex.assert_trees_all_close(jax.device_get(found), EXPECTED(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head": HEAD.T}, r"`head`.*embed\.T"),
        ({"labels": LABELS[:, 1:]}, r"`labels`.*\(8, 5\)"),
        ({"labels": LABELS / 1}, "`labels` must be integers"),
        ({"where": WHERE / 2}, "`where`.*mask > 0"),
        ({"where": WHERE.T}, "`where`.*broadcast"),
        ({"chunk": 0}, "`chunk`"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        dosa.chunked_cross_entropy(**{"hidden": HIDDEN, "head": HEAD, "labels": LABELS} | change)
