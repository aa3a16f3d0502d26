"""Argument checks whose errors name the argument and the remedy."""

import inspect
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

T = TypeVar("T")


def require_static(name: str, value: object) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"`{name}` decides the shape of the optimizer state, so it cannot be traced. With "
            f"optax.inject_hyperparams, pass static_args=({name!r},); under jax.jit, make it "
            "a static argument."
        )


def require_unscheduled(masks: Mapping[str, object], numbers: Sequence[object]) -> None:
    """Refuses what `optax.inject_hyperparams` makes of a mask that is a function.

    It takes any function for a schedule and calls it on the step, for which a mask returns a bare
    boolean. The optimizer's `numbers` then arrive as arrays.
    """
    injected = any(isinstance(number, jax.Array) for number in numbers)
    for name, mask in masks.items():
        if injected and isinstance(mask, bool):
            raise TypeError(
                f"`{name}` is a bare {mask}, which is what optax.inject_hyperparams makes of a "
                f"function. For a function, pass static_args=({name!r},) to it. For all tensors "
                "write '*', and for none leave the argument out."
            )


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    require_static(name, value)
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"`{name}` must be one of {listed}; got {value!r}.")


def rank_of(name: object) -> int:
    """8 for `"rank8"`, and 0 for anything but a rank."""
    match = re.fullmatch(r"rank([0-9]{1,9})", name) if isinstance(name, str) else None
    return int(match[1]) if match else 0


def require_integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> None:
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


def require_decay(name: str, value: object) -> None:
    # `inject_hyperparams` rounds a valid 0.999 to 1 when the parameters are bfloat16.
    rounded = isinstance(value, jax.Array) and jnp.dtype(value.dtype).itemsize < 4
    require_number(name, value, "[0, 1]" if rounded else "[0, 1)")


def as_options(name: str, value: object, kind: type[T]) -> T | None:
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


def float_dtype_name(name: str, dtype: DTypeLike | None) -> str:
    """The name of a dtype for state. None is float32, and so is float64."""
    try:
        found = jnp.dtype(jnp.float32 if dtype is None else dtype).name
    except TypeError:
        found = ""
    if found not in ("float16", "bfloat16", "float32", "float64"):
        raise ValueError(f"`{name}` must be a floating-point dtype or None; got {dtype!r}.")
    return "float32" if found == "float64" else found
