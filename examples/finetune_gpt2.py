"""Fine-tunes a pretrained GPT-2."""

import contextlib
import dataclasses
import functools
import json
import math
import operator
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import flax.linen as nn
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import safetensors.numpy
import transformers
import tyro
from tqdm import trange

import dosa_optax as dosa

Tree: TypeAlias = optax.Params
FILES = ("config.json", "model.safetensors", "tokenizer.json")
_HUB_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
}
# Settings that other checkpoints change and `GPT2` does not implement.
_REQUIRED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
_STORED_NAMES = {
    "tokens": "wte",
    "positions": "wpe.weight",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
    "final_norm": "ln_f",
    "embedding": "weight",
    "kernel": "weight",
    "scale": "weight",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Fine-tunes GPT-2 on WikiText's raw files, or on your own text."""

    text: tuple[Path, ...]
    """Text files to train on, such as wiki.train.raw."""
    heldout_text: tuple[Path, ...] = ()
    """Text files to evaluate on. Without them, the last tenth of --text is held out."""
    model: str = "distilgpt2"
    """distilgpt2, gpt2, gpt2-medium, another name on the Hugging Face Hub, or a folder."""
    learning_rate: float = 1e-4
    steps: int = 50
    batch_size: int = 2
    context: int = 128
    """Tokens in a training window."""
    heldout_windows: int = 32
    """Evaluate on at most this many windows, spread evenly over the held-out text."""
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


class GPTConfig(NamedTuple):
    vocabulary: int
    context: int
    width: int
    depth: int
    heads: int
    norm_epsilon: float
    mlp_width: int | None


class Block(nn.Module):
    config: GPTConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, epsilon = self.config.width, self.config.norm_epsilon
        qkv = nn.Dense(3 * width, name="qkv")(nn.LayerNorm(epsilon, name="attention_norm")(x))
        query, key, value = jnp.unstack(qkv.reshape(*x.shape[:2], 3, self.config.heads, -1), axis=2)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += nn.Dense(width, name="attention_out")(attended.reshape(x.shape))
        mlp_in = nn.Dense(self.config.mlp_width or 4 * width, name="mlp_in")
        hidden = nn.gelu(mlp_in(nn.LayerNorm(epsilon, name="mlp_norm")(x)))
        return x + nn.Dense(width, name="mlp_out")(hidden)


class GPT2(nn.Module):
    """Maps tokens `[batch, length]` to next-token logits. It has no dropout."""

    config: GPTConfig

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        config = self.config
        embedding = nn.Embed(config.vocabulary, config.width, name="tokens")
        positions = self.param("positions", nn.initializers.zeros, (config.context, config.width))
        x = embedding(tokens) + positions[: tokens.shape[1]]
        for index in range(config.depth):
            x = Block(config, name=f"block_{index}")(x)
        return embedding.attend(nn.LayerNorm(config.norm_epsilon, name="final_norm")(x))


class State(NamedTuple):
    params: Tree
    model_state: Tree
    opt_state: optax.OptState


def make_optimizer(options: Options) -> optax.GradientTransformation:
    peak, warmup, decay = options.learning_rate, options.steps // 20, options.weight_decay
    rise = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
    fall = optax.linear_schedule(peak, 0.0, options.steps - warmup)
    rate = optax.join_schedules([rise, fall], [warmup])
    if options.optimizer == "dosa":
        tx = dosa.dosa(rate, weight_decay=decay, budget=options.budget, promotion=True)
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
        tx = make_optimizer(options)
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


def find_model(name: str) -> Path:
    """A folder that holds `FILES`, downloaded if need be."""
    try:
        if not (folder := Path(name)).is_dir():
            repository = _HUB_NAMES.get(name, name)
            folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=[*FILES]))
    except (OSError, ValueError) as error:
        sys.exit(f"--model: {name} is not a folder, and could not be downloaded.\n{error}")
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        sys.exit(f"--model: {folder} lacks {', '.join(missing)}. Save it with its tokenizer.")
    return folder


