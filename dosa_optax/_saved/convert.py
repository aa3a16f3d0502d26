"""Moving a run from AdamW or Adafactor to DOSA, or to another budget (our extension)."""

import itertools
import operator

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from dosa_optax._core.checks import require_decay
from dosa_optax._core.trees import Tree, spell
from dosa_optax._layout import mirror, placement
from dosa_optax._layout.mirror import is_stage
from dosa_optax._moments.scalars import Hyperparameters
from dosa_optax._moments.state import BlendState
from dosa_optax._optimizer.state import Stages, check_state, find
from dosa_optax._saved import fitting, sources
from dosa_optax._saved.sources import Source

# Leaves, each with the names of the fields that lead to it.
Fields = list[tuple[str, jax.Array]]
Decay = ArrayLike | None

_USUAL = 0.9, 0.999


def convert(
    state: Tree,
    optimizer: optax.GradientTransformation,
    params: Tree,
    *,
    b1: ArrayLike | None = None,
    b2: ArrayLike | None = None,
    eps: ArrayLike = 1e-8,
) -> Tree:
    """Turns the state of AdamW, Adafactor or DOSA at any budget into a state for `optimizer`.

    Anchors, sketches and momentum are fitted to the old moments. The pool goes to those with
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
    (olds, kept), (targets, others) = _split(state), _split(fresh)
    if not any(isinstance(target, Stages) for target in targets):
        raise ValueError("`optimizer` must contain DOSA. For plain AdamW, use budget='100%'.")
    if len(olds) != len(targets):
        raise ValueError(
            f"`state` holds {len(olds)} Adam or DOSA states, but `optimizer` needs "
            f"{len(targets)}. Wrap the new optimizer as the old one was wrapped."
        )
    _check_wrappers(kept, others)

    converted: list[Tree] = []
    for source, target in zip(olds, targets, strict=True):
        if not isinstance(target, Stages):
            # A part of the model that stays with Optax's optimizer.
            _check_wrappers(*(_by_field(each) for each in (source, target)))
            converted.append(source)
            continue
        _check_tensors(source, target)
        decays = target.anchor.blueprint.decays
        old, new = _old_decays(source, (b1, b2), decays), zip(decays, (b1, b2), _USUAL, strict=True)
        hypers = [Hyperparameters.of(x, y, eps) for x, y in (old, map(_first_known, new))]
        stages = placement.call_on_any_mesh(_moved, source, target, *hypers, like=target)
        converted += [
            placement.keep_sharded(stage, params) for stage in stages if stage is not None
        ]
    stages_left, kept_left = iter(converted), (leaf for _, leaf in kept)

    def filled(node: Tree) -> Tree:
        if is_stage(node):
            return mirror.shaped_like(next(stages_left), node)
        return jax.tree.map(jnp.copy, next(stages_left if _holds_moments(node) else kept_left))

    return jax.tree.map(filled, fresh, is_leaf=_holds_moments)


def _holds_moments(node: Tree) -> bool:
    return is_stage(node) or isinstance(node, sources.OPTAX_STATES)


def _split(state: Tree) -> tuple[list[Source], Fields]:
    """The moment states, and every other leaf."""
    nodes = jax.tree.leaves_with_path(state, is_leaf=_holds_moments)
    ours = iter(find(state) if any(is_stage(node) for _, node in nodes) else ())
    ends = (node for _, node in nodes if isinstance(node, (*sources.OPTAX_STATES, BlendState)))
    optimizers = [next(ours) if is_stage(node) else node for node in ends if _holds_moments(node)]
    return optimizers, [(_fields(path), node) for path, node in nodes if not _holds_moments(node)]


def _fields(path: jax.tree_util.KeyPath) -> str:
    """Positions are left out, because stateless links shift them."""
    return "/".join(spell(tuple(k for k in path if not isinstance(k, jax.tree_util.SequenceKey))))


def _by_field(state: Tree) -> Fields:
    return [(_fields(path), leaf) for path, leaf in jax.tree.leaves_with_path(state)]


def _check_wrappers(old: Fields, new: Fields) -> None:
    outlines = ([f"{name} {jnp.shape(leaf)}" for name, leaf in each] for each in (old, new))
    for was, now in itertools.zip_longest(*outlines, fillvalue="nothing"):
        if was != now:
            raise ValueError(
                f"Apart from DOSA, `state` has {was} where `optimizer` has {now}. Build the new "
                "optimizer with the old one's wrappers, and with a schedule exactly if the old one "
                "had one."
            )


def _check_tensors(source: Source, target: Stages) -> None:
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


def _old_decays(
    source: Source, given: tuple[Decay, ...], new: tuple[float | None, ...]
) -> list[ArrayLike]:
    """Adam's moments cannot be read without them while their bias correction still counts."""
    recorded = source.anchor.blueprint.decays if isinstance(source, Stages) else (None, None)
    count, decays = sources.count_of(source), []
    for name, *known, usual, ours in zip(("b1", "b2"), given, recorded, _USUAL, new, strict=True):
        decays.append(_first_known((*known, usual)))
        guessed = isinstance(source, optax.ScaleByAdamState) and known[0] is None
        if not guessed or ours is None or abs(ours - usual) <= 1e-6:
            continue
        if isinstance(count, jax.core.Tracer) or max(ours, usual) ** int(count) > 0.01:
            raise ValueError(
                f"`optimizer` has {name}={ours:g}, and `state` does not say what AdamW had. Pass "
                f"that to `convert` as `{name}=`."
            )
    return decays


def _first_known(values: tuple[Decay, ...]) -> ArrayLike:
    return next(value for value in values if value is not None)


@jax.jit
def _moved(source: Source, target: Stages, old: Hyperparameters, new: Hyperparameters) -> Stages:
    anchor, sketch, select, last = target
    count = sources.count_of(source)
    known = sources.recall(source, anchor.blueprint.layout.tensors, old)
    anchor = fitting.fit_anchors(anchor, known, count, new)
    if sketch:
        sketch = fitting.fit_sketches(sketch, known, new)
    if select:
        select = fitting.fill_pool(fitting.allocate_pool(select, anchor, known, new), known)
    return Stages(anchor, sketch, select, fitting.fit_momentum(last, known, count, new))
