"""A tokenizer with one token to a character, and chat templates that behave like real ones."""

import json
import string

import tokenizers

SPECIAL = ["<s>", "<user>", "<assistant>", "<system>", "<tool>", "</s>"]
VOCABULARY = [*SPECIAL, *string.printable]
_PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
APPENDING = (
    "<s>{% for tool in tools or [] %}{{ tool.name }}:{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].name }}(){% endif %}</s>{{ '\\n' }}{% endfor %}"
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


def save_tokenizer(folder, template=APPENDING):
    """Like Llama's, it adds a first token of its own unless told not to."""
    numbers = {token: number for number, token in enumerate(VOCABULARY)}
    stored = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, []))
    stored.add_special_tokens(SPECIAL)
    stored.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    stored.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def chat(*contents, system=None):
    """A record in which the user and the assistant take turns."""
    first = [{"role": "system", "content": system}] if system else []
    turns = [{"role": ("user", "assistant")[k % 2], "content": x} for k, x in enumerate(contents)]
    return {"messages": first + turns}


def write_lines(path, *records):
    lines = (each if isinstance(each, str) else json.dumps(each) for each in records)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path
