import datetime

import pytest

from dosa_optax.finetune.errors import InputError
from tests.finetune import tiny
from tests.finetune.tiny import chat

HELLO = chat("hi", "yo")
USER, ASSISTANT = HELLO["messages"]
CALL = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
OPENING = tiny.CUTTING.replace("<assistant>", "<assistant><think>{{ '\\n' }}")


def test_a_template_that_rewrites_earlier_turns_gives_each_reply_its_own_prompt(show):
    assert show(chat("a", "hm|b", "c", "ah|d"), template=tiny.FORGETTING) == [
        "<user>a</s><assistant>«hm|b</s>»",
        "<user>a</s><assistant>b</s><user>c</s><assistant>«ah|d</s>»",
    ]
    assert show(chat("a", "b", "c", "d", system="S"), template=tiny.MOVING) == [
        "[S:a]«b</s>»",
        "[a]b</s>[S:c]«d</s>»",
    ]


def test_thinking_that_the_template_cuts_is_learned(show):
    thought = chat("hi", "<think>\nhm\n</think>\n\nyo")
    apart = {"messages": [USER, ASSISTANT | {"reasoning_content": "hm"}]}
    assert show(thought, apart, template=tiny.CUTTING) == 2 * [
        "<user>hi</s><assistant>«<think>\nhm\n</think>\n\nyo</s>»"
    ]
    assert show(thought, apart, chat("hi", "hm\n</think>\n\nyo"), template=OPENING) == 3 * [
        "<user>hi</s><assistant><think>\n«hm\n</think>\n\nyo</s>»"
    ]


def test_a_lines_variables_reach_the_template(show):
    # As Qwen3's does, it writes an empty thought, and puts that in the prompt if told not to think.
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ '()' if m.role == 'assistant' }}{{ m.content }}"
        "</s>{% endfor %}{% if add_generation_prompt %}<assistant>"
        "{{ '()' if enable_thinking is false }}{% endif %}"
    )
    assert show(
        HELLO | {"chat_template_kwargs": {"enable_thinking": False}}, template=template
    ) == ["<user>hi</s><assistant>()«yo</s>»"]


def test_a_developer_speaks_as_the_system_unless_the_template_knows_the_role(show):
    record = {"messages": [{"role": "developer", "content": "D"}, USER, ASSISTANT]}
    assert show(record, template=tiny.CHOOSY) == show(chat("hi", "yo", system="D"))
    assert "<developer>D" in show(record, template=tiny.CHOOSY.replace("system", "developer"))[0]


def test_a_template_that_wants_arguments_as_a_string_gets_one(show):
    template = tiny.APPENDING.replace(
        "call.function.arguments | tojson", "'' + call.function.arguments"
    )
    assert show({"messages": [USER, CALL]}, template=template) == show({"messages": [USER, CALL]})


def test_a_template_prints_the_runs_date(show):
    template = '{% if strftime_now is defined %}{{ strftime_now("%d %b %Y") }}{% endif %}'
    (shown,) = show(HELLO, template=template + tiny.APPENDING, date=datetime.date(2001, 2, 3))
    assert shown.startswith("03 Feb 2001<s>")


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (None, HELLO, "no chat template.*--chat-template"),
        ("{{ raise_exception('Roles must alternate') }}", HELLO, "line 1 .*Roles must alternate"),
        (tiny.APPENDING.replace("<assistant>", "<assistant>?"), HELLO, "line 1 .*not continue"),
        (tiny.APPENDING.replace("</s>", "END"), HELLO, "line 1 .*would never stop"),
        (tiny.APPENDING.replace("m.content", "m.content[:3]"), chat("a", "long"), "a part of"),
        (OPENING, HELLO, "line 1 .*has no </think>"),
        (tiny.FORGETTING, {"messages": [USER, CALL]}, 'line 1 .*out the "tool_calls"'),
        (tiny.FORGETTING, HELLO | {"tools": [{"name": "f"}]}, 'line 1 .*leaves out "tools"'),
        (
            tiny.CHOOSY,
            {"messages": [USER, CALL, {"role": "tool", "content": "hi"}, ASSISTANT]},
            'line 1 .*leaves out message 3, from "tool"',
        ),
        (
            tiny.MOVING,
            {"messages": [USER, {"role": "system", "content": "hi"}, USER, ASSISTANT]},
            'line 1 .*leaves out message 2, from "system"',
        ),
    ],
)
def test_a_template_that_cannot_serve_is_refused(show, template, record, cause):
    with pytest.raises(InputError, match=cause):
        show(record, template=template)
