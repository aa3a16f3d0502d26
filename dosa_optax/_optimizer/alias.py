"""`scale_by_dosa`, which joins the four stages under one budget, and the AdamW-style `dosa`."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from dosa_optax._core import checks, noise
from dosa_optax._core.numerics import narrow, straight_through
from dosa_optax._core.sizes import Budget
from dosa_optax._core.trees import Mask, Tree, as_optax_mask
from dosa_optax._layout import placement
from dosa_optax._layout.matrix import KernelAxes
from dosa_optax._layout.sharding import Sharding
from dosa_optax._layout.tensors import Hints, Pins, Tensor
from dosa_optax._moments.anchors import require_anchor
from dosa_optax._moments.scalars import Hyperparameters, check_hyperparameters
from dosa_optax._moments.state import AnchorState, BlendState, require_momentum
from dosa_optax._optimizer import options
from dosa_optax._optimizer.budget import Request
from dosa_optax._optimizer.options import Alpha, Finishing
from dosa_optax._optimizer.state import (
    Stages,
    advance,
    allocated,
    has_parameters,
    without_parameters,
)
from dosa_optax._optimizer.update import Settings, step_all
from dosa_optax._pool.promotion import Promotion, as_promotion
from dosa_optax._pool.scores import Score
from dosa_optax._pool.state import SelectState
from dosa_optax._sketch.blend import ANCHOR_SHARE
from dosa_optax._sketch.state import Sketch, SketchState, Widths, check_widths
from dosa_optax._weights.trees import unpack, unpacked_shapes

# Keeps the noise of 16-bit updates apart from momentum's and the weights'.
_UPDATES = 0x55504454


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
    promotion: Promotion | bool = False,
    orthogonalize: Mask = None,
    multiply_by_parameter_scale: bool = False,
    clipping_threshold: ArrayLike | str | None = "auto",
    stacked: Mask = None,
    kernel_axes: KernelAxes = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
    anchor: str = "factored",
    alpha: Alpha = None,
    widths: Widths = None,
    sketch: Sketch | None = None,
    radius: str = "empirical",
) -> optax.GradientTransformationExtraArgs:
    """Stands where `optax.adamw` stood, with about a fifteenth of its state.

    Every large tensor has a factored second moment `v`, its *anchor*. The direction
    `g / (sqrt(v) + eps)` is clipped by its RMS, and then averaged in a few bits of momentum.
    Vectors and small matrices follow AdamW exactly. The first nine arguments are AdamW's.

    A *mask* is a tree of booleans like the parameters, a prefix of one, a function that makes
    one, patterns of names such as `"layers/*"`, or an NNX filter.

    Args:
      learning_rate: a scalar or a schedule.
      b1: the decay of momentum. At 0, none is kept.
      b2: the decay of the second moment.
      eps: added outside the square root.
      eps_root: added inside the square root; the paper's epsilon.
      mu_dtype: the dtype of exact tensors' momentum. None is float32.
      weight_decay: multiplied by the learning rate.
      mask: the parameters to decay; None decays all.
      nesterov: use Nesterov's form of momentum.
      budget: a cap on all the state, as a share of float32 AdamW's 8 bytes a parameter (`"10%"`,
        `0.1`) or as a size (`"512MiB"`). None is no cap. `0.0` is the *floor*, which is the
        anchors alone, and at `"100%"` this is AdamW.
      momentum: how large tensors' momentum is stored (our extension): `"int2"`, `"int4"`,
        `"int6"`, `"int8"`, `"bfloat16"` or `"float32"`; `"rank8"`, in that many directions on each
        side of a matrix; or None for no momentum. With no budget, `"auto"` is 4 bits, 6 with
        `orthogonalize`, 8 in an oblong matrix with a side below 64, or more if `b1` needs them.
        Under a budget it is the widest format that fits, else the highest rank up to 8 that does.
        Beside a pool or sketches it passes over 6 bits.
      promotion: True or a `Promotion` keeps the paper's *pool*, which gives an exact `v` to the
        parts of the model whose lower confidence bounds earn it. The pool has what the budget
        leaves, or with no budget 5% of AdamW's state.
      orthogonalize: `"auto"` orthogonalises the Nesterov momentum of the hidden matrices, as Muon
        does. It chooses them by name, as `plan` shows, and doubles every tensor's step, so that
        AdamW's rate suits it. A mask names them instead, and doubles nothing. Leave embeddings and
        the output layer out of it; vectors, biases and scales are passed over. It takes nine
        matrix products for each matrix.
      multiply_by_parameter_scale: scale each step by the RMS of its matrix, as Adafactor does.
        The rate is then relative, about 16 times AdamW's.
      clipping_threshold: the largest RMS of a matrix's direction. `"auto"` is 1 for compressed
        tensors and none for exact ones; a number applies to both; None turns it off.
      stacked: a mask of the tensors whose first axis counts layers, as `scan` makes them, or
        `Stacked(mask, axis=1)` for other axes. It overrides what their shapes suggest.
      kernel_axes: by pattern of names, a kernel's input axes and output axes, as in
        `{"*/query/kernel": (-3, (-2, -1))}`. Its other axes count matrices, as experts do.
      pins: fixes what chosen tensors keep; see `Pins`.
      sharding: how the parameters are partitioned; see `Sharding`.
      anchor: `"factored"`, `"8bit"`, or a low rank such as `"rank4"` (section 3.3).
      alpha: blends a CountSketch of `v` into the anchor (Eq. 8): a number, a schedule,
        `"per_tensor"` (Proposition 4), `"global"` (Eq. 9), `"global_fixed_hash"` (our correction
        of it) or `"lcb"`. None keeps no sketches. With no budget they have 5% of AdamW's state.
      widths: of the sketches: `"proportional"` (the default), `"uniform"`, `"linear"`, `"sqrt"`,
        or explicit widths as an integer, a tree or a function of the parameters.
      sketch: how moments are sketched; see `Sketch`.
      radius: of a promotion's bound: `"empirical"` (our extension), or `"paper"` for Eq. 4.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> params = {"w": jnp.ones((512, 512))}
      >>> tx = dosa.dosa(0.1, budget="256KiB", weight_decay=0.5)
      >>> updates, _ = tx.update(params, tx.init(params), params)
      >>> round(float(optax.apply_updates(params, updates)["w"].mean()), 2)
      0.85
    """
    masks = {"mask": mask, "stacked": stacked, "orthogonalize": orthogonalize}
    checks.require_unscheduled(masks, (learning_rate, weight_decay, b1))
    for name, value in (("learning_rate", learning_rate), ("weight_decay", weight_decay)):
        if isinstance(value, str):
            checks.require_number(name, value, "(-inf, inf)")
    return _summed_in_float32(
        scale_by_dosa(
            budget,
            b1=b1,
            b2=b2,
            eps=eps,
            eps_root=eps_root,
            mu_dtype=mu_dtype,
            nesterov=nesterov,
            momentum=momentum,
            promotion=promotion,
            orthogonalize=orthogonalize,
            multiply_by_parameter_scale=multiply_by_parameter_scale,
            clipping_threshold=clipping_threshold,
            stacked=stacked,
            kernel_axes=kernel_axes,
            pins=pins,
            sharding=sharding,
            anchor=anchor,
            alpha=alpha,
            widths=widths,
            sketch=sketch,
            radius=radius,
        ),
        optax.add_decayed_weights(weight_decay, as_optax_mask("mask", mask)),
        optax.scale_by_learning_rate(learning_rate),
    )


def scale_by_dosa(
    budget: str | float | None = "10%",
    *,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = False,
    momentum: str | None = "auto",
    promotion: Promotion | bool = True,
    orthogonalize: Mask = None,
    multiply_by_parameter_scale: bool = False,
    clipping_threshold: ArrayLike | str | None = "auto",
    stacked: Mask = None,
    kernel_axes: KernelAxes = None,
    pins: Pins | None = None,
    sharding: Sharding | None = None,
    anchor: str = "factored",
    alpha: Alpha = None,
    widths: Widths = None,
    sketch: Sketch | None = None,
    radius: str = "empirical",
) -> optax.GradientTransformationExtraArgs:
    """The paper's optimizer: rescales gradients as Adam would, in the state that fits `budget`.

    It is the chain of `factored_anchor`, `sketch_moments`, `lcb_select` and `anchored_blend`. The
    arguments mean what they do in `dosa`. Two defaults differ: there is a budget, and a pool.

    Examples:
      >>> import dosa_optax as dosa, jax.numpy as jnp, optax
      >>> params = {"w": jnp.ones((512, 512))}
      >>> tx = optax.chain(dosa.scale_by_dosa(budget="10%"), optax.scale(-1e-3))
      >>> state = tx.init(params)
      >>> updates, state = tx.update(params, state)
      >>> float(dosa.metrics(state)["share_of_adamw"]) <= 0.1
      True
    """
    masks = {"stacked": stacked, "orthogonalize": orthogonalize}
    checks.require_unscheduled(masks, (b1, b2, eps, eps_root))
    check_hyperparameters(b1, b2, eps, eps_root)
    checks.require_static("nesterov", nesterov)
    require_anchor(anchor)
    plain_b1 = None if isinstance(b1, jax.Array) else options.known(b1)
    require_momentum(momentum, plain_b1, "auto")
    finishing = Finishing(
        alpha, ANCHOR_SHARE, clipping_threshold, orthogonalize, multiply_by_parameter_scale
    )
    pool = as_promotion(promotion)
    score = options.score_for(pool, radius)
    sketch = _sketch_options(sketch, widths, alpha, score)
    pool = None if sketch and sketch.share == 1 else pool
    cap = None if budget is None else Budget.parse(budget)
    hints, rule = Hints(stacked, kernel_axes, pins, sharding), finishing.rule
    dtype = checks.float_dtype_name("mu_dtype", mu_dtype)
    orthogonalizes = orthogonalize is not None and orthogonalize is not False
    request = Request(
        cap,
        hints,
        anchor,
        momentum,
        dtype,
        plain_b1,
        orthogonalizes,
        rule,
        sketch,
        widths,
        pool,
        score,
    )
    made_with = (
        *options.spelt(budget=cap and str(cap), momentum=momentum, mu_dtype=dtype, anchor=anchor),
        *options.spelt(alpha=rule and rule.name),
        *options.spelt(**{name: x is not None and "given" for name, x in vars(hints).items()}),
        *options.spelt_sketch(sketch, widths),
        *options.spelt_promotion(pool, score),
    )

    def init(params: Tree) -> optax.OptState:
        if not jax.tree.leaves(params):
            kinds = AnchorState, SketchState, SelectState, BlendState
            return tuple(without_parameters(kind, params) for kind in kinds)
        shapes = unpacked_shapes(params)
        first, sketches, select, last = request.divide(shapes)
        hidden = finishing.hidden(first.layout, jax.tree.structure(shapes))
        decays = options.known(b1), options.known(b2)
        first = dataclasses.replace(first, decays=decays, made_with=made_with)
        last = dataclasses.replace(last, orthogonalized=hidden.indices)
        return tuple(allocated(each, params) for each in (first, sketches, select, last))

    def update(updates: Tree, state: Tree, params: Tree = None, **_: object) -> Tree:
        stages = Stages(*state)
        if not has_parameters(updates, stages.anchor):
            return updates, state
        stages.anchor.blueprint.require_made_with(made_with)
        layout, treedef = stages.anchor.blueprint.layout, jax.tree.structure(updates)
        grads, hyper = layout.gradient_leaves(updates), Hyperparameters.of(b1, b2, eps, eps_root)
        settings = Settings(
            together=placement.shardings_are_known(layout, grads),
            forget_start=stages.blend.blueprint.momentum is not None,
            nesterov=bool(nesterov),
            promotion=(pool or Promotion()).of_a_round(),
            sliceable=placement.tiles_are_local(layout, grads),
            hidden=finishing.hidden(layout, treedef),
        )
        finish = finishing.inputs(layout, params, *jax.tree.leaves(stages.anchor.count))
        step = functools.partial(step_all, settings=settings)
        stages, _new, leaves = advance(step, stages, grads, hyper, finish, like=grads)
        updates = jax.tree.unflatten(treedef, map(Tensor.as_given, layout.tensors, leaves))
        return updates, tuple(stages)

    return optax.GradientTransformationExtraArgs(init, update)


def _sketch_options(given: object, widths: Widths, alpha: Alpha, score: Score) -> Sketch | None:
    """None if nothing reads a sketch."""
    sketch = checks.as_options("sketch", given, Sketch) or Sketch()
    check_widths(widths, sketch)
    if alpha is None and not score.reads_sketches:
        if widths is not None or given is not None:
            raise ValueError(
                "`widths` and `sketch` shape sketches that nothing would read. Ask for a blend "
                "with `alpha=`, or for Promotion(directions='sketch'), or leave them out."
            )
        return None
    if score.reads_sketches and (sketch.moments == "v" or sketch.share == 1):
        raise ValueError(
            "Promotion(directions='sketch') needs a sketch of m and a pool. It conflicts with "
            "Sketch(moments='v') and Sketch(share=1)."
        )
    return dataclasses.replace(
        sketch, moments=sketch.moments or ("mv" if score.reads_sketches else "v")
    )


def _summed_in_float32(
    first: optax.GradientTransformationExtraArgs, *rest: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """Their chain. A 16-bit update is rounded once, and at random.

    A small weight decay is far below its last bit, so rounding to nearest would lose most of it.
    """
    others = optax.chain(*rest)

    def init(params: Tree) -> Tree:
        return first.init(params), *others.init(unpacked_shapes(params))

    def update(grads: Tree, state: Tree, params: Tree = None, **extra: object) -> Tree:
        steps, own = first.update(grads, state[0], params, **extra)
        wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), steps)
        wide, later = others.update(wide, tuple(state[1:]), unpack(params), **extra)
        if not any(x.dtype in noise.SIXTEEN_BITS for x in jax.tree.leaves(steps)):
            return optax.tree.cast_like(wide, steps), (own, *later)
        (count,) = jax.tree.leaves(own[0].count)
        keys = noise.keys(count, _UPDATES)
        salts = map(noise.salt, itertools.count())

        def rounded(x: jax.Array, like: jax.Array) -> jax.Array:
            if like.dtype in noise.SIXTEEN_BITS:
                return _rounded(x, like.dtype, noise.Noise(keys, next(salts)))
            return x.astype(like.dtype)

        return jax.tree.map(rounded, wide, steps), (own, *later)

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnums=1)
def _rounded(x: jax.Array, dtype: jnp.dtype, source: noise.Noise) -> jax.Array:
    x = x.astype(jnp.float32)
    return narrow(straight_through(noise.at_random(x, dtype, source.words(x.shape)), x), dtype)
