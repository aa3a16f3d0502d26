"""Moving a run from AdamW to DOSA, or to another budget (our extension)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dosa_optax._checks import require_decay
from dosa_optax._maths import hashing, words
from dosa_optax._maths.numerics import Hyperparameters, newest_weight
from dosa_optax._maths.sketch import pad_last
from dosa_optax._promotion.design import SelectState
from dosa_optax._promotion.sampling import Sampler
from dosa_optax._stages import select as selecting
from dosa_optax._stages.anchor import AnchorState, hyperparameters, prepare_factors
from dosa_optax._stages.carrier import Handoff, keep_sharded, rebox
from dosa_optax._states import Stages, check_state, is_stage
from dosa_optax._storage import paging, placement, pool
from dosa_optax._storage.layout import Tensor

_LOW_RANK_ITERATIONS = 4


class _Known(NamedTuple):
    """The best that the old state knows of a tensor, bias-corrected and in its shape.

    `momentum` is in units of `sqrt(v)`, and 0 where `has_momentum` is false. `oscillating` is the
    share that the old optimizer had measured.
    """

    v: jax.Array
    momentum: jax.Array
    has_v: jax.Array
    has_momentum: jax.Array
    oscillating: jax.Array


def convert(
    state: Any,
    optimizer: optax.GradientTransformation,
    params: Any,
    *,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
) -> Any:
    """Turns the state of `optax.adamw`, or of DOSA at any budget, into a state for `optimizer`.

    Anchors and sketches are fitted to the old second moment. The pool goes to the moments with
    the best long-horizon bounds, and starts from their old values. Schedules keep their counts.

    Both states exist while this runs. To keep that off a full accelerator, restore the old
    state on the host, and convert it under `jax.default_device(jax.devices("cpu")[0])`.

    Args:
      state: the old state. It is left as it is.
      optimizer: the new optimizer. Around DOSA it must have the old one's wrappers and schedules.
      params: the parameters.
      b1: the old optimizer's value, like `b2` and `eps`.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> params = {"w": jnp.ones((256, 256))}
      >>> adamw = optax.adamw(1e-3)
      >>> _, state = adamw.update(params, adamw.init(params), params)
      >>> state = dosa.convert(state, dosa.dosa(1e-3, budget="25%"), params)
      >>> float(dosa.metrics(state)["momentum_share"])
      1.0
    """
    require_decay("b1", b1)
    require_decay("b2", b2)
    hyper = hyperparameters(b1, b2, eps, 0.0)
    fresh = optimizer.init(params)
    nodes, treedef = jax.tree.flatten(fresh, is_leaf=is_stage)
    old_nodes = jax.tree.leaves(state, is_leaf=lambda node: is_stage(node) or _is_adam(node))
    (sources, kept), (targets, others) = _split(old_nodes), _split(nodes)
    if not targets:
        raise ValueError("`optimizer` must contain DOSA. For plain AdamW, use budget='100%'.")
    if len(sources) != len(targets):
        raise ValueError(
            f"`state` holds {len(sources)} Adam or DOSA states, but `optimizer` needs "
            f"{len(targets)}. Wrap the new optimizer as the old one was wrapped."
        )
    if list(map(jnp.shape, kept)) != list(map(jnp.shape, others)):
        raise ValueError(
            "Apart from DOSA, `state` and `optimizer` differ. Build the new optimizer with the "
            "old one's wrappers, and with a schedule exactly if the old one had one."
        )

    converted: list[Any] = []
    for source, target in zip(sources, targets, strict=True):
        _check_match(source, target)
        stages = placement.call_on_any_mesh(_transfer, source, target, hyper, like=target)
        converted += [keep_sharded(stage, params) for stage in stages if stage is not None]
    stages_left, kept_left = iter(converted), iter(kept)
    new = [rebox(next(stages_left), n) if is_stage(n) else jnp.copy(next(kept_left)) for n in nodes]
    return jax.tree.unflatten(treedef, new)


def _is_adam(node: Any) -> bool:
    return isinstance(node, optax.ScaleByAdamState)


def _split(nodes: list[Any]) -> tuple[list[Any], list[Any]]:
    """The moment states, and every other leaf."""
    optimizers: list[Any] = []
    others = []
    for node in nodes:
        if _is_adam(node):
            (count,), mu, nu = map(jax.tree.leaves, node)
            optimizers.append(optax.ScaleByAdamState(count, mu, nu))
        elif isinstance(node, AnchorState):
            optimizers.append(Stages(None).with_stage(node))
        elif is_stage(node):
            optimizers[-1] = optimizers[-1].with_stage(node)
        else:
            others.append(node)
    return optimizers, others


def _check_match(source: Any, target: Stages) -> None:
    if _is_adam(source):
        shapes = [leaf.shape for leaf in source.nu]
    else:
        shapes = [tensor.shape for tensor in source.anchor.blueprint.layout.tensors]
        if not isinstance(source.anchor.header, jax.core.Tracer):
            check_state(source)
    if shapes != [tensor.shape for tensor in target.anchor.blueprint.layout.tensors]:
        raise ValueError("`state` was made for parameters of other shapes than `params`.")


@jax.jit
def _transfer(source: Any, target: Stages, hyper: Hyperparameters) -> Stages:
    count = source.count if _is_adam(source) else source.anchor.count
    corrections = [(1 - b) / newest_weight(b, count) for b in (hyper.b1, hyper.b2)]
    layout = target.anchor.blueprint.layout
    known = {
        t.index: _recall(source, t.index, corrections, hyper) for t in layout.tensors if t.size
    }

    def mean_gradient(tensor: Tensor) -> jax.Array:
        return known[tensor.index].momentum * hyper.denominator(jnp.sqrt(known[tensor.index].v))

    def fitted(tensor: Tensor, arrays: Any) -> Any:
        root, kind = jnp.sqrt(known[tensor.index].v), target.anchor.blueprint.anchor
        for iteration in range(_LOW_RANK_ITERATIONS if kind.name.startswith("rank") else 1):
            seed = hashing.derive_seed(tensor.index, iteration)
            arrays, _ = kind.update(tensor.matrix, arrays, root, jnp.float32(1), seed)
        return arrays

    mu_dtype = target.anchor.blueprint.mu_dtype
    anchor = target.anchor._replace(
        count=count,
        mu=tuple((mean_gradient(t) * corrections[0]).astype(mu_dtype) for t in layout.exact)
        or None,
        nu=tuple(known[t.index].v * corrections[1] for t in layout.exact) or None,
        anchors=tuple(map(fitted, layout.compressed, target.anchor.anchors or ())) or None,
    )
    sketch, select, last = target.sketch, target.select, target.blend
    if sketch is not None and sketch.v is not None:
        encode, tensors = sketch.blueprint.encode, sketch.blueprint.tensors
        sketch = sketch._replace(
            m=sketch.m and tuple(encode(t, mean_gradient(t), square=False) for t in tensors),
            v=tuple(encode(t, jnp.sqrt(known[t.index].v), square=True) for t in tensors),
        )
    if select is not None and select.pool is not None:
        handoff = Handoff([], hyper, anchor, factors=prepare_factors(anchor))
        select = _fill_pool(_allocate(select, known, handoff), known, count)
    return Stages(anchor, sketch, select, last)


def _recall(
    source: Any, index: int, corrections: list[jax.Array], hyper: Hyperparameters
) -> _Known:
    def from_adam(mu: jax.Array, nu: jax.Array) -> _Known:
        v = nu.astype(jnp.float32) / corrections[1]
        momentum = mu.astype(jnp.float32) / corrections[0] / hyper.denominator(jnp.sqrt(v))
        everywhere = jnp.ones(v.shape, bool)
        return _Known(v, momentum, everywhere, everywhere, jnp.zeros_like(v))

    if _is_adam(source):
        return from_adam(source.mu[index], source.nu[index])
    anchor, select = source.anchor, source.select
    layout = anchor.blueprint.layout
    tensor = layout.tensors[index]
    if tensor.why_exact:
        position = layout.exact.index(tensor)
        return from_adam(anchor.mu[position], anchor.nu[position])

    v = Handoff([], hyper, anchor, factors=prepare_factors(anchor)).root(tensor) ** 2
    nothing, nowhere = jnp.zeros_like(v), jnp.zeros(v.shape, bool)
    moments = None if select is None else select.moments(tensor)
    if moments is None:
        return _Known(v, nothing, nowhere, nowhere, nothing)
    has_v, has_momentum = moments.v_age > 0, moments.momentum_age > 0
    momentum = jnp.where(has_momentum, moments.momentum, 0.0)
    oscillating = _remembered(select, tensor)
    return _Known(jnp.where(has_v, moments.v, v), momentum, has_v, has_momentum, oscillating)


def _remembered(select: SelectState, tensor: Tensor) -> jax.Array:
    candidates, tiling = select.blueprint.candidates, tensor.tiling
    if select.blueprint.rules.score != "horizon" or tensor not in candidates.free:
        return jnp.zeros(tensor.shape, jnp.float32)
    start = candidates.starts[tensor.index]
    shares = select.probes.remembered[candidates.group_of_block[start : start + tiling.blocks]]
    shape = (*tiling.stripes, tiling.blocks, words.QUARTERS, tiling.span)
    return tiling.from_blocks(pool.spread(shares, shape))


def _allocate(select: SelectState, known: dict[int, _Known], handoff: Handoff) -> SelectState:
    """Seeds the probes from the old moments, and holds a round of promotion on them."""
    candidates, rules = select.blueprint.candidates, select.blueprint.rules
    if not candidates.free:
        return select
    if rules.score == "fixed":
        return selecting.fixed_round(select)
    sampler = Sampler.of(select)
    v = sampler(lambda tensor, view: view(known[tensor.index].v))
    if rules.score == "one_step":
        # Eq. 1 needs fresh gradients, so its first round comes after the switch.
        return select._replace(probes=select.probes._replace(v=v))
    oscillation = v * sampler(lambda tensor, view: view(known[tensor.index].oscillating))
    probes = select.probes._replace(v=v, recent_square=v, oscillation=oscillation)
    return selecting.horizon_round(select._replace(probes=probes), sampler, handoff)


def _fill_pool(select: SelectState, known: dict[int, _Known], count: jax.Array) -> SelectState:
    blueprint, pages = select.blueprint, select.pool
    page_words, ages, peaks = blueprint.layout.page_words, [], []
    for tensor, _ in blueprint.candidates.members:
        window, old, tiling = select.window(tensor), known[tensor.index], tensor.tiling
        assert window is not None
        v, momentum = (pad_last(tiling.to_blocks(x), page_words) for x in (old.v, old.momentum))
        peak = jnp.max(jnp.abs(momentum), axis=(-2, -1))
        pages = pool.write(pages, window.pages[:, 0], words.as_words(v))
        if blueprint.momentum_sizes:
            dither = hashing.hash_grid((tiling.blocks, page_words), tensor.index)
            sizes = blueprint.momentum_sizes
            pages = paging.write_momentum(pages, window, momentum, peak, dither, sizes)
        # A block that lacked a moment starts it young, as after an ordinary promotion.
        others = (*range(len(tiling.stripes)), -2, -1)
        lacked = [tiling.to_blocks(~has).any(axis=others) for has in (old.has_v, old.has_momentum)]
        ages.append(jnp.where(jnp.stack(lacked, axis=1) | (window.held == 0), 0, count))
        peaks.append(peak)
    ledger = select.ledger._replace(age=jnp.concatenate(ages), peak=jnp.concatenate(peaks, -1))
    return select._replace(pool=pages, ledger=ledger)
