"""Lets `jax.export` serialise a function of the state. Importing this module registers it."""

import pickle

import jax.export

from dosa_optax._inspect.norms import NormsState
from dosa_optax._paper.alpha_rules import Trial
from dosa_optax._paper.choose import ChoiceState
from dosa_optax._paper.one_step import Batches, OneStepProbes
from dosa_optax._paper.sketches import SketchState
from dosa_optax._pool.decision import Record
from dosa_optax._pool.design import SelectState
from dosa_optax._pool.evidence import Series
from dosa_optax._pool.horizon import HorizonProbes
from dosa_optax._pool.lcb import Bounds
from dosa_optax._pool.pages import Ledger
from dosa_optax._state.anchors import AnchorState
from dosa_optax._state.blueprint import Blueprint
from dosa_optax._state.momentum import BlendState
from dosa_optax._weights.rounding import StochasticRoundState

_STAGES = AnchorState, SketchState, SelectState, BlendState
_PARTS = Ledger, Record, Bounds, HorizonProbes, OneStepProbes, Batches, Series, Trial

for _tuple in (*_STAGES, *_PARTS, ChoiceState, NormsState, StochasticRoundState):
    jax.export.register_namedtuple_serialization(
        _tuple, serialized_name=f"dosa_optax.{_tuple.__name__}"
    )

# An exported function is code already, and as much to be trusted as a pickle.
for _blueprint in Blueprint.__subclasses__():
    jax.export.register_pytree_node_serialization(
        _blueprint,
        serialized_name=f"dosa_optax.{_blueprint.__name__}",
        serialize_auxdata=pickle.dumps,
        deserialize_auxdata=pickle.loads,
    )
