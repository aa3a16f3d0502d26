"""Shows an example as it is learned, and the model's own replies to held-out prompts."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Sequence

import jax
import numpy as np
from tqdm import trange

import dosa_optax as dosa
from dosa_optax.finetune.data.corpus import Data, Tokens
from dosa_optax.finetune.data.templates import Tokenizer
from dosa_optax.finetune.model import llama

REPLY_TOKENS = 64
_TEXT_PROMPT_TOKENS = 16


def marked(tokenizer: Tokenizer, tokens: Tokens) -> str:
    """The learned tokens are between « and »."""
    parts = []
    for is_learned, run in itertools.groupby(zip(*tokens, strict=True), lambda pair: pair[1]):
        text = _decoded(tokenizer, [token for token, _ in run])
        parts.append(f"«{text}»" if is_learned else text)
    return "".join(parts)


def print_replies(
    config: llama.LlamaConfig, params: llama.Params, data: Data, tokenizer: Tokenizer, count: int
) -> None:
    """It takes the shortest prompts, since those are the quickest to answer."""

    def prompt(index: int) -> list[int]:
        ids, is_learned = data.corpus[index]
        return ids[: is_learned.argmax() or _TEXT_PROMPT_TOKENS].tolist()

    distinct = dict.fromkeys(tuple(prompt(index)) for index in data.heldout)
    if prompts := sorted(distinct, key=len)[:count]:
        stops = {*data.stop_tokens, tokenizer.eos_token_id}
        for given, reply in zip(prompts, complete(config, params, prompts, stops), strict=True):
            ending = "" if reply[-1] in stops else " ..."
            print(f"\n{_decoded(tokenizer, given)}«{_decoded(tokenizer, reply)}»{ending}")


def complete(
    config: llama.LlamaConfig,
    params: llama.Params,
    prompts: Sequence[Sequence[int]],
    stops: Collection[int | None],
) -> list[list[int]]:
    """The likeliest token each time. The prompts share one row, which is read anew for each."""
    spans = [len(prompt) + REPLY_TOKENS for prompt in prompts]
    tokens = np.concatenate([np.pad(prompt, (0, REPLY_TOKENS)) for prompt in prompts])[None]
    positions = np.concatenate([np.arange(span) for span in spans])[None]
    last = np.cumsum(spans) - REPLY_TOKENS - 1
    config = dataclasses.replace(config, fused_attention=False)

    @jax.jit
    @dosa.unpacking
    def likeliest(params: llama.Params, tokens: jax.Array, places: jax.Array) -> jax.Array:
        return llama.logits(config, params, llama.Rows(tokens, tokens, positions), places)[
            0
        ].argmax(-1)

    replies: list[list[int]] = [[] for _ in prompts]
    for length in trange(REPLY_TOKENS, desc="replying", leave=False, delay=2):
        if not (going := [k for k, x in enumerate(replies) if not x or x[-1] not in stops]):
            break
        chosen = np.asarray(likeliest(params, tokens, last + length)).tolist()
        tokens[0, last + length + 1] = chosen
        for index in going:
            replies[index].append(chosen[index])
    return replies


def _decoded(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Control characters are spelled out, so that data cannot drive the terminal."""
    text = str(tokenizer.decode([*map(int, ids)], clean_up_tokenization_spaces=False))
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
