"""Moving a run from AdamW or Adafactor to DOSA, or to another budget (our extension)."""

import functools
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dosa_optax._checks import require_decay
from dosa_optax._pool import identify
from dosa_optax._pool.design import SelectState
from dosa_optax._pool.rules import Rules
from dosa_optax._pool.sampling import sample_all
from dosa_optax._saved import sources, transfer
from dosa_optax._saved.transfer import Known
from dosa_optax._state import mirror, placement
from dosa_optax._state.anchors import AnchorState
from dosa_optax._state.trees import spell
from dosa_optax._states import Stages, check_state, is_stage
from dosa_optax._step.numerics import Hyperparameters
from dosa_optax._step.scalars import hyperparameters

_USUAL = 0.9, 0.999


def convert(
    state: Any,
    optimizer: optax.GradientTransformation,
    params: Any,
    *,
    b1: ArrayLike | None = None,
    b2: ArrayLike | None = None,
    eps: ArrayLike = 1e-8,
) -> Any:
    """Turns the state of AdamW, Adafactor or DOSA at any budget into a state for `optimizer`.

    Anchors, sketches and dense momentum are fitted to the old moments. The pool goes to those with
    the best long-horizon bounds, and starts from their old values. Schedules keep their counts.
    A tensor may have grown at the end of its axes, as an embedding does with new tokens.

    Both states exist while this runs. To keep that off a full accelerator, restore the old
    state on the host, and convert it under `jax.default_device(jax.devices("cpu")[0])`.

    Args:
      state: the old state. It is left as it is.
      optimizer: the new optimizer. Around DOSA it must have the old one's wrappers and schedules.
      params: the parameters.
      b1: the old optimizer's value, like `b2` and `eps`. AdamW's state does not record them, so
        give any that were not Optax's defaults.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> params = {"w": jnp.ones((256, 256))}
      >>> adamw = optax.adamw(1e-3)
      >>> _, state = adamw.update(params, adamw.init(params), params)
      >>> state = dosa.convert(state, dosa.dosa(1e-3, budget="25%"), params)
      >>> float(dosa.metrics(state)["momentum_share"])
      1.0
    """
    for name, decay in (("b1", b1), ("b2", b2)):
        if decay is not None:
            require_decay(name, decay)
    fresh = optimizer.init(params)
    (sources, kept), (targets, others) = _split(state), _split(fresh)
    if not any(isinstance(target, Stages) for target in targets):
        raise ValueError("`optimizer` must contain DOSA. For plain AdamW, use budget='100%'.")
    if len(sources) != len(targets):
        raise ValueError(
            f"`state` holds {len(sources)} Adam or DOSA states, but `optimizer` needs "
            f"{len(targets)}. Wrap the new optimizer as the old one was wrapped."
        )
    _check_wrappers(kept, others)

    converted: list[Any] = []
    for source, target in zip(sources, targets, strict=True):
        if not isinstance(target, Stages):
            # A part of the model that stays with Optax's optimizer.
            _check_wrappers(*(_by_field(each) for each in (source, target)))
            converted.append(source)
            continue
        _check_tensors(source, target)
        decays = target.anchor.blueprint.decays
        old, new = _old_decays(source, (b1, b2), decays), zip(decays, (b1, b2), _USUAL, strict=True)
        hypers = [hyperparameters(x, y, eps, 0.0) for x, y in (old, map(_first_known, new))]
        move = functools.partial(_moved, rules=target.select and target.select.blueprint.rules)
        stages = placement.call_on_any_mesh(move, source, target, *hypers, like=target)
        converted += [
            placement.keep_sharded(stage, params) for stage in stages if stage is not None
        ]
    stages_left, kept_left = iter(converted), (leaf for _, leaf in kept)

    def filled(node: Any) -> Any:
        if is_stage(node):
            return mirror.shaped_like(next(stages_left), node)
        return jax.tree.map(jnp.copy, next(stages_left if _holds_moments(node) else kept_left))

    return jax.tree.map(filled, fresh, is_leaf=_holds_moments)


def _holds_moments(node: Any) -> bool:
    return is_stage(node) or isinstance(node, sources.OPTAX_STATES)


