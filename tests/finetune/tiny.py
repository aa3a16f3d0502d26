"""A tiny model, a tokenizer with a token to a character, and templates that act like real ones."""

import json
import string

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

from dosa_optax.finetune.model import settings, weights

SPECIAL = ["<s>", "<user>", "<assistant>", "<system>", "<tool>", "</s>"]
VOCABULARY = [*SPECIAL, *string.printable]
_PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
APPENDING = (
    "<s>{% for tool in tools or [] %}{{ tool | tojson }}:{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}</s>{{ '\\n' }}{% endfor %}"
) + _PROMPT
# As Qwen3's does, it keeps the reasoning of the last reply only.
FORGETTING = (
    "{% for m in messages %}<{{ m.role }}>"
    "{{ m.content if loop.last else m.content.split('|')[-1] }}</s>{% endfor %}"
) + _PROMPT
# As Mistral's does, it shows the system message only inside a last message from the user.
MOVING = (
    "{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'user' %}[{% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }}:{% endif %}{{ m.content }}]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
# As DeepSeek-R1's does, it cuts the thinking out of every reply.
CUTTING = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
) + _PROMPT
# As Qwen2.5's does, it knows only some roles.
CHOOSY = APPENDING.replace(
    "in messages", "in messages if m.role in ('system', 'user', 'assistant')"
)
SETTINGS = {
    "model_type": "llama",
    "vocab_size": 112,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def save_model(folder, template=APPENDING, seed=0, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SETTINGS | changes))
    rng = np.random.default_rng(seed)
    arrays = {
        name: ((len(shape) == 1) + 0.1 * rng.normal(size=shape)).astype(jnp.bfloat16)
        for name, _, _, shape in weights.pieces(settings.read(folder))
    }
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    save_tokenizer(folder, template)
    return folder


def save_tokenizer(folder, template=APPENDING, end="</s>"):
    """Like Llama's, it adds a first token of its own unless told not to."""
    numbers = {token: number for number, token in enumerate(VOCABULARY)}
    stored = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, []))
    stored.decoder = tokenizers.decoders.Fuse()
    stored.add_special_tokens(SPECIAL)
    stored.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    stored.save(str(folder / "tokenizer.json"))
    given = {"tokenizer_class": "TokenizersBackend", "chat_template": template, "eos_token": end}
    (folder / "tokenizer_config.json").write_text(json.dumps(given))


def chat(*contents, system=None):
    """A record in which the user and the assistant take turns."""
    first = [{"role": "system", "content": system}] if system else []
    turns = [{"role": ("user", "assistant")[k % 2], "content": x} for k, x in enumerate(contents)]
    return {"messages": first + turns}


def write_lines(path, *records):
    lines = (each if isinstance(each, str) else json.dumps(each) for each in records)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path
