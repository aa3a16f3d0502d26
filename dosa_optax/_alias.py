"""`scale_by_dosa`, which chains the four stages, and the AdamW-style `dosa`."""

import dataclasses
import functools
from typing import Any

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from dosa_optax._checks import (
    as_options,
    clipping_thresholds,
    float_dtype_name,
    require_number,
    unscheduled,
)
from dosa_optax._division import UNASKED, Division, Request
from dosa_optax._options import KernelAxes, Mask, Pins, Promotion, Sharding, Sketch, as_promotion
from dosa_optax._stages import plumbing
from dosa_optax._stages.anchor import factored_anchor
from dosa_optax._stages.blend import Alpha, anchored_blend, scaling_parameters
from dosa_optax._stages.decay import summed_in_float32
from dosa_optax._stages.select import lcb_select
from dosa_optax._stages.sketch import sketch_moments
from dosa_optax._state import placement
from dosa_optax._state.anchors import parse_anchor
from dosa_optax._state.budget import Budget
from dosa_optax._state.hidden import hidden_tensors
from dosa_optax._state.layout import Hints, Tensor
from dosa_optax._state.momentum import Finish
from dosa_optax._state.trees import as_optax_mask
from dosa_optax._states import Stages
from dosa_optax._step.layers import Tree
from dosa_optax._step.scalars import hyperparameters, scalar
from dosa_optax._update import step_model
from dosa_optax._weights.trees import unpacked_shapes


