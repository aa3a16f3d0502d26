"""A language model's loss, a part of the vocabulary at a time."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dosa_optax._core import checks

# `hidden`, `head`, `labels`, `where` and each token's log-sum-exp.
_Saved = tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]


def chunked_cross_entropy(
    hidden: ArrayLike,
    head: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    chunk: int = 4096,
) -> jax.Array:
    """The mean softmax cross-entropy of the logits `hidden @ head`, which never all exist.

    The backward pass computes each chunk of logits again, as Cut Cross-Entropy does (arXiv
    2411.09009). The chunks divide the vocabulary, so each column of the head's gradient is one
    float32 sum over all the tokens, rounded once. It has reverse-mode derivatives only.

    Args:
      hidden: the last layer's output, `[..., width]`.
      head: the output matrix, `[width, vocabulary]`. A tied model passes `embed.T`.
      labels: integers `[...]`. A negative one, such as -100, leaves its token out. One past the
        vocabulary makes the loss and all of its gradient NaN, unless `where` leaves it out.
      where: booleans that broadcast to `labels`, false for further tokens to leave out.
      chunk: how many entries of the vocabulary have their logits at one time.

    Returns:
      The float32 mean over the tokens that count, or 0 if there are none.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> hidden, head, labels = jnp.ones((3, 8)), jnp.zeros((8, 1000)), jnp.array([7, 999, -100])
      >>> loss = dosa.chunked_cross_entropy(hidden, head, labels, chunk=256)
      >>> round(float(jnp.exp(loss)))
      1000
    """
    checks.require_integer("chunk", chunk, 1)
    hidden, head, labels = map(jnp.asarray, (hidden, head, labels))
    where = jnp.asarray(True if where is None else where)
    if head.ndim != 2 or hidden.shape[-1:] != head.shape[:1] or not head.size:
        raise ValueError(
            f"`head` must be [width, vocabulary] for `hidden` [..., width]; got {head.shape} and "
            f"{hidden.shape}. For a tied embedding, pass `embed.T`."
        )
    if labels.shape != hidden.shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(
            f"`labels` must be integers of shape {hidden.shape[:-1]}, one for each row of "
            f"`hidden`; got {labels.dtype} of shape {labels.shape}."
        )
    pairs = zip(where.shape[::-1], labels.shape[::-1], strict=False)
    if where.dtype != bool or where.ndim > labels.ndim or any(a not in (1, b) for a, b in pairs):
        raise ValueError(
            f"`where` must be booleans that broadcast to {labels.shape}, such as `mask > 0`; got "
            f"{where.dtype} of shape {where.shape}."
        )
    where = (labels >= 0) & jnp.expand_dims(where, range(labels.ndim - where.ndim))
    # Padding may hold anything, and zero times NaN would reach the head's gradient.
    hidden = jnp.where(where[..., None], hidden, 0)
    # A label that is too wide for int32 must stay past the vocabulary, and not wrap around.
    largest = min(head.shape[1], jnp.iinfo(labels.dtype).max)
    labels = jnp.minimum(labels, largest).astype(jnp.int32)
    return _mean_loss(min(int(chunk), head.shape[1]), hidden, head, labels, where)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mean_loss(
    chunk: int, hidden: jax.Array, head: jax.Array, labels: jax.Array, where: jax.Array
) -> jax.Array:
    return _forward(chunk, hidden, head, labels, where)[0]


def _forward(
    chunk: int, hidden: jax.Array, head: jax.Array, labels: jax.Array, where: jax.Array
) -> tuple[jax.Array, _Saved]:
    def add(index: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        _, logits, is_label = _chunk(index, chunk, hidden, head, labels)
        log_total = jnp.logaddexp(sums[0], jax.nn.logsumexp(logits, axis=-1))
        return log_total, sums[1] + jnp.sum(logits, axis=-1, where=is_label)

    zeros = jnp.zeros_like(labels, jnp.float32)
    chunks = -(-head.shape[1] // chunk)
    log_total, of_label = jax.lax.fori_loop(0, chunks, add, (zeros - jnp.inf, zeros))
    loss = jnp.sum(log_total - of_label, where=where) / _divisor(labels, where, head.shape[1])
    return loss, (hidden, head, labels, where, log_total)


def _backward(chunk: int, saved: _Saved, cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
    hidden, head, labels, where, log_total = saved
    chunks, scale = -(-head.shape[1] // chunk), cotangent / _divisor(labels, where, head.shape[1])

    def add(trip: jax.Array, grads: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # Last first, so that the chunk before it overwrites the zeros where they overlap.
        index = chunks - 1 - trip
        columns, logits, is_label = _chunk(index, chunk, hidden, head, labels)
        errors = jnp.where(where[..., None], jnp.exp(logits - log_total[..., None]) - is_label, 0)
        # `scale` comes after the products, since float16 would lose small errors.
        errors = errors.astype(jnp.result_type(hidden, head))
        of_hidden = _product("...v,wv->...w", errors, columns, like=hidden)
        of_columns = (scale * _product("...w,...v->wv", hidden, errors, like=head)).astype(
            head.dtype
        )
        of_head = jax.lax.dynamic_update_slice_in_dim(grads[1], of_columns, index * chunk, 1)
        return grads[0] + of_hidden, of_head

    zeros = jnp.zeros_like(hidden, jnp.float32), jnp.zeros_like(head)
    of_hidden, of_head = jax.lax.fori_loop(0, chunks, add, zeros)
    return (scale * of_hidden).astype(hidden.dtype), of_head, None, None


_mean_loss.defvjp(_forward, _backward)


def _chunk(
    index: jax.Array, chunk: int, hidden: jax.Array, head: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Some columns of the head, their logits, and which of those are the labels'.

    The last chunk starts early rather than run past the end. What it repeats has logits of -inf.
    """
    start = jnp.minimum(index * chunk, head.shape[1] - chunk)
    columns = jax.lax.dynamic_slice_in_dim(head, start, chunk, 1)
    entries = jnp.expand_dims(start + jnp.arange(chunk), range(labels.ndim))
    is_new, logits = entries >= index * chunk, _product("...w,wv->...v", hidden, columns)
    return columns, jnp.where(is_new, logits, -jnp.inf), is_new & (entries == labels[..., None])


def _product(formula: str, a: jax.Array, b: jax.Array, like: jax.Array | None = None) -> jax.Array:
    """In float32. An Explicit mesh must be told how a sum over a sharded axis is to be sharded."""
    sharding = None if like is None else jax.typeof(like).sharding
    sharding = sharding if sharding and sharding.mesh.explicit_axes else None
    product = jnp.einsum(formula, a, b, preferred_element_type=jnp.float32, out_sharding=sharding)
    return product.astype(jnp.float32)


def _divisor(labels: jax.Array, where: jax.Array, vocabulary: int) -> jax.Array:
    """The number of tokens that count. NaN for a bad label, since a traced step cannot raise."""
    count = jnp.maximum(where.sum(), 1).astype(jnp.float32)
    return jnp.where(jnp.any(where & (labels >= vocabulary)), jnp.nan, count)
