"""The pool's share of one update: jobs for the loop over tensors, and the decision after it."""

import dataclasses

import jax
import jax.numpy as jnp

from dosa_optax._layout import placement
from dosa_optax._moments.scalars import Scalars
from dosa_optax._moments.sweep import Job, Jobs
from dosa_optax._pool.pages import Ledger
from dosa_optax._pool.paging import AdvancePages, ReadPages, Table
from dosa_optax._pool.promotion import Promotion
from dosa_optax._pool.scores import Seen
from dosa_optax._pool.state import SelectState

_LONGEST_COUNT = 2**31 - 1


def pool_jobs(state: SelectState, scalars: Scalars, sliceable: bool) -> tuple[Jobs, Jobs]:
    """Those that step the promoted `v`, and those that read them."""
    blueprint, ledger = state.blueprint, state.ledger
    candidates = blueprint.candidates
    # A promoted `v` counts the anchor as one sample, and averages evenly until `b2` takes over.
    weights = jnp.maximum(1 - scalars.longest_v_decay, 1 / (ledger.age.astype(jnp.float32) + 2))
    weights = jnp.where(ledger.age > 0, weights, -weights)
    pages, newest = map(candidates.by_member, (ledger.pages, weights))

    advance, read = {}, {}
    for member in candidates.members:
        tensor, mover, k = member.tensor, blueprint.pages_of(member), member.tensor.index
        if placement.differs_from_pool(blueprint.layout, tensor, state.pool):
            mover = dataclasses.replace(
                mover, spec=blueprint.slots.pool.spec, tensor_spec=tensor.spec
            )
        places = tuple(map(jnp.asarray, candidates.places[k])) if candidates.probes else ()
        part = AdvancePages(member.tiling, mover, tensor.matrix, sliceable)
        advance[k] = Job(part, (Table(pages[k], newest[k]), places))
        read[k] = Job(ReadPages(member.tiling, mover), pages[k])
    return advance, read


def after_step(
    state: SelectState,
    promotion: Promotion,
    scalars: Scalars,
    pool: jax.Array,
    samples: dict[int, tuple[jax.Array, jax.Array]],
    decoded: tuple[jax.Array, ...] = (),
) -> SelectState:
    """Measures the candidates, and decides if that is due. It takes effect from the next step."""
    blueprint, held = state.blueprint, state.ledger.pages > 0
    candidates = blueprint.candidates
    age = jnp.minimum(state.ledger.age, _LONGEST_COUNT - 1) + held
    observed = jnp.minimum(state.observed, _LONGEST_COUNT - 1) + 1
    state = state._replace(pool=pool, ledger=Ledger(state.ledger.pages, age), observed=observed)

    grad = root = jnp.zeros((len(candidates.layer_shapes), 0), jnp.float32)
    if candidates.probes:
        grad, root = (candidates.joined({k: x[n] for k, x in samples.items()}) for n in (0, 1))
    hyper, decoded = jax.lax.stop_gradient((scalars.hyper, decoded))
    timing = observed, scalars.step % promotion.interval == 0, state.record.rounds
    seen = Seen(candidates, promotion, hyper, *timing, grad, root, decoded, held)
    return state.decided(blueprint.score.measure(state.probes, seen), promotion)


def promoted_masks(state: SelectState) -> dict[int, jax.Array]:
    """By tensor index, which elements have an exact `v`, in a shape that broadcasts."""
    candidates = state.blueprint.candidates
    held = candidates.by_member(state.ledger.pages > 0)
    return {
        tensor.index: tiling.spread(held[tensor.index]) for tensor, _, tiling in candidates.members
    }
