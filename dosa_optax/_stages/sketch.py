"""Stage 2: CountSketches of the moments."""

import dataclasses
import functools

import jax
import optax

from dosa_optax import _checks
from dosa_optax._options import KernelAxes, Mask, Pins, Sharding, Sketch
from dosa_optax._paper.sketches import (
    SketchBlueprint,
    Sketched,
    SketchState,
    check_sketch_options,
    design_sketches,
)
from dosa_optax._stages import plumbing
from dosa_optax._stages.handoff import Handoff
from dosa_optax._state.blueprint import PerTensor
from dosa_optax._state.budget import Budget, spell_bytes
from dosa_optax._state.layout import Hints
from dosa_optax._step.layers import Tree
from dosa_optax._step.numerics import mix, newest_weight


def sketch_moments(
    budget: str | float = "5%",
    *,
    widths: Tree = None,
    sketch: Sketch | None = None,
    stacked: Mask = None,
    kernel_axes: KernelAxes = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformation:
    """The second stage: keeps CountSketches `S m` and `S v` of every large tensor.

    `anchored_blend` reads the sketch of `v` when it has an `alpha`. The sketch of `m` serves
    only to score candidates; no step is ever taken along it.

    Args:
      budget: this stage's own allowance. The default is the paper's `B = 0.1 n`.
      widths: as in `scale_by_dosa`, like the other arguments.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp
      >>> state = dosa.sketch_moments(widths=100).init(jnp.ones((64, 64)))
      >>> state.m.size, state.v.size
      (100, 100)
    """
    sketch = _checks.as_options("sketch", sketch, Sketch)
    allowance, options = Budget.parse(budget), sketch or Sketch()
    check_sketch_options(widths, options)
    hints = Hints(stacked, pins, sharding, kernel_axes)

    def design(params: Tree) -> SketchBlueprint:
        layout = hints.layout(params)
        size = allowance.bytes_for(layout.parameters)
        return design_sketches(layout, params, size, widths, options)

    def update(updates: Tree, state: SketchState, params: Tree = None) -> tuple[Tree, SketchState]:
        if plumbing.is_empty(updates):
            return updates, state
        received = plumbing.receive("sketch_moments", updates, state)
        blueprint, handoff = state.blueprint, received.handoff
        size = allowance.bytes_for(blueprint.layout.parameters)
        plumbing.require_made_with(
            budget=(spell_bytes(blueprint.allowance), spell_bytes(size)),
            sketch=((blueprint.backend, blueprint.seed), (options.backend, options.seed)),
        )
        state, new, _ = plumbing.advance(_step, state, handoff, like=lambda _: ())
        handoff = handoff._replace(sketch=new)
        return dataclasses.replace(received, handoff=handoff, last_stage="sketch_moments"), state

    return optax.GradientTransformation(plumbing.initialiser(design, SketchState), update)


@functools.partial(jax.jit, inline=True)
def _step(state: SketchState, handoff: Handoff) -> tuple[SketchState, tuple[()]]:
    hyper = handoff.scalars.hyper

    def advanced(moment: str, decay: jax.Array) -> PerTensor | None:
        if getattr(state, moment) is None:
            return None
        new, weight = list(getattr(state, moment)), newest_weight(decay, handoff.anchor.count)
        for tensor in state.blueprint.tensors:
            grad = handoff.grads[tensor.index]
            new[tensor.index] = _advance(state.of(tensor, moment), grad, weight, moment == "v")
        return PerTensor(new)

    return state._replace(m=advanced("m", hyper.b1), v=advanced("v", hyper.b2)), ()


@functools.partial(jax.jit, static_argnums=3)
def _advance(old: Sketched, grad: jax.Array, weight: jax.Array, square: bool) -> jax.Array:
    return mix(old.buckets, old.sketcher.encode(grad, old.seed, square), weight)
