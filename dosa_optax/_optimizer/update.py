"""One update of a whole model, on bare states: stage by stage, or all stages in one sweep."""

import functools
from typing import NamedTuple

import jax

from dosa_optax._core import xla
from dosa_optax._layout.hidden import Hidden
from dosa_optax._moments.direction import Direction, Sizes
from dosa_optax._moments.scalars import Hyperparameters, Scalars, Thresholds
from dosa_optax._moments.state import AnchorState, BlendState
from dosa_optax._moments.sweep import Jobs, sweep
from dosa_optax._moments.update import Exact
from dosa_optax._optimizer.state import Stages
from dosa_optax._paper.alpha_rules import Evidence, Rule
from dosa_optax._pool.promotion import Promotion
from dosa_optax._pool.state import SelectState
from dosa_optax._pool.update import after_step, pool_jobs, promoted_masks
from dosa_optax._sketch.blend import blend_jobs
from dosa_optax._sketch.state import SketchState

_jitted = functools.partial(jax.jit, static_argnames="settings", inline=True)


class Settings(NamedTuple):
    """The options of an update that are static. Each stage reads its own.

    Attributes:
      together: whether equal tensors are known to be sharded alike, and may be stacked.
      sliceable: whether a tile's slice is known to be local to each device.
    """

    together: bool
    forget_start: bool = False
    nesterov: bool = False
    promotion: Promotion = Promotion()
    sliceable: bool = True
    hidden: Hidden = Hidden(frozenset())


class Finish(NamedTuple):
    """The last stage's inputs. `params` has those that scale their updates."""

    thresholds: Thresholds
    params: list[jax.Array | None]
    alpha: jax.Array | None
    floor: jax.Array


class Handoff(NamedTuple):
    """What a stage hands the next: gradients and compact state, never a dense estimate.

    `select` has the pool after this step, and the ledger from before its decision.
    """

    grads: list[jax.Array]
    scalars: Scalars
    anchor: AnchorState
    sizes: dict[int, Sizes]
    sketch: SketchState | None = None
    select: SelectState | None = None

    def directions(self) -> dict[int, Direction]:
        tensors, estimate = self.anchor.blueprint.layout.tensors, self.anchor.estimate
        return {k: Direction(self.grads[k], estimate(tensors[k]), x) for k, x in self.sizes.items()}


@_jitted
def step_all(
    stages: Stages,
    grads: list[jax.Array],
    hyper: Hyperparameters,
    finish: Finish,
    settings: Settings,
) -> tuple[Stages, list[jax.Array]]:
    """Each tensor goes through every stage at once, so that none waits for another's gradient."""
    if stages.sketch:
        # A rule for the blend looks at all the sketches before any tensor may step.
        return _stage_by_stage(stages, grads, hyper, finish, settings)
    anchor, _, select, last = stages
    scalars = anchor.next_scalars(hyper, settings.forget_start).clipped_at(finish.thresholds)
    of_pool = pool_jobs(select, scalars, settings.sliceable) if select else ()
    jobs = anchor.jobs(), *of_pool, last.jobs(settings.nesterov, settings.hidden, finish.params)
    updates, kept, pool = sweep(
        anchor.blueprint.layout,
        dict(enumerate(grads)),
        jobs,
        scalars,
        select.pool if select else None,
        together=settings.together,
    )
    if select:
        select = after_step(select, settings.promotion, scalars, pool, kept[1])
    anchor, last = anchor.advanced(scalars.step, kept[0]), last.with_stored(kept[-1])
    return Stages(anchor, None, select, last), list(updates.values())


@_jitted
def step_anchor(
    state: AnchorState, grads: list[jax.Array], hyper: Hyperparameters, settings: Settings
) -> tuple[AnchorState, tuple[Scalars, dict[int, Sizes]]]:
    layout, scalars = state.blueprint.layout, state.next_scalars(hyper, settings.forget_start)
    flows, (kept,), _ = sweep(
        layout, dict(enumerate(grads)), [state.jobs()], scalars, together=settings.together
    )
    sizes = {tensor.index: flows[tensor.index].sizes for tensor in layout.compressed}
    return state.advanced(scalars.step, kept), (scalars, sizes)


