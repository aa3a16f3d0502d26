"""Trains a small transformer with its batch, weights and state sharded over every device.

Without several accelerators, try it on virtual ones:

JAX_NUM_CPU_DEVICES=4 python -m examples.train_fsdp --steps 100
"""

import contextlib
import dataclasses
import functools
import json
import math
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import tyro
from jax.sharding import AxisType, NamedSharding
from tqdm import trange

import dosa_optax as dosa

Tree: TypeAlias = optax.Params
AXIS = "data"
HEADS = 4
INIT = nn.initializers.normal(0.02)
Dense = functools.partial(nn.Dense, use_bias=False, kernel_init=INIT)
Norm = functools.partial(nn.LayerNorm, 1e-5, use_bias=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Trains a byte-level transformer on Python's help pages, or on your own text."""

    text: tuple[Path, ...] = ()
    """Text files to train on instead. The last tenth is held out."""
    context: int = 32
    """Bytes in a training window."""
    width: int = 128
    """A multiple of 4."""
    depth: int = 2
    learning_rate: float = 3e-3
    steps: int = 1000
    batch_size: int = 16
    optimizer: Literal["dosa", "adamw", "adafactor"] = "dosa"
    budget: str = "10%"
    """DOSA's state: a share of AdamW's, such as 10%, or a size, such as 512MiB."""
    weight_decay: float = 0.01
    seed: int = 0
    output: Path | None = None
    """A folder for checkpoints and results.json. The same command then resumes from it."""
    checkpoint_every: int = 200

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            may_be_zero = name in ("seed", "weight_decay")
            if isinstance(value, int | float) and not (value >= 0 if may_be_zero else value > 0):
                least = "zero or more" if may_be_zero else "positive"
                sys.exit(f"--{name.replace('_', '-')} must be {least}, got {value}.")
        if self.width % HEADS:
            sys.exit(f"--width must be a multiple of {HEADS}, got {self.width}.")


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        qkv = Dense(3 * width, name="qkv")(Norm(name="attention_norm")(x))
        query, key, value = jnp.unstack(qkv.reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += Dense(width, name="attention_out")(attended.reshape(x.shape))
        hidden = nn.gelu(Dense(4 * width, name="mlp_in")(Norm(name="mlp_norm")(x)))
        return x + Dense(width, name="mlp_out")(hidden)


class Transformer(nn.Module):
    width: int
    depth: int

    @nn.compact
    def __call__(self, windows: jax.Array) -> jax.Array:
        """The mean cross-entropy, in nats, of each window's bytes after its first."""
        x = nn.Embed(256, self.width, embedding_init=INIT, name="tokens")(windows[:, :-1])
        x += self.param("positions", INIT, x.shape[1:])
        for index in range(self.depth):
            x = Block(name=f"block_{index}")(x)
        logits = Dense(256, name="head")(Norm(name="final_norm")(x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


class State(NamedTuple):
    params: Tree
    model_state: Tree
    opt_state: optax.OptState


def make_optimizer(
    options: Options, sharding: dosa.Sharding | None
) -> optax.GradientTransformation:
    peak, warmup, decay = options.learning_rate, options.steps // 20, options.weight_decay
    rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
    fall = optax.linear_schedule(peak, 0.0, options.steps - warmup)
    rate = optax.join_schedules([rise, fall], [warmup])
    if options.optimizer == "dosa":
        tx = dosa.dosa(
            rate, weight_decay=decay, budget=options.budget, promotion=True, sharding=sharding
        )
    elif options.optimizer == "adamw":
        tx = optax.adamw(rate, weight_decay=decay)
    else:
        # Set up so that the rate and the weight decay mean what they do for the other two.
        plain = optax.adafactor(min_dim_size_to_factor=2, multiply_by_parameter_scale=False)
        tx = optax.chain(plain, optax.add_decayed_weights(-decay), optax.scale_by_schedule(rate))
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


def restore(
    manager: ocp.CheckpointManager,
    settings: dict[str, object],
    tx: optax.GradientTransformation,
    state: State,
) -> State:
    step = manager.latest_step()
    saved = manager.restore(step, args=ocp.args.Composite(settings=ocp.args.JsonRestore()))[
        "settings"
    ]
    for name, value in settings.items():
        if saved.get(name, value) != value:
            sys.exit(f"--output holds a run with {name} {saved[name]}, not {value}.")
    if is_dosa := settings["optimizer"] == "dosa":
        # Read as plain arrays, the state of any release opens.
        folder = manager.directory / str(step) / "state"
        stored = ocp.StandardCheckpointer().metadata(folder).item_metadata.tree["opt_state"]
        state = state._replace(opt_state=jax.tree.map(lambda x: np.empty(x.shape, x.dtype), stored))
    state = manager.restore(step, args=ocp.args.Composite(state=ocp.args.StandardRestore(state)))[
        "state"
    ]
    return (
        state._replace(opt_state=dosa.migrate(state.opt_state, tx, state.params))
        if is_dosa
        else state
    )


def train(
    options: Options,
    loss_fn: Callable[..., tuple[jax.Array, Tree]],
    evaluate: Callable[[State], dict[str, float]],
    state: State,
    examples: Tree,
    sharding: dosa.Sharding | None = None,
) -> State:
    """`loss_fn` maps `(params, model_state, batch, key)` to `(loss, model_state)`."""

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(state: State, batch: Tree, step: int) -> tuple[State, jax.Array]:
        key = jax.random.fold_in(jax.random.key(options.seed), step)
        (loss, model_state), grads = jax.value_and_grad(loss_fn, has_aux=True)(
            state.params, state.model_state, batch, key
        )
        updates, opt_state = tx.update(grads, state.opt_state, state.params)
        return State(optax.apply_updates(state.params, updates), model_state, opt_state), loss

    count, size = len(jax.tree.leaves(examples)[0]), options.batch_size
    if count < size:
        sys.exit(f"--batch-size is {size}, but the data make only {count} examples. Lower it.")
    try:
        tx = make_optimizer(options, sharding)
        state = state._replace(opt_state=jax.jit(tx.init)(state.params))
    except ValueError as error:
        sys.exit(f"--budget: {error}")
    settings = json.loads(json.dumps(vars(options), default=str))
    del settings["output"], settings["checkpoint_every"]
    before, done = evaluate(state), 0
    policy = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
    with contextlib.ExitStack() as stack:
        if options.output:
            manager = ocp.CheckpointManager(
                options.output.resolve() / "checkpoints", options=policy
            )
            if done := stack.enter_context(manager).latest_step() or 0:
                state = restore(manager, settings, tx, state)
        for step in (bar := trange(done + 1, options.steps + 1, mininterval=1)):
            # A step's batch does not depend on where the run resumed.
            epoch, place = divmod(step - 1, count // size)
            if place == 0 or step == done + 1:
                order = np.random.default_rng([options.seed, epoch]).permutation(count)
            rows = operator.itemgetter(order[place * size : (place + 1) * size])
            state, loss = advance(state, jax.tree.map(rows, examples), step)
            bar.set_postfix(loss=float(loss), refresh=False)
            if not math.isfinite(loss):
                sys.exit(f"The loss is {loss} at step {step}. Lower --learning-rate.")
            if options.output and (step == options.steps or step % options.checkpoint_every == 0):
                items = ocp.args.StandardSave(state), ocp.args.JsonSave(settings)
                manager.save(step, args=ocp.args.Composite(state=items[0], settings=items[1]))

    after = evaluate(state)
    for name, value in after.items():
        print(f"held-out {name}: {value:.4f} (before training: {before[name]:.4f})")
    used = sum(x.nbytes for x in jax.tree.leaves(state.opt_state))
    adamw = 8 * sum(x.size for x in jax.tree.leaves(state.params))
    print(f"optimizer state: {used:,} bytes, {used / adamw:.1%} of AdamW's {adamw:,}")
    if options.optimizer == "dosa":
        print(dosa.report(state.opt_state, state.params))
    if options.output and not (path := options.output / "results.json").exists():
        results = {"settings": settings, "heldout_before": before, "heldout": after}
        path.write_text(json.dumps(results | {"state_bytes": used, "adamw_state_bytes": adamw}))
    return state


def read_text(paths: tuple[Path, ...]) -> str:
    texts = []
    for path in paths:
        try:
            # The standard library's reader of Unicode's signatures. Legacy code pages have none.
            texts.append(path.read_text(json.detect_encoding(path.read_bytes())))
        except (OSError, UnicodeError) as error:
            sys.exit(f"Cannot read {path} ({error}). Pass plain text, saved as UTF-8.")
        if "\0" in texts[-1] or not texts[-1].strip():
            sys.exit(f"{path} is empty or is not plain text. Unpack or export it.")
    return "\n".join(texts)


def windows(tokens: np.ndarray, context: int) -> np.ndarray:
    """Rows of `context + 1` tokens, overlapping by one so that each token is predicted once."""
    if len(tokens) <= context:
        sys.exit(
            f"A part of the text has only {len(tokens)} tokens. Pass more, or lower --context."
        )
    return np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]


def fsdp_spec(param: jax.Array, devices: int) -> jax.P:
    """Shards a matrix along the first axis that the devices divide."""
    for axis, size in enumerate(param.shape):
        if param.ndim > 1 and size % devices == 0:
            return jax.P(*[None] * axis, AXIS)
    return jax.P()


def python_help_pages() -> str:
    # Several topics repeat others. Repeated paragraphs would leak into the held-out text.
    paragraphs = (paragraph for page in topics.values() for paragraph in page.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def main(options: Options) -> State:
    corpus = read_text(options.text) if options.text else python_help_pages()
    tokens = np.frombuffer(corpus.encode(), np.uint8).astype(np.int32)
    parts = np.split(tokens, [len(tokens) - len(tokens) // 10])
    examples, heldout = (windows(part, options.context) for part in parts)
    model = Transformer(options.width, options.depth)
    params = jax.jit(model.init)(jax.random.key(options.seed), examples[:1])["params"]
    apply = jax.jit(model.apply)

    def loss_fn(params: Tree, _: None, batch: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        batch = jax.lax.with_sharding_constraint(batch, jax.P(AXIS))
        return apply({"params": params}, batch), None

    def evaluate(state: State) -> dict[str, float]:
        parts = np.split(heldout, range(options.batch_size, len(heldout), options.batch_size))
        total = sum(len(part) * apply({"params": state.params}, part) for part in parts)
        return {"loss": float(total) / len(heldout)}

    if options.batch_size % (devices := jax.device_count()):
        sys.exit(f"--batch-size must be a multiple of the {devices} devices.")
    mesh = jax.make_mesh((devices,), (AXIS,), (AxisType.Auto,))
    specs = jax.tree.map(lambda param: fsdp_spec(param, devices), params)
    params = jax.device_put(params, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    # The default of 8 stripes suits 1, 2, 4 or 8 devices, and checkpoints move among them.
    sharding = dosa.Sharding(specs, stripes=math.lcm(8, devices))
    with jax.set_mesh(mesh):
        state = train(options, loss_fn, evaluate, State(params, None, None), examples, sharding)
    on_each = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(state.opt_state))
    print(f"optimizer state on each device: {on_each:,} bytes")
    return state


if __name__ == "__main__":
    main(tyro.cli(Options))