def _split(state: Any) -> tuple[list[Any], list[tuple[str, Any]]]:
    """The moment states, and every other leaf with the names of the fields that lead to it."""
    optimizers: list[Any] = []
    others = []
    for path, node in jax.tree.leaves_with_path(state, is_leaf=_holds_moments):
        if isinstance(node, sources.OPTAX_STATES):
            optimizers.append(node)
        elif isinstance(node, AnchorState):
            optimizers.append(Stages(None).with_stage(node))
        elif is_stage(node):
            optimizers[-1] = optimizers[-1].with_stage(node)
        else:
            others.append((_fields(path), node))
    return optimizers, others


def _fields(path: tuple[Any, ...]) -> str:
    """Positions are left out, because stateless links shift them."""
    return "/".join(spell(tuple(k for k in path if not isinstance(k, jax.tree_util.SequenceKey))))


def _by_field(state: Any) -> list[tuple[str, Any]]:
    return [(_fields(path), leaf) for path, leaf in jax.tree.leaves_with_path(state)]


def _check_wrappers(old: list[tuple[str, Any]], new: list[tuple[str, Any]]) -> None:
    outlines = ([f"{name} {jnp.shape(leaf)}" for name, leaf in each] for each in (old, new))
    for was, now in itertools.zip_longest(*outlines, fillvalue="nothing"):
        if was != now:
            raise ValueError(
                f"Apart from DOSA, `state` has {was} where `optimizer` has {now}. Build the new "
                "optimizer with the old one's wrappers, and with a schedule exactly if the old one "
                "had one."
            )


def _check_tensors(source: Any, target: Stages) -> None:
    if isinstance(source, Stages) and not isinstance(source.anchor.header, jax.core.Tracer):
        check_state(source)
    old, new = sources.outlines(source), sources.outlines(target)
    for was, now in itertools.zip_longest(old, new, fillvalue=sources.Outline("nothing", None)):
        shapes = was.shape or now.shape or (), now.shape or ()
        fits = len(shapes[0]) == len(shapes[1]) and all(map(operator.le, *shapes))
        if was.name != now.name or not fits:
            raise ValueError(
                f"`state` was made for parameters of other shapes or names: it has {was} where "
                f"`params` has {now}. Tensors may grow, but not shrink or change their names."
            )


def _old_decays(source: Any, given: tuple[Any, Any], new: tuple[Any, Any]) -> list[Any]:
    """Adam's moments cannot be read without them while their bias correction still counts."""
    recorded = source.anchor.blueprint.decays if isinstance(source, Stages) else (None, None)
    count, decays = sources.count_of(source), []
    for name, *known, usual, ours in zip(("b1", "b2"), given, recorded, _USUAL, new, strict=True):
        decays.append(_first_known((*known, usual)))
        guessed = isinstance(source, optax.ScaleByAdamState) and known[0] is None
        differs = guessed and ours is not None and abs(ours - usual) > 1e-6
        if differs and (
            isinstance(count, jax.core.Tracer) or max(ours, usual) ** int(count) > 0.01
        ):
            raise ValueError(
                f"`optimizer` has {name}={ours:g}, and `state` does not say what AdamW had. Pass "
                f"that to `convert` as `{name}=`."
            )
    return decays


def _first_known(values: tuple[Any, ...]) -> Any:
    return next(value for value in values if value is not None)


@functools.partial(jax.jit, static_argnames="rules")
def _moved(
    source: Any, target: Stages, old: Hyperparameters, new: Hyperparameters, rules: Rules
) -> Stages:
    anchor, sketch, select, last = target
    count, known = (
        sources.count_of(source),
        sources.recall(source, anchor.blueprint.layout.tensors, old),
    )
    anchor = transfer.fit_anchors(anchor, known, count, new)
    if select is not None and select.pool is not None:
        select = transfer.fill_pool(_allocate(select, rules, anchor, known, new), known)
    return Stages(
        anchor,
        sketch and transfer.fit_sketches(sketch, known, new),
        select,
        last and transfer.fit_momentum(last, known, count, new),
    )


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
    arrays = {t.index: (known[t.index], sources.root(anchor, t)) for t, _, _ in candidates.members}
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