@_jitted
def step_sketch(
    state: SketchState, handoff: Handoff, settings: Settings
) -> tuple[SketchState, None]:
    layout, flows = state.blueprint.layout, dict(enumerate(handoff.grads))
    swept = sweep(layout, flows, [state.jobs()], handoff.scalars, together=settings.together)
    return state.with_buckets(swept.kept[0]), None


@_jitted
def step_select(
    state: SelectState, handoff: Handoff, settings: Settings
) -> tuple[SelectState, dict[int, Sizes]]:
    blueprint, scalars, sketch = state.blueprint, handoff.scalars, handoff.sketch
    jobs, _ = pool_jobs(state, scalars, settings.sliceable)
    directions, (samples,), pool = sweep(
        blueprint.layout,
        handoff.directions(),
        [jobs],
        scalars,
        state.pool,
        together=settings.together,
    )
    # A blend reads the pool and then overwrites the gradients, so the probes must have been taken.
    samples, pool = xla.finished((samples, pool), scalars.step)
    decoded: tuple[jax.Array, ...] = ()
    if sketch and blueprint.score.reads_sketches:
        moments = ({k: sketch.decoded(k, moment) for k in jobs} for moment in "mv")
        decoded = tuple(map(blueprint.candidates.sample, moments))
    state = after_step(state, settings.promotion, scalars, pool, samples, decoded)
    return state, {k: direction.sizes for k, direction in directions.items()}


@_jitted
def step_blend(
    state: BlendState, handoff: Handoff, finish: Finish, settings: Settings
) -> tuple[BlendState, list[jax.Array]]:
    grads, scalars, anchor, _, sketch, select = handoff
    layout, rule, directions = state.blueprint.layout, state.blueprint.rule, handoff.directions()
    alpha, scalars = finish.alpha, scalars.clipped_at(finish.thresholds)
    if sketch and isinstance(rule, Rule):
        evidence = Evidence(directions, promoted_masks(select) if select else {}, sketch, scalars)
        state = state._replace(rule=rule.advance(state.rule, evidence, finish.floor))
        alpha = state.rule.alpha

    blend: Jobs = {}
    measure: Jobs = {}
    if sketch and alpha is not None:
        blend, measure = blend_jobs(sketch, alpha, finish.floor)
    read = pool_jobs(select, scalars, settings.sliceable)[1] if select else {}
    exact = {t.index: Exact(grads[t.index], anchor.nu[t.index]) for t in layout.exact}
    updates, kept, _ = sweep(
        layout,
        dict(enumerate(grads)) | directions | exact,
        [blend, read, measure, state.jobs(settings.nesterov, settings.hidden, finish.params)],
        scalars,
        select.pool if select else None,
        together=settings.together,
    )
    return state.with_stored(kept[-1]), list(updates.values())


def _stage_by_stage(
    stages: Stages,
    grads: list[jax.Array],
    hyper: Hyperparameters,
    finish: Finish,
    settings: Settings,
) -> tuple[Stages, list[jax.Array]]:
    anchor, (scalars, sizes) = step_anchor(stages.anchor, grads, hyper, settings)
    handoff, select = Handoff(grads, scalars, anchor, sizes), stages.select
    sketch, _ = step_sketch(stages.sketch, handoff, settings)
    handoff = handoff._replace(sketch=sketch)
    if select:
        before, (select, sizes) = select, step_select(select, handoff, settings)
        handoff = handoff._replace(sizes=sizes, select=before._replace(pool=select.pool))
    last, updates = step_blend(stages.blend, handoff, finish, settings)
    return Stages(anchor, sketch, select, last), updates
