"""DOSA for Optax: Adam's adaptivity inside a memory budget that you name."""

from dosa_optax import diagnostics, plots, theory
from dosa_optax._backward.cross_entropy import chunked_cross_entropy
from dosa_optax._backward.explanation import Explanation
from dosa_optax._backward.forward import unpacking
from dosa_optax._backward.peak import Peak, Peaks, peak_memory
from dosa_optax._backward.stacks import find_stacked
from dosa_optax._backward.step import Step, value_and_step
from dosa_optax._inspect.norms import with_norms
from dosa_optax._inspect.plan import Plan, PlanRow, plan
from dosa_optax._inspect.report import Holding, Report, metrics, report
from dosa_optax._layout.matrix import Stacked
from dosa_optax._layout.sharding import Sharding
from dosa_optax._layout.tensors import Pins
from dosa_optax._optimizer.alias import dosa, scale_by_dosa
from dosa_optax._optimizer.observe import observe
from dosa_optax._optimizer.stages import anchored_blend, factored_anchor, lcb_select, sketch_moments
from dosa_optax._optimizer.state import check_state, state_shardings
from dosa_optax._paper.calibrate import calibrate
from dosa_optax._paper.choose import choose_clipping, choose_rule, choose_step_size
from dosa_optax._paper.descent import predicted_descent
from dosa_optax._pool.promotion import Promotion
from dosa_optax._saved import export  # noqa: F401
from dosa_optax._saved.convert import convert
from dosa_optax._saved.migrate import migrate
from dosa_optax._sketch.state import Sketch
from dosa_optax._weights.rounding import apply_updates, stochastic_round
from dosa_optax._weights.tensor import Packed
from dosa_optax._weights.trees import pack, unpack

__version__ = "0.2.0"

__all__ = [
    "Explanation",
    "Holding",
    "Packed",
    "Peak",
    "Peaks",
    "Pins",
    "Plan",
    "PlanRow",
    "Promotion",
    "Report",
    "Sharding",
    "Sketch",
    "Stacked",
    "Step",
    "anchored_blend",
    "apply_updates",
    "calibrate",
    "check_state",
    "choose_clipping",
    "choose_rule",
    "choose_step_size",
    "chunked_cross_entropy",
    "convert",
    "diagnostics",
    "dosa",
    "factored_anchor",
    "find_stacked",
    "lcb_select",
    "metrics",
    "migrate",
    "observe",
    "pack",
    "peak_memory",
    "plan",
    "plots",
    "predicted_descent",
    "report",
    "scale_by_dosa",
    "sketch_moments",
    "state_shardings",
    "stochastic_round",
    "theory",
    "unpack",
    "unpacking",
    "value_and_step",
    "with_norms",
]
