"""Which tensors are stacks is read from the loss."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import dosa_optax as dosa
from tests.support import abstract

PARAMS, X = abstract({"head": (4, 4), "w": (4, 4, 4)}), abstract((2, 4))


def scan(x, stack):
    return jax.lax.scan(lambda x, w: (x @ w, None), x, stack)[0]


@pytest.mark.parametrize(
    ("through", "axis"),
    [
        (scan, 0),
        (jax.jit(jax.checkpoint(scan)), 0),
        (lambda x, w: scan(x, 2 * w.astype("bfloat16").mT), 0),
        (lambda x, w: scan(x, w.swapaxes(0, 2)), 2),
        (lambda x, w: x @ w[0] @ w[1], None),
        (lambda x, w: scan(x, w.reshape(2, 2, 4, 4)[:, 0]), None),
        (lambda x, w: jax.lax.map(lambda part: x @ part[0], w.reshape(2, 2, 4, 4)).sum(0), None),
        (lambda x, w: scan(x, w * x.sum()), None),
    ],
    ids=["scan", "calls", "views", "axis 2", "unrolled", "sliced", "in parts", "activations"],
)
def test_a_tensor_that_a_scan_slices_is_a_stack(through, axis):
    def loss(params, x, *, training):
        return jnp.sum(through(x, params["w"]) @ params["head"]) if training else None

    mask = {"head": False, "w": True}
    expected = {None: None, 0: mask, 2: dosa.Stacked(mask, axis=2)}[axis]
    assert dosa.find_stacked(loss, PARAMS, X, training=True) == expected


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(4, kernel_init=nn.with_partitioning(nn.zeros, (None, "d")))(x), None


def linen():
    options = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}, "length": 3}
    model = nn.scan(Layer, metadata_params={nn.PARTITION_NAME: None}, **options)()
    params = jax.eval_shape(model.init, jax.random.key(0), X, None)
    return params, lambda params, x: model.apply(params, x, None)[0].sum()


def with_nnx():
    make = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))
    graphdef, params = nnx.split(nnx.eval_shape(make, jax.random.split(jax.random.key(0), 3)))
    forward = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
    return params, lambda params, x: forward(x, nnx.merge(graphdef, params)).sum()


@pytest.mark.parametrize("model", [linen, with_nnx])
def test_the_result_serves_the_optimizer(model):
    params, loss = model()
    options = {"budget": "0%", "stacked": dosa.find_stacked(loss, params, X)}
    tx = optax.inject_hyperparams(dosa.dosa)(0.1, **options)
    rows = dosa.value_and_step(loss, tx).explain(params, jax.eval_shape(tx.init, params), X).rows
    assert [row.by_layer for row in rows] == [False, True]
