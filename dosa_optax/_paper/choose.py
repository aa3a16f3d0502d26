"""The other candidate sets of section 2.2, on the same lower confidence bound."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dosa_optax._core.checks import require_integer, require_number, require_static
from dosa_optax._core.numerics import ratio, saturate
from dosa_optax._core.trees import Tree
from dosa_optax._moments.direction import clipping_factor
from dosa_optax._paper import descent
from dosa_optax._pool.evidence import Series, reconsider

_PROBES = 1024
_DECAY = 0.98

# (gradients, inner state, parameters, extra arguments) -> (each candidate's step, inner state)
Propose = Callable[[Tree, Tree, Tree, dict[str, object]], tuple[list[Tree], Tree]]


class ChoiceState(NamedTuple):
    """`choice` indexes the candidate in use. `grad` and `steps` are the last step's, at probes."""

    count: jax.Array  # type: ignore[assignment]
    choice: jax.Array
    series: Series
    grad: jax.Array
    steps: jax.Array
    inner: Tree


def choose_step_size(
    optimizer: optax.GradientTransformation,
    scales: Sequence[float],
    *,
    interval: int = 10,
    confidence: float = 0.95,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies an optimizer's steps by the scale with the best lower bound on Eq. 1.

    The first candidate is used until another proves better, and `state.choice` says which is.
    The score looks one step ahead, so under heavy gradient noise it favours short steps.

    Args:
      optimizer: a complete optimizer, with its learning rate and sign.
      scales: the candidates.
      interval: updates between decisions.
      confidence: the level of the empirical interval.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> tx = dosa.choose_step_size(optax.sgd(0.01), scales=(1, 10, 1000))
      >>> w = jnp.ones(4)
      >>> state = tx.init(w)
      >>> for _ in range(10):  # the gradient of |w|**2 / 2 is w
      ...     updates, state = tx.update(w, state)
      ...     w += updates
      >>> int(state.choice)
      1
    """
    _check_candidates("scales", scales)

    def variants(step: Tree) -> list[Tree]:
        return [optax.tree.scale(scale, step) for scale in scales]

    return _vary(optimizer, variants, len(scales), interval, confidence)


def choose_clipping(
    optimizer: optax.GradientTransformation,
    thresholds: Sequence[float],
    *,
    interval: int = 10,
    confidence: float = 0.95,
) -> optax.GradientTransformationExtraArgs:
    """As `choose_step_size`, among limits on the RMS of each tensor's step, rate included.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> tx = dosa.choose_clipping(optax.sgd(1.0), thresholds=(0.5, 2.0))
      >>> tx.update(jnp.ones(1), tx.init(jnp.ones(1)))[0].tolist()
      [-0.5]
    """
    _check_candidates("thresholds", thresholds)

    def clip(step: jax.Array, threshold: float) -> jax.Array:
        factor = clipping_factor(jnp.mean(saturate(step) ** 2), threshold)
        return (step * factor).astype(step.dtype)

    def variants(step: Tree) -> list[Tree]:
        return [jax.tree.map(lambda x, t=limit: clip(x, t), step) for limit in thresholds]

    return _vary(optimizer, variants, len(thresholds), interval, confidence)


def choose_rule(
    optimizers: Sequence[optax.GradientTransformation],
    *,
    interval: int = 10,
    confidence: float = 0.95,
) -> optax.GradientTransformationExtraArgs:
    """As `choose_step_size`, among complete optimizers. All run, so all their states are kept.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> tx = dosa.choose_rule([optax.sgd(0.5), optax.sign_sgd(0.1)])
      >>> tx.update(jnp.ones(1), tx.init(jnp.ones(1)))[0].tolist()
      [-0.5]
    """
    if isinstance(optimizers, optax.GradientTransformation) or len(optimizers) < 2:
        raise ValueError("`optimizers` must list at least two optimizers to choose from.")
    rules = [optax.with_extra_args_support(optimizer) for optimizer in optimizers]

    def propose(grads: Tree, states: Tree, params: Tree, extra: dict[str, object]) -> Tree:
        results = [r.update(grads, s, params, **extra) for r, s in zip(rules, states, strict=True)]
        return [step for step, _ in results], tuple(state for _, state in results)

    def init(params: Tree) -> Tree:
        return tuple(rule.init(params) for rule in rules)

    return _choose(init, propose, len(rules), interval, confidence)


def _check_candidates(name: str, values: Sequence[float]) -> None:
    require_static(name, values)
    if np.ndim(values) != 1 or len(values) < 2:
        raise ValueError(f"`{name}` must list at least two numbers to choose from.")
    for value in values:
        require_number(name, value, "(0, inf]" if name == "thresholds" else "[0, inf)")


def _vary(
    optimizer: optax.GradientTransformation,
    variants: Callable[[Tree], list[Tree]],
    count: int,
    interval: int,
    confidence: float,
) -> optax.GradientTransformationExtraArgs:
    inner = optax.with_extra_args_support(optimizer)

    def propose(grads: Tree, state: Tree, params: Tree, extra: dict[str, object]) -> Tree:
        step, state = inner.update(grads, state, params, **extra)
        return variants(step), state

    return _choose(inner.init, propose, count, interval, confidence)


def _choose(
    init_inner: optax.TransformInitFn,
    propose: Propose,
    count: int,
    interval: int,
    confidence: float,
) -> optax.GradientTransformationExtraArgs:
    require_integer("interval", interval, 1)
    require_static("confidence", confidence)
    require_number("confidence", confidence, "(0, 1)")

    def init(params: Tree) -> ChoiceState:
        probes = sum(min(jnp.size(leaf), _PROBES) for leaf in jax.tree.leaves(params))
        shapes = [(), *[(count,)] * 4, (probes,), (count, probes)]
        *series, grad, steps = (jnp.zeros(shape, jnp.float32) for shape in shapes)
        counter, choice = (jnp.zeros((), jnp.int32) for _ in range(2))
        return ChoiceState(counter, choice, Series(*series), grad, steps, init_inner(params))

    def update(grads: Tree, state: ChoiceState, params: Tree = None, **extra: object) -> Tree:
        grad, taken = _sample(grads), state.steps[state.choice]
        smoothness = descent.secant_smoothness(*map(jnp.linalg.norm, (grad - state.grad, taken)))
        directions = state.steps - taken[None]
        gains = descent.descent_after_step(directions @ grad, jnp.sum(directions**2, 1), smoothness)
        # Gains shrink as training converges, and that trend would pass for noise.
        gains = ratio(gains, jnp.linalg.norm(state.grad) * jnp.linalg.norm(taken))
        series = optax.tree.where(state.count > 0, state.series.add(gains, _DECAY), state.series)
        step_count = optax.safe_increment(state.count)
        due = step_count % interval == 0
        choice, series = reconsider(series, state.choice, due, _DECAY, confidence)

        steps, inner = propose(grads, state.inner, params, extra)
        steps = [optax.tree.cast_like(step, grads) for step in steps]
        chosen = jax.tree.map(lambda *options: jax.lax.select_n(choice, *options), *steps)
        sampled = jnp.stack([_sample(step) for step in steps])
        return chosen, ChoiceState(step_count, choice, series, grad, sampled, inner)

    return optax.GradientTransformationExtraArgs(init, update)


def _sample(tree: Tree) -> jax.Array:
    """Fixed coordinates of each leaf, scaled so that inner products estimate the whole tree's."""
    parts = [jnp.zeros(0, jnp.float32)]
    for leaf in map(jnp.atleast_1d, jax.tree.leaves(tree)):
        if count := min(leaf.size, _PROBES):
            # A golden-ratio offset within each stratum avoids falling in step with the rows.
            strata = np.arange(count)
            flat = (strata + strata * 0.6180339887 % 1) * (leaf.size / count)
            values = leaf[np.unravel_index(flat.astype(np.int64), leaf.shape)]
            parts.append(saturate(values) * (leaf.size / count) ** 0.5)
    return jnp.concatenate(parts)
