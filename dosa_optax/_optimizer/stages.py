"""The four gradient transformations that make up DOSA."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NoReturn

import jax
import optax
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike, DTypeLike

from dosa_optax._core import checks
from dosa_optax._core.sizes import Budget
from dosa_optax._core.trees import Mask, Tree
from dosa_optax._layout import mirror, placement
from dosa_optax._layout.blueprint import Blueprint, Options
from dosa_optax._layout.matrix import KernelAxes
from dosa_optax._layout.sharding import Sharding
from dosa_optax._layout.tensors import Hints, Pins, Tensor
from dosa_optax._moments.anchors import require_anchor
from dosa_optax._moments.scalars import DEFAULT_B2, Hyperparameters, check_hyperparameters
from dosa_optax._moments.state import (
    AnchorBlueprint,
    AnchorState,
    BlendBlueprint,
    BlendState,
    require_momentum,
)
from dosa_optax._optimizer import options
from dosa_optax._optimizer.options import Alpha, Finishing, spelt
from dosa_optax._optimizer.state import (
    Stage,
    advance,
    allocated,
    has_parameters,
    without_parameters,
)
from dosa_optax._optimizer.update import (
    Handoff,
    Settings,
    step_anchor,
    step_blend,
    step_select,
    step_sketch,
)
from dosa_optax._pool.promotion import Promotion, as_promotion
from dosa_optax._pool.state import SelectState, design_pool
from dosa_optax._sketch.blend import ANCHOR_SHARE
from dosa_optax._sketch.state import Sketch, SketchState, Widths, check_widths, design_sketches
from dosa_optax._weights.trees import unpacked_shapes

_ORDER = "factored_anchor", "sketch_moments", "lcb_select", "anchored_blend"
_ADVICE = (
    f"The stages must be adjacent and in the order {', '.join(_ORDER)}; only the middle two may "
    "be left out. Put other transformations before the first or after the last."
)


@dataclasses.dataclass(frozen=True, repr=False)
class UnfinishedDosaUpdate:
    """Refuses to be flattened, so that no foreign transformation works on half an update."""

    handoff: Handoff
    settings: Settings
    treedef: PyTreeDef
    stages: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<the output of {self.stages[-1]}, which only a later DOSA stage reads. {_ADVICE}>"

    def refuse(self, *_: Tree) -> NoReturn:
        raise TypeError(f"Only a later DOSA stage can read {self.stages[-1]}'s output. {_ADVICE}")

    def adding(self, **fields: Tree) -> "UnfinishedDosaUpdate":
        return dataclasses.replace(self, handoff=self.handoff._replace(**fields))


jax.tree_util.register_pytree_node(
    UnfinishedDosaUpdate, UnfinishedDosaUpdate.refuse, UnfinishedDosaUpdate.refuse
)


def factored_anchor(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = DEFAULT_B2,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    *,
    nesterov: bool = False,
    anchor: str = "factored",
    forget_start: bool = False,
    stacked: Mask = None,
    kernel_axes: KernelAxes = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The first stage: keeps the anchor `v0 = row * column / mean` of every large tensor.

    Vectors, matrices of at most 1,024 elements and tensors pinned exact get Adam's `v`. Later
    stages take their decays and epsilons from here.

    Args:
      forget_start: give the newest gradient a weight of at least `t**-0.8`, as Adafactor does.
        The paper does not. `dosa` and `scale_by_dosa` do when they keep momentum.
      b1: as in `dosa`, like the other arguments.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> tx = optax.chain(dosa.factored_anchor(), dosa.anchored_blend())
      >>> grads = {"w": jnp.full((64, 64), -3.0)}
      >>> updates, _ = tx.update(grads, tx.init(grads))
      >>> round(float(updates["w"][0, 0]), 4)
      -1.0
    """
    check_hyperparameters(b1, b2, eps, eps_root)
    require_anchor(anchor)
    checks.require_static("nesterov", nesterov)
    checks.require_static("forget_start", forget_start)
    checks.require_unscheduled({"stacked": stacked}, (b1, b2, eps, eps_root))
    hints, made_with = Hints(stacked, kernel_axes, pins, sharding), spelt(anchor=anchor)

    def design(params: Tree) -> AnchorBlueprint:
        decays = options.known(b1), options.known(b2)
        return AnchorBlueprint(hints.layout(params), anchor, decays, made_with=made_with)

    def update(updates: Tree, state: AnchorState, params: Tree = None) -> tuple[Tree, AnchorState]:
        if isinstance(updates, UnfinishedDosaUpdate):
            raise TypeError(f"factored_anchor received {updates!r}")
        if not has_parameters(updates, state):
            return updates, state
        state.blueprint.require_made_with(made_with)
        layout = state.blueprint.layout
        grads, hyper = layout.gradient_leaves(updates), Hyperparameters.of(b1, b2, eps, eps_root)
        together = placement.shardings_are_known(layout, grads)
        settings = Settings(together, bool(forget_start), bool(nesterov))
        step = functools.partial(step_anchor, settings=settings)
        state, new, (scalars, sizes) = advance(step, state, grads, hyper)
        handoff, treedef = Handoff(grads, scalars, new, sizes), jax.tree.structure(updates)
        return UnfinishedDosaUpdate(handoff, settings, treedef, _ORDER[:1]), state

    return optax.GradientTransformation(_initialiser(design, AnchorState), update)


