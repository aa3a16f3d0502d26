"""Moving a run from AdamW to DOSA, or to another budget (our extension)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dosa_optax import _transfer
from dosa_optax._checks import require_decay
from dosa_optax._maths.numerics import Hyperparameters
from dosa_optax._promotion import identify
from dosa_optax._promotion.design import SelectState
from dosa_optax._promotion.rules import Rules
from dosa_optax._promotion.sampling import sample_all
from dosa_optax._stages.anchor import AnchorState, hyperparameters
from dosa_optax._states import Stages, check_state, is_stage
from dosa_optax._storage import mirror, placement
from dosa_optax._storage.layout import Tensor
from dosa_optax._transfer import Known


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

    Anchors, sketches and dense momentum are fitted to the old moments. The pool goes to those with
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
        move = functools.partial(_moved, rules=target.select and target.select.blueprint.rules)
        stages = placement.call_on_any_mesh(move, source, target, hyper, like=target)
        converted += [
            placement.keep_sharded(stage, params) for stage in stages if stage is not None
        ]
    stages_left, kept_left = iter(converted), iter(kept)
    new = [
        mirror.shaped_like(next(stages_left), n) if is_stage(n) else jnp.copy(next(kept_left))
        for n in nodes
    ]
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
        shapes = [tensor.own_shape for tensor in source.anchor.blueprint.layout.tensors]
        if not isinstance(source.anchor.header, jax.core.Tracer):
            check_state(source)
    if shapes != [tensor.own_shape for tensor in target.anchor.blueprint.layout.tensors]:
        raise ValueError("`state` was made for parameters of other shapes than `params`.")


@functools.partial(jax.jit, static_argnames="rules")
def _moved(source: Any, target: Stages, hyper: Hyperparameters, rules: Rules) -> Stages:
    count = source.count if _is_adam(source) else source.anchor.count
    tensors = target.anchor.blueprint.layout.tensors
    known = {k: jax.tree.map(tensors[k].layers_first, x) for k, x in _recall(source, hyper).items()}
    anchor, sketch, select, last = target
    anchor = _transfer.fit_anchors(anchor, known, count, hyper)
    if select is not None and select.pool is not None:
        select = _transfer.fill_pool(_allocate(select, rules, anchor, known, hyper), known)
    return Stages(
        anchor,
        sketch and _transfer.fit_sketches(sketch, known, hyper),
        select,
        last and _transfer.fit_momentum(last, known, count, hyper),
    )


def _recall(source: Any, hyper: Hyperparameters) -> dict[int, Known]:
    """In the parameters' own axes."""
    if _is_adam(source):
        pairs = enumerate(zip(source.mu, source.nu, strict=True))
        return {k: Known.from_adam(mu, nu, source.count, hyper) for k, (mu, nu) in pairs}
    tensors, known = source.anchor.blueprint.layout.tensors, _recall_stages(source, hyper)
    return {k: jax.tree.map(tensors[k].in_own_axes, x) for k, x in known.items()}


def _recall_stages(source: Stages, hyper: Hyperparameters) -> dict[int, Known]:
    anchor, _, select, last = source
    layout, count = anchor.blueprint.layout, anchor.count

    def dense(tensor: Tensor) -> Known:
        if tensor.why_exact:
            return Known.from_adam(last.mu[tensor.index], anchor.nu[tensor.index], count, hyper)
        v = jnp.broadcast_to(_root(anchor, tensor) ** 2, tensor.shape)
        kept, age = last.blueprint.dense.get(tensor.index), jnp.full(v.shape, count)
        momentum = kept.read(last.stored(tensor)) if kept else jnp.zeros_like(v)
        ages = age * ("v" in tensor.pins), age * (kept is not None)
        return Known(v, momentum, *ages, jnp.zeros_like(v))

    known = {tensor.index: dense(tensor) for tensor in layout.tensors if tensor.size}
    if select is None or select.pool is None:
        return known
    if select.blueprint.scoring.score == "horizon":
        candidates = select.blueprint.candidates
        shares = select.probes.remembered[candidates.group_of_layer]
        per_tile, edges = jnp.repeat(shares, candidates.layer_tiles), candidates.first_tiles
        for (tensor, _, tiling), start, end in zip(
            candidates.members, edges, edges[1:], strict=False
        ):
            known[tensor.index] = known[tensor.index]._replace(
                oscillating=tiling.spread(per_tile[start:end])
            )
    return _transfer.read_pool(select, known)


def _root(anchor: AnchorState, tensor: Tensor) -> jax.Array:
    kind = anchor.blueprint.kind(tensor)
    return kind.root(kind.prepare(tensor.matrix, anchor.arrays(tensor)))


def _allocate(
    select: SelectState,
    rules: Rules,
    anchor: AnchorState,
    known: dict[int, Known],
    hyper: Hyperparameters,
) -> SelectState:
    """Seeds the probes from the old moments, and holds a round of promotion on them."""
    candidates = select.blueprint.candidates
    if rules.score == "fixed":
        return identify.fixed_round(select, rules)
    arrays = {t.index: (known[t.index], _root(anchor, t)) for t, _, _ in candidates.members}
    old, root = sample_all(candidates, rules.seed, arrays)
    probes = select.probes._replace(v=old.v)
    # Eq. 1 needs fresh gradients, so its first round comes after the switch.
    if rules.score == "horizon":
        probes = probes._replace(recent_square=old.v, oscillation=old.v * old.oscillating)
        select = select._replace(probes=probes, observed=anchor.count)
        select = identify.horizon_round(select, rules, root, hyper)
        probes = select.probes
    # Where the old state had only an anchor, the probes must learn `v` afresh.
    return select._replace(probes=probes, observed=jnp.min(old.v_age))
