"""The paper's formulas by name. The optimizer calls these same functions.

Examples:
  >>> from dosa_optax import theory
  >>> float(theory.optimal_alpha(residual=1.0, sketch_error=1.0))
  0.5
  >>> theory.separation_ratio([97, 1, 1, 1])
  3.88
"""

from dosa_optax._paper.descent import secant_smoothness
from dosa_optax._paper.radii import (
    certified_radius,
    gradient_deviation,
    identifies_best,
    required_accuracy,
    smoothness_deviation,
)
from dosa_optax._sketch.blend import (
    blend,
    ema_error_factor,
    global_alpha,
    log_importance,
    optimal_alpha,
)
from dosa_optax._sketch.widths import adaptive_widths, separation_ratio

__all__ = [
    "adaptive_widths",
    "blend",
    "certified_radius",
    "ema_error_factor",
    "global_alpha",
    "gradient_deviation",
    "identifies_best",
    "log_importance",
    "optimal_alpha",
    "required_accuracy",
    "secant_smoothness",
    "separation_ratio",
    "smoothness_deviation",
]