def sketch_moments(
    budget: str | float = "5%",
    *,
    widths: Widths = None,
    sketch: Sketch | None = None,
    stacked: Mask = None,
    kernel_axes: KernelAxes = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The second stage: keeps CountSketches `S m` and `S v` of every large tensor.

    `anchored_blend` reads the sketch of `v` when it has an `alpha`. The sketch of `m` serves
    only to score candidates; no step is ever taken along it.

    Args:
      budget: this stage's own allowance. The default is the paper's `B = 0.1 n`.
      widths: as in `dosa`, like the other arguments.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> state = dosa.sketch_moments(widths=100).init(jnp.ones((64, 64)))
      >>> state.m.size, state.v.size
      (100, 100)
    """
    allowance, given = Budget.parse(budget), checks.as_options("sketch", sketch, Sketch) or Sketch()
    check_widths(widths, given)
    hints = Hints(stacked, kernel_axes, pins, sharding)
    made_with = spelt(budget=str(allowance)) + options.spelt_sketch(given, widths)

    def design(params: Tree) -> Blueprint | None:
        layout = hints.layout(params)
        size = allowance.bytes_for(layout.parameters)
        return design_sketches(layout, params, size, widths, given, made_with)

    def step(received: UnfinishedDosaUpdate, state: SketchState, _: Tree) -> tuple[Tree, Tree]:
        bare_step = functools.partial(step_sketch, settings=received.settings)
        state, new, _ = advance(bare_step, state, received.handoff)
        return received.adding(sketch=new), state

    return _later_stage("sketch_moments", SketchState, design, step, made_with)


def lcb_select(
    budget: str | float = "10%",
    *,
    radius: str = "empirical",
    promotion: Promotion | bool = True,
    stacked: Mask = None,
    kernel_axes: KernelAxes = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The third stage: promotes `argmax(score - radius)` into a pool reserved at `init`.

    Promotion only edits a page table, so the state's structure never changes. A decision takes
    effect from the next step.

    Args:
      budget: this stage's own allowance: for the pool, its table and the probes.
      radius: as in `dosa`, like the other arguments.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> tx = optax.chain(dosa.factored_anchor(), dosa.lcb_select("10%"), dosa.anchored_blend())
      >>> int(dosa.metrics(tx.init(jnp.ones((256, 256))))["pages"])
      24
    """
    allowance, given = Budget.parse(budget), as_promotion(promotion)
    score, hints = options.score_for(given, radius), Hints(stacked, kernel_axes, pins, sharding)
    made_with = spelt(budget=str(allowance)) + options.spelt_promotion(given, score)

    def design(params: Tree) -> Blueprint | None:
        layout = hints.layout(params)
        size = allowance.bytes_for(layout.parameters)
        return design_pool(layout, params, size, given, score, made_with) if given else None

    def step(received: UnfinishedDosaUpdate, state: SelectState, _: Tree) -> tuple[Tree, Tree]:
        handoff = received.handoff
        if score.reads_sketches and (handoff.sketch is None or handoff.sketch.m is None):
            raise ValueError(
                "`Promotion(directions='sketch')` needs sketches of m and v. Put sketch_moments "
                "before lcb_select, with a budget for them and Sketch(moments='mv')."
            )
        settings = received.settings._replace(
            promotion=(given or Promotion()).of_a_round(),
            sliceable=placement.tiles_are_local(state.blueprint.layout, handoff.grads),
        )
        before = mirror.bare(state)
        state, new, sizes = advance(
            functools.partial(step_select, settings=settings), state, handoff
        )
        return received.adding(sizes=sizes, select=before._replace(pool=new.pool)), state

    return _later_stage("lcb_select", SelectState, design, step, made_with)


def anchored_blend(
    alpha: Alpha = None,
    *,
    momentum: str | None = None,
    mu_dtype: DTypeLike | None = None,
    clipping_threshold: ArrayLike | str | None = "auto",
    floor: ArrayLike = ANCHOR_SHARE,
    orthogonalize: Mask = None,
    multiply_by_parameter_scale: bool = False,
    stacked: Mask = None,
    kernel_axes: KernelAxes = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The last stage: `g / sqrt(v0 + alpha * (decoded - v0))` (Eq. 8), clipped, then averaged.

    Promoted tiles use their own `v` instead, and exact tensors follow Adam.

    Args:
      alpha: as in `dosa`, like the other arguments. Anything but None needs `sketch_moments`
        earlier in the chain.
      momentum: a format, a rank, or None. It takes no `"auto"`, having no budget.
      floor: the blend never falls below this share of the anchor (our extension).

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> tx = optax.chain(dosa.factored_anchor(), dosa.sketch_moments(), dosa.anchored_blend(0.75))
      >>> grads = jnp.ones((64, 64))
      >>> updates, _ = tx.update(grads, tx.init(grads))
      >>> round(float(jnp.mean(updates**2)), 3)
      1.0
    """
    finishing = Finishing(
        alpha, floor, clipping_threshold, orthogonalize, multiply_by_parameter_scale
    )
    require_momentum(momentum, b1=None)
    checks.require_unscheduled({"stacked": stacked, "orthogonalize": orthogonalize}, (floor,))
    dtype, rule = checks.float_dtype_name("mu_dtype", mu_dtype), finishing.rule
    hints = Hints(stacked, kernel_axes, pins, sharding)
    made_with = spelt(alpha=rule and rule.name, momentum=momentum, mu_dtype=dtype)

    def design(params: Tree) -> BlendBlueprint:
        layout = hints.layout(params)
        hidden = finishing.hidden(layout, jax.tree.structure(params))
        parts = momentum, dtype, rule if layout.sketchable else None, hidden.indices
        return BlendBlueprint(layout, *parts, made_with=made_with)

    def step(received: UnfinishedDosaUpdate, state: BlendState, params: Tree) -> tuple[Tree, Tree]:
        if alpha is not None and "sketch_moments" not in received.stages:
            raise ValueError("`alpha` blends in a sketch: put sketch_moments earlier in the chain.")
        handoff, layout, treedef = received.handoff, state.blueprint.layout, received.treedef
        finish = finishing.inputs(layout, params, handoff.scalars.step - 1)
        settings = received.settings._replace(hidden=finishing.hidden(layout, treedef))
        bare_step = functools.partial(step_blend, settings=settings)
        state, _, leaves = advance(bare_step, state, handoff, finish, like=handoff.grads)
        return treedef.unflatten(map(Tensor.as_given, layout.tensors, leaves)), state

    return _later_stage("anchored_blend", BlendState, design, step, made_with)


def _initialiser(
    design: Callable[[Tree], Blueprint | None], kind: type[Stage]
) -> optax.TransformInitFn:
    def init(params: Tree) -> Tree:
        if not jax.tree.leaves(params):
            return without_parameters(kind, params)
        return allocated(design(unpacked_shapes(params)), params)

    return init


def _later_stage(
    name: str,
    kind: type[Stage],
    design: Callable[[Tree], Blueprint | None],
    step: Callable[[UnfinishedDosaUpdate, Tree, Tree], tuple[Tree, Tree]],
    made_with: Options,
) -> optax.GradientTransformation:
    """Checks what the stage before it hands over. With no state, it passes that on."""

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        if not isinstance(updates, UnfinishedDosaUpdate):
            if not jax.tree.leaves(updates):
                # Masks have left this optimizer no parameters.
                return updates, state
            raise TypeError(
                f"{name} did not receive the output of an earlier DOSA stage. {_ADVICE}"
            )
        if _ORDER.index(updates.stages[-1]) >= _ORDER.index(name):
            raise TypeError(f"{name} follows {updates.stages[-1]}. {_ADVICE}")
        updates = dataclasses.replace(updates, stages=(*updates.stages, name))
        if not mirror.is_stage(state):
            return updates, state
        if state.blueprint.layout != updates.handoff.anchor.blueprint.layout:
            raise ValueError(
                f"{name} and factored_anchor see different tensors. Give every stage the same "
                "`stacked`, `kernel_axes`, `pins` and `sharding`."
            )
        state.blueprint.require_made_with(made_with)
        return step(updates, state, params)

    return optax.GradientTransformation(_initialiser(design, kind), update)
