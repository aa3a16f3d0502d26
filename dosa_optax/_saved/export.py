"""Lets `jax.export` serialise a function of the state. Importing this module registers it."""

import pickle

import jax.export

from dosa_optax._inspect.norms import NormsState
from dosa_optax._layout.blueprint import Blueprint
from dosa_optax._moments.state import AnchorState, BlendState
from dosa_optax._paper.alpha_rules import RuleState, Trial
from dosa_optax._paper.choose import ChoiceState
from dosa_optax._paper.one_step import Batches, OneStepProbes
from dosa_optax._pool.decision import Record
from dosa_optax._pool.evidence import Bounds, Series
from dosa_optax._pool.pages import Ledger
from dosa_optax._pool.scores import HorizonProbes
from dosa_optax._pool.state import SelectState
from dosa_optax._sketch.state import SketchState
from dosa_optax._weights.rounding import StochasticRoundState

_STAGES = AnchorState, SketchState, SelectState, BlendState
_PARTS = Ledger, Record, Bounds, HorizonProbes, OneStepProbes, Batches, Series, RuleState, Trial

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
