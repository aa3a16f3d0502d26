"""DOSA for Optax: Adam's adaptivity inside a memory budget that you name."""

from dosa_optax._alias import dosa, scale_by_dosa
from dosa_optax._options import Pins, Promotion, Sharding, Sketch
from dosa_optax._report import metrics, plan, report
from dosa_optax._stages.anchor import factored_anchor
from dosa_optax._stages.blend import anchored_blend
from dosa_optax._stages.select import lcb_select
from dosa_optax._stages.sketch import sketch_moments
from dosa_optax._states import check_state, state_shardings
