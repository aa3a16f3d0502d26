"""The pool's part in one update: what comes before the tensors step, and the decision after."""

import dataclasses

import jax
import jax.numpy as jnp

from dosa_optax._pool.design import SelectState
from dosa_optax._pool.identify import identify
from dosa_optax._pool.pages import Pool, Queue
from dosa_optax._pool.paging import Paging, Table
from dosa_optax._pool.rules import Rules
from dosa_optax._pool.tiers import MOMENTUM, V
from dosa_optax._state import placement
from dosa_optax._step import hashing, rule, xla
from dosa_optax._step.scalars import Scalars


@dataclasses.dataclass(frozen=True)
class PoolUpdate:
    """`pagings` and `tables` are by the index of each tensor that has tiles."""

    state: SelectState
    rules: Rules
    scalars: Scalars
    pagings: dict[int, Paging]
    tables: dict[int, Table]

    @classmethod
    def begin(
        cls, state: SelectState, rules: Rules, scalars: Scalars, nesterov: bool, sliceable: bool
    ) -> "PoolUpdate":
        blueprint, ledger = state.blueprint, state.ledger
        candidates, layout, tiers = blueprint.candidates, blueprint.layout, blueprint.in_use(rules)
        if tiers != blueprint.tiers:
            # Dense momentum has followed what such tiles held, and carries on from it.
            ledger = ledger.without(MOMENTUM)
        tier = ledger.planes * state.pool.dtype.itemsize
        table = Table(
            jnp.int32(0),
            ledger,
            tier,
            _decays(ledger.age, scalars, has_dense=blueprint.momentum is not None),
            Queue.of(jnp.concatenate([tier[:, each.moment] == each.nbytes for each in tiers])),
            hashing.derive_seed(rules.seed, scalars.step),
        )
        probes = 0 if state.probes is None else candidates.probes
        options = tiers, sliceable, nesterov, probes, int(rules.seed)
        first_tiles = xla.opaque(list(candidates.first_tiles[:-1]), scalars.step)
        pagings, tables = {}, {}
        for member, first_tile in zip(candidates.members, first_tiles, strict=True):
            tensor, pages = member.tensor, blueprint.pages_of(member)
            if placement.differs_from_pool(layout, tensor, state.pool):
                specs = blueprint.slots.pool.spec, tensor.spec
                pages = dataclasses.replace(pages, spec=specs[0], tensor_spec=specs[1])
            pagings[tensor.index] = Paging(tensor.matrix, member.tiling, pages, *options)
            tables[tensor.index] = table._replace(first_tile=first_tile)
        return cls(state._replace(ledger=ledger), rules, scalars, pagings, tables)

    @property
    def pool(self) -> Pool:
        return Pool(self.state.pool, self.state.ledger.peak)

    def why_whole(self, index: int) -> str | None:
        shared = index in self.pagings and self.pagings[index].tiling.layers == 1
        return "its layers share tiles of the pool" if shared else None

    def end(self, pool: Pool, probes: list[tuple[jax.Array, ...]]) -> SelectState:
        """`probes` has what each tensor with tiles sampled."""
        ledger, tier = self.state.ledger, next(iter(self.tables.values())).tier
        age = jnp.minimum(ledger.age, 2**31 - 2) + (tier > 0)
        ledger = ledger._replace(age=age, written=tier.astype(jnp.int8), peak=pool.peaks)
        # The pool stays out of `cond`, whose outputs XLA would copy.
        state = identify(
            self.state._replace(pool=None, ledger=ledger),
            self.rules,
            tuple(map(jnp.concatenate, zip(*probes, strict=True))),
            jax.lax.stop_gradient(self.scalars.hyper),
            self.scalars.step,
        )
        return state._replace(pool=pool.words)


def _decays(age: jax.Array, scalars: Scalars, has_dense: bool) -> jax.Array:
    b1, b2 = scalars.hyper.b1, scalars.hyper.b2
    if not has_dense:
        momentum = rule.momentum_decay(b1, age[:, MOMENTUM], rule.POOL_RAMP)
        return jnp.stack([rule.v_decay(b2, age[:, V]), momentum], axis=1)
    # Beside dense momentum the steps are already smooth, and a first raw one would be a jolt.
    v = rule.v_decay(jnp.minimum(b2, 1 - rule.early_weight(scalars.step)), age[:, V])
    return jnp.stack([v, jnp.full_like(v, b1)], axis=1)
