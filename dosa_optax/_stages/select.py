"""Stage 3: promotion by lower confidence bound, and the moments that were promoted."""

import dataclasses
import functools

import jax
import optax
from jax.typing import ArrayLike

from dosa_optax import _checks
from dosa_optax._options import KernelAxes, Mask, Pins, Promotion, Sharding, as_promotion
from dosa_optax._pool.design import SelectBlueprint, SelectState, design_pool
from dosa_optax._pool.pages import Pool
from dosa_optax._pool.paging import Paging, Table
from dosa_optax._pool.rules import Rules
from dosa_optax._pool.sampling import sample
from dosa_optax._pool.update import PoolUpdate
from dosa_optax._stages import plumbing
from dosa_optax._stages.handoff import Handoff, Paged
from dosa_optax._state import placement
from dosa_optax._state.budget import Budget, spell_bytes
from dosa_optax._state.layout import Hints
from dosa_optax._step import xla
from dosa_optax._step.direction import Direction
from dosa_optax._step.layers import Layer, Operands, Tree, per_tensor
from dosa_optax._step.scalars import Scalars


def lcb_select(
    budget: str | float = "10%",
    *,
    radius: str = "empirical",
    promotion: Promotion | bool | None = None,
    momentum: str | None = None,
    clipping_threshold: ArrayLike | str | None = "auto",
    stacked: Mask = None,
    kernel_axes: KernelAxes = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The third stage: promotes `argmax(score - radius)` into a pool reserved at `init`.

    Promotion only edits a page table, so the state's structure never changes. A decision takes
    effect from the next step.

    Args:
      budget: this stage's own allowance: for the pool, its table, the probes, and the moments
        that `pins` gives to compressed tensors.
      momentum: the dense format that `anchored_blend` keeps, on which the pool improves.
      clipping_threshold: as given to `anchored_blend`. Pooled momentum averages clipped steps.
      radius: as in `scale_by_dosa`, like the other arguments.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> tx = optax.chain(dosa.factored_anchor(), dosa.lcb_select("25%"), dosa.anchored_blend())
      >>> int(dosa.metrics(tx.init(jnp.ones((256, 256))))["pages"])
      118
    """
    options = as_promotion(promotion)
    allowance, rules = Budget.parse(budget), Rules.resolve(options, radius)
    _checks.require_momentum(momentum)
    thresholds = _checks.clipping_thresholds(clipping_threshold)
    hints = Hints(stacked, pins, sharding, kernel_axes)

    def design(params: Tree) -> SelectBlueprint:
        layout = hints.layout(params)
        size = allowance.bytes_for(layout.parameters)
        if layout.pinned_bytes > size:
            raise ValueError(
                f"`pins` need {spell_bytes(layout.pinned_bytes)} of lcb_select, but its `budget` "
                f"is {spell_bytes(size)}. Pin less or raise the budget."
            )
        return design_pool(layout, params, size, rules, options, momentum)

    def update(updates: Tree, state: SelectState, params: Tree = None) -> tuple[Tree, SelectState]:
        if plumbing.is_empty(updates):
            return updates, state
        received = plumbing.receive("lcb_select", updates, state)
        handoff, blueprint, layout = received.handoff, state.blueprint, state.blueprint.layout
        size = allowance.bytes_for(layout.parameters)
        plumbing.require_made_with(
            budget=(spell_bytes(blueprint.allowance), spell_bytes(size)),
            promotion=(blueprint.scoring, rules.scoring),
            momentum=(blueprint.momentum, momentum),
        )
        sliceable = placement.tiles_are_local(layout, handoff.grads)
        step = functools.partial(
            _step, rules=rules, nesterov=received.nesterov, sliceable=sliceable
        )
        handoff = handoff._replace(scalars=handoff.scalars.clipped_at(thresholds))
        state, new, (energies, paged) = plumbing.advance(step, state, handoff, like=lambda _: None)
        directions = handoff.directions | {
            k: dataclasses.replace(handoff.directions[k], **fields)
            for k, fields in energies.items()
        }
        paged = paged and dataclasses.replace(paged, pool=Pool(new.pool, new.ledger.peak))
        return dataclasses.replace(
            received,
            handoff=handoff._replace(directions=directions, paged=paged),
            last_stage="lcb_select",
            pool_momentum=momentum,
        ), state

    return optax.GradientTransformation(plumbing.initialiser(design, SelectState), update)


@functools.partial(jax.jit, static_argnames=("rules", "nesterov", "sliceable"), inline=True)
def _step(
    state: SelectState, handoff: Handoff, rules: Rules, nesterov: bool, sliceable: bool
) -> tuple[SelectState, Tree]:
    """Also returns each direction's new energies, and how to read the pool."""
    if state.pool is None:
        return state, ({}, None)
    update = PoolUpdate.begin(state, rules, handoff.scalars, nesterov, sliceable)
    pool, energies, probes = update.pool, {}, []
    for tensor, _, tiling in state.blueprint.candidates.members:
        k, paging = tensor.index, update.pagings[tensor.index]
        energies[k], sampled, pool = per_tensor(
            functools.partial(_of_tensor, paging),
            Operands(handoff.directions[k], (handoff.scalars, update.tables[k]), pool),
            tensor.why_whole or update.why_whole(k),
        )
        if rules.directions == "sketch":
            if handoff.sketch is None or not handoff.sketch.m:
                raise ValueError(
                    "`Promotion(directions='sketch')` needs sketches of m and v. Put "
                    "sketch_moments before lcb_select, with a budget for them and "
                    "Sketch(moments='mv')."
                )
            decoded = tuple(handoff.sketch.of(tensor, moment).decode() for moment in "mv")
            seeds = paging.seed, update.tables[k].first_tile
            sampled += sample(tensor.shape, tiling.layers, paging.probes, seeds, decoded)
        probes.append(sampled)
    paged = Paged(None, update.tables, tuple(update.pagings.items()))  # type: ignore[arg-type]
    return update.end(pool, probes), (energies, paged)


@functools.partial(jax.jit, static_argnums=0)
def _of_tensor(
    paging: Paging, layer: Layer, direction: Direction, shared: tuple[Scalars, Table], pool: Pool
) -> Tree:
    direction, probes, pool = paging.advance(layer, direction, *shared, pool)
    energies = {name: getattr(direction, name) for name in ("energy", "mean_square", "from_pool")}
    # Whoever overwrites the gradient waits for these, and so for the probes too.
    return *xla.finished((energies, probes), shared[0].step), pool