def scale_by_dosa(
    budget: str | float = "10%",
    *,
    momentum: str | None = "auto",
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = False,
    clipping_threshold: ArrayLike | str | None = "auto",
    orthogonalize: Mask = None,
    multiply_by_parameter_scale: bool = False,
    anchor: str = "factored",
    alpha: Alpha = None,
    widths: Any = None,
    radius: str = "empirical",
    sketch: Sketch | None = None,
    promotion: Promotion | bool | None = None,
    stacked: Mask = None,
    kernel_axes: KernelAxes = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Rescales gradients as Adam would, keeping only the state that fits in `budget`.

    Every large tensor has a cheap anchor `v0`. Its direction `g / (sqrt(v0) + eps)` is clipped by
    its RMS, then averaged in a few bits of momentum. The rest of the budget is a pool, from which
    tiles are given an exact `v` or wider momentum as their lower confidence bounds earn it. This
    is the chain of `factored_anchor`, `sketch_moments`, `lcb_select` and `anchored_blend`.

    Args:
      budget: all the state, as a share of float32 AdamW's 8 bytes a parameter (`"10%"`, `0.1`)
        or as a size (`"512MiB"`). A share below the floor runs at the floor; a size below it is
        an error. At 100% this is `optax.scale_by_adam`.
      momentum: how every large tensor's momentum is stored (our extension): `"int2"`, `"int4"`,
        `"int8"`, `"bfloat16"` or `"float32"`; or `"rank8"`, momentum in that many directions on
        each side of a matrix. None leaves all momentum to the pool. `"auto"` is the widest
        format that suits `b1` and leaves room for the pool, else the highest rank up to 8 that
        does, and None if you choose a score, tiers or a blend.
      b1: the decay of momentum. At 0, none is bought.
      b2: the decay of the second moment.
      eps: added outside the square root, as in AdamW.
      eps_root: added inside the square root; the paper's epsilon.
      mu_dtype: the dtype of exact tensors' momentum. None is float32.
      nesterov: use Nesterov's form of momentum.
      clipping_threshold: the largest RMS of a tensor's direction. `"auto"` is 1 for compressed
        tensors and none for exact ones; a number applies to both; None turns it off.
      orthogonalize: `"auto"` orthogonalises the Nesterov momentum of the hidden matrices, as Muon
        does. It chooses them by name, as `plan` shows, and doubles every tensor's step, so that
        AdamW's rate suits it. A mask names them instead, and doubles nothing. Leave embeddings and
        the output layer out of it; vectors, biases and scales are passed over. It adds no state,
        but nine matrix products for each matrix.
      multiply_by_parameter_scale: scale each step by the RMS of its tensor or layer, as Adafactor
        does. The rate is then relative, about 16 times AdamW's, and `update` needs `params`.
      anchor: `"factored"`, `"8bit"`, or a low rank such as `"rank4"` (section 3.3).
      alpha: Eq. 8's coefficient: a number, a schedule, `"per_tensor"` (Proposition 4),
        `"global"` (Eq. 9), `"global_fixed_hash"` (our correction of it) or `"lcb"`. None, the
        default, keeps no sketches.
      widths: `"proportional"` (the default), `"uniform"`, `"linear"`, `"sqrt"`, or explicit
        widths as an integer, a tree or a function of the parameters.
      radius: `"empirical"` (our extension) or `"paper"`, the certificate of Eq. 4.
      sketch: see `Sketch`.
      promotion: see `Promotion`. False means no pool, and no bytes held back for one.
      stacked: a mask of the tensors whose first axis counts layers, as `scan` makes them, or
        `Stacked(mask, axis=1)` for other axes.
      kernel_axes: by pattern of names, a kernel's input axes and output axes, as in
        `{"*/query/kernel": (-3, (-2, -1))}`. Its other axes count matrices, as experts do. Any
        other tensor is read as the squarest matrix that its shape allows.
      pins: see `Pins`.
      sharding: see `Sharding`.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> params = {"w": jnp.ones((512, 512))}
      >>> tx = optax.chain(dosa.scale_by_dosa(budget="10%"), optax.scale(-1e-3))
      >>> state = tx.init(params)
      >>> updates, state = tx.update(params, state)
      >>> float(dosa.metrics(state)["share_of_adamw"]) <= 0.1
      True
    """
    stacked, orthogonalize = unscheduled(stacked, orthogonalize, beside=(b1, b2, eps, eps_root))
    if promotion is False and alpha is not None and sketch is None:
        sketch = Sketch(share=1)
    unasked, promotion = promotion is UNASKED, as_promotion(promotion)
    sketch, pins = as_options("sketch", sketch, Sketch), as_options("pins", pins, Pins)
    # An array is traced in some calls and not in others, so it may not shape the state.
    known_b1 = float(b1) if isinstance(b1, int | float) else None
    if known_b1 == 0 and momentum in ("auto", None):
        promotion = dataclasses.replace(promotion, tiers=promotion.tiers or ("v",))
    hints, allowance = Hints(stacked, pins, sharding, kernel_axes), Budget.parse(budget)
    request = Request(
        allowance,
        hints,
        momentum,
        anchor,
        mu_dtype,
        alpha,
        widths,
        radius,
        sketch,
        promotion,
        known_b1,
        unasked,
    )
    summary, rules, reads_sketches = request.summary(), request.rules, request.reads_sketches
    scoring = rules.scoring

    def stages(division: Division) -> optax.GradientTransformationExtraArgs:
        shared: dict[str, Any] = {"stacked": stacked, "pins": division.pins, "sharding": sharding}
        shared["kernel_axes"] = kernel_axes
        first: dict[str, Any] = shared | {"momentum": division.momentum, "nesterov": nesterov}
        late: dict[str, Any] = shared | {
            "momentum": division.momentum,
            "clipping_threshold": clipping_threshold,
        }
        sketches = (
            {"widths": widths, "sketch": request.sketch_options} if division.sketch_bytes else {}
        )
        return optax.chain(
            factored_anchor(b1, b2, eps, eps_root, mu_dtype, anchor=anchor, **first),
            sketch_moments(f"{division.sketch_bytes}B", **sketches, **shared),
            lcb_select(f"{division.pool_bytes}B", radius=radius, promotion=request.offer, **late),
            anchored_blend(
                alpha,
                mu_dtype=mu_dtype,
                orthogonalize=orthogonalize,
                multiply_by_parameter_scale=multiply_by_parameter_scale,
                **late,
            ),
        )

    def init(params: Any) -> optax.OptState:
        first, *rest = stages(request.divide(unpacked_shapes(params))).init(params)
        if jax.tree.leaves(params):
            signed = dataclasses.replace(first.blueprint, request=summary)
            first = first._replace(blueprint=signed)
        return first, *rest

    def update(updates: Tree, state: Tree, params: Tree = None, **extra: object) -> Tree:
        if plumbing.has_no_parameters(updates, state[0]):
            return updates, state
        first, sketches, pool, last = (stage.blueprint for stage in state)
        made_with = dict(first.request)
        plumbing.require_made_with(**{k: (made_with.get(k, v), v) for k, v in summary})
        if reads_sketches:
            # Only `init` sees the parameters. After it, the division is read from the state.
            division = Division(pins, last.momentum, sketches.allowance, pool.allowance)
            return stages(division).update(updates, state, params, **extra)

        plumbing.require_made_with(
            anchor=(first.anchor.name, parse_anchor(anchor).name),
            promotion=(pool.scoring, scoring),
            alpha=(last.rule, None),
            mu_dtype=(last.mu_dtype, float_dtype_name("mu_dtype", mu_dtype)),
        )
        layout, treedef = first.layout, jax.tree.structure(updates)
        grads = layout.gradient_leaves(updates)
        step = functools.partial(
            step_model,
            finish=Finish(bool(nesterov), hidden_tensors(orthogonalize, layout, treedef)),
            rules=rules,
            sliceable=placement.tiles_are_local(layout, grads),
        )
        new, _, leaves = plumbing.advance(
            step,
            Stages(*state),
            grads,
            scaling_parameters(multiply_by_parameter_scale, layout, params),
            hyperparameters(b1, b2, eps, eps_root),
            tuple(map(scalar, clipping_thresholds(clipping_threshold))),
            like=lambda _: grads,
        )
        return jax.tree.unflatten(treedef, map(Tensor.as_given, layout.tensors, leaves)), tuple(new)

    # The stages check their own arguments.
    stages(Division(pins))
    return optax.GradientTransformationExtraArgs(init, update)


def dosa(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
    budget: str | float | None = None,
    momentum: str | None = "auto",
    clipping_threshold: ArrayLike | str | None = "auto",
    orthogonalize: Mask = None,
    multiply_by_parameter_scale: bool = False,
    anchor: str = "factored",
    alpha: Alpha = None,
    widths: Any = None,
    radius: str = "empirical",
    sketch: Sketch | None = None,
    promotion: Promotion | bool | None = None,
    stacked: Mask = None,
    kernel_axes: KernelAxes = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """DOSA with decoupled weight decay and a learning rate, to stand where `optax.adamw` stood.

    Args:
      learning_rate: a scalar or a schedule.
      weight_decay: multiplied by the learning rate, as in `optax.adamw`.
      mask: the parameters to decay; None decays all.
      budget: as in `scale_by_dosa`, like the other arguments. None is `"10%"` with no pool,
        which is the fastest step: anchors and 4-bit momentum. There is a pool if you name a
        budget, `promotion`, `pins`, `momentum=None` or one of the paper's options.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> params = {"w": jnp.ones((512, 512))}
      >>> tx = dosa.dosa(0.1, budget="256KiB", weight_decay=0.5)
      >>> updates, _ = tx.update(params, tx.init(params), params)
      >>> round(float(optax.apply_updates(params, updates)["w"].mean()), 3)
      0.85
    """
    if not any(isinstance(x, jax.Array) for x in (b1, b2, eps, eps_root)):
        stacked, orthogonalize = unscheduled(stacked, orthogonalize, (learning_rate, weight_decay))
    for name, value in (("learning_rate", learning_rate), ("weight_decay", weight_decay)):
        if isinstance(value, str):
            require_number(name, value, "(-inf, inf)")
    usual = anchor == "factored" and radius == "empirical" and momentum is not None
    if usual and all(x is None for x in (budget, promotion, pins, alpha, widths, sketch)):
        promotion = UNASKED
    return summed_in_float32(
        scale_by_dosa(
            "10%" if budget is None else budget,
            momentum=momentum,
            b1=b1,
            b2=b2,
            eps=eps,
            eps_root=eps_root,
            mu_dtype=mu_dtype,
            nesterov=nesterov,
            clipping_threshold=clipping_threshold,
            orthogonalize=orthogonalize,
            multiply_by_parameter_scale=multiply_by_parameter_scale,
            anchor=anchor,
            alpha=alpha,
            widths=widths,
            radius=radius,
            sketch=sketch,
            promotion=promotion,
            stacked=stacked,
            kernel_axes=kernel_axes,
            pins=pins,
            sharding=sharding,
        ),
        optax.add_decayed_weights(weight_decay, as_optax_mask("mask", mask)),
        optax.scale_by_learning_rate(learning_rate),
    )