def load_config(folder: Path) -> GPTConfig:
    stored = json.loads((folder / "config.json").read_bytes())
    for name, required in _REQUIRED_SETTINGS.items():
        if stored.get(name, required) != required:
            sys.exit(f"--model has {name}={stored[name]!r}. Choose a plain GPT-2 model.")
    sizes = "vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "layer_norm_epsilon"
    return GPTConfig._make([*(stored[name] for name in sizes), stored.get("n_inner")])


def load_params(folder: Path, config: GPTConfig) -> Tree:
    """In float32. GPT-2 stores kernels as `[in, out]`, like Flax."""
    try:
        stored = safetensors.numpy.load_file(folder / "model.safetensors")
    except safetensors.SafetensorError as error:
        sys.exit(f"--model: the weights' file is damaged ({error}). Download it again.")
    stored = {name.removeprefix("transformer."): array for name, array in stored.items()}
    if (head := stored.get("lm_head.weight")) is not None and np.array_equal(
        stored.setdefault("wte.weight", head), head
    ):
        del stored["lm_head.weight"]

    def load(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> jax.Array:
        name = ".".join(_STORED_NAMES.get(x.key, x.key.replace("block_", "h.")) for x in path)
        if name not in stored or stored[name].shape != like.shape or stored[name].dtype.kind == "i":
            sys.exit(f"--model has no {name} of shape {like.shape} in floating point.")
        return jnp.asarray(stored.pop(name), jnp.float32)

    shapes = jax.eval_shape(GPT2(config).init, jax.random.key(0), np.zeros((1, 1), np.int32))
    params = jax.tree.map_with_path(load, shapes["params"])
    if unread := [x for x in stored if not x.endswith((".attn.bias", ".attn.masked_bias"))]:
        sys.exit(f"--model holds tensors that would go unread: {unread[0]}. Choose a plain GPT-2.")
    return params


def tokenize(folder: Path, text: str) -> np.ndarray:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    # In pieces, because a Python list of WikiText-103's tokens would take gigabytes.
    pieces = (x[0] for x in re.finditer(r"(?s).{1,1000000}[^\n]*", text))
    return np.concatenate(
        [np.array(tokenizer.encode(x, add_special_tokens=False), np.int32) for x in pieces]
    )


def main(options: Options) -> State:
    # Read the text first, so that a wrong path fails before a long download.
    if not (text := read_text(options.text)):
        sys.exit("--text needs at least one file.")
    heldout_text = read_text(options.heldout_text)
    config = load_config(folder := find_model(options.model))
    if options.context > config.context:
        sys.exit(f"--context must be at most {config.context} for this model.")
    tokens = tokenize(folder, text)
    parts = (
        [tokens, tokenize(folder, heldout_text)]
        if heldout_text
        else np.split(tokens, [len(tokens) - len(tokens) // 10])
    )
    examples, heldout = (windows(part, options.context) for part in parts)
    # JAX reads past the end of an embedding without an error.
    if (largest := max(part.max() for part in parts)) >= config.vocabulary:
        sys.exit(f"--model: the tokenizer gives token {largest}, which the embedding lacks.")
    count = min(options.heldout_windows, len(heldout))
    heldout = heldout[np.linspace(0, len(heldout) - 1, count, dtype=int)]

    @jax.jit
    def loss_fn(params: Tree, _: None, batch: jax.Array, key: None) -> tuple[jax.Array, None]:
        logits: Any = GPT2(config).apply({"params": params}, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean(), None

    def evaluate(state: State) -> dict[str, float]:
        loss = np.mean([loss_fn(state.params, None, row[None], None)[0] for row in heldout])
        return {"loss": float(loss), "perplexity": float(np.exp(loss))}

    state = State(load_params(folder, config), None, None)
    return train(options, loss_fn, evaluate, state, examples)


if __name__ == "__main__":
    main(tyro.cli(Options))
