"""Argument checks whose errors name the argument and the remedy."""

import inspect
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from dosa_optax._step.formats import FORMATS, rank_of

T = TypeVar("T")
_LARGEST_RANK = 64
# An `orthogonalize` that stands for a lost mask: "auto" selects, and the steps keep a mask's size.
GUESSED = "auto, for a mask"


def require_static(name: str, value: Any) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"`{name}` decides the shape of the optimizer state, so it cannot be traced. With "
            f"optax.inject_hyperparams, pass static_args=({name!r},); under jax.jit, make it "
            "a static argument."
        )


def unscheduled(stacked: Any, orthogonalize: Any, beside: Sequence[Any]) -> tuple[Any, Any]:
    """The two masks, with a warning if `optax.inject_hyperparams` may have mangled one.

    It takes any function for a schedule and calls it on the step, for which a mask returns a bare
    bool. That cannot be refused, since it may be deliberate. Injected numbers arrive as arrays.
    """
    if not any(isinstance(number, jax.Array) for number in beside):
        return stacked, orthogonalize
    for name, mask in (("stacked", stacked), ("orthogonalize", orthogonalize)):
        if isinstance(mask, bool):
            guess = ' It is read as "auto", at a mask\'s size.' * (name == "orthogonalize" and mask)
            warnings.warn(
                f"`{name}` is a bare {mask}, which is what optax.inject_hyperparams makes of a "
                f"function.{guess} For a function, pass static_args=({name!r},). For all tensors "
                "or none, write '*' or None.",
                stacklevel=3,
            )
    return stacked, GUESSED if orthogonalize is True else orthogonalize


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    require_static(name, value)
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"`{name}` must be one of {listed}; got {value!r}.")


def require_momentum(value: Any, *others: str) -> None:
    require_static("momentum", value)
    choices = (*others, None, *FORMATS)
    named = isinstance(value, str | None) and value in choices
    if not named and not 0 < rank_of(value) <= _LARGEST_RANK:
        raise ValueError(
            f"`momentum` must be one of {', '.join(map(repr, choices))}, or a rank from 'rank1' "
            f"to 'rank{_LARGEST_RANK}'; got {value!r}."
        )


def require_integer(name: str, value: Any, low: int, high: int = 2**31 - 1) -> None:
    require_static(name, value)
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` must be an integer; got {value!r}.")
    if not low <= value <= high:
        raise ValueError(f"`{name}` must be from {low} to {high}; got {value}.")


def require_number(name: str, value: Any, interval: str) -> None:
    """Checks a scalar against an interval written like `"[0, 1)"`. Tracers pass unseen."""
    if isinstance(value, jax.core.Tracer):
        return
    numeric = isinstance(value, int | float | np.number | np.ndarray | jax.Array)
    if not numeric or isinstance(value, bool) or np.ndim(value) != 0:
        raise TypeError(f"`{name}` must be a number in {interval}; got {value!r}.")
    number = float(value)
    low, high = (float(end) for end in interval[1:-1].split(","))
    at_open_end = (number, interval[0]) == (low, "(") or (number, interval[-1]) == (high, ")")
    if math.isnan(number) or not low <= number <= high or at_open_end:
        raise ValueError(f"`{name}` must be in {interval}; got {number}.")


def require_decay(name: str, value: Any) -> None:
    # `inject_hyperparams` rounds a valid 0.999 to 1 when the parameters are bfloat16.
    rounded = isinstance(value, jax.Array) and jnp.dtype(value.dtype).itemsize < 4
    require_number(name, value, "[0, 1]" if rounded else "[0, 1)")


def as_options(name: str, value: Any, kind: type[T]) -> T | None:
    """A group of options, which a configuration file may give as a mapping."""
    if isinstance(value, Mapping):
        fields = inspect.signature(kind).parameters
        if unknown := [key for key in value if key not in fields]:
            raise TypeError(f"`{name}` has no option {unknown[0]!r}. Choose from {list(fields)}.")
        return kind(**value)
    if value is not None and not isinstance(value, kind):
        raise TypeError(
            f"`{name}` must be a dosa.{kind.__name__}(...), a mapping of its fields or None; got "
            f"{value!r}."
        )
    return value


def float_dtype_name(name: str, dtype: Any) -> str:
    """The name of a dtype for state. None is float32, and so is float64."""
    try:
        found = jnp.dtype(jnp.float32 if dtype is None else dtype).name
    except TypeError:
        found = ""
    if found not in ("float16", "bfloat16", "float32", "float64"):
        raise ValueError(f"`{name}` must be a floating-point dtype or None; got {dtype!r}.")
    return "float32" if found == "float64" else found


def clipping_thresholds(value: Any) -> tuple[Any, Any]:
    """From `clipping_threshold`, the limits for compressed tensors and for exact ones."""
    if isinstance(value, str):
        require_choice("clipping_threshold", value, ("auto", None))
        return 1.0, None
    if value is not None:
        require_number("clipping_threshold", value, "(0, inf]")
    return value, value
