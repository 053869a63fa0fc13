"""Calls, reasoning and the token that ends a turn, under templates of every style."""

import re

import pytest

from MaxText.errors import Refusal
from tests.chat import styles
from tests.chat.material import exchange, turn
from tests.chat.styles import LIKE_DEEPSEEK, LIKE_GLM, LIKE_GPT_OSS, LIKE_PHI3, LIKE_QWEN3

TOOLS = [{"type": "function", "function": {"name": "go"}}]


def calling(*arguments, **fields):
    calls = [{"type": "function", "function": {"name": "go", "arguments": own}} for own in arguments]
    return turn("assistant", None, tool_calls=calls, **fields)


def read(folder, template, messages, **fields):
    return styles.read(folder, [{"messages": messages} | fields], chat_template=template)


@pytest.mark.parametrize("arguments", ['{"to": "sea"}', {"to": "sea"}], ids=["text", "object"])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (LIKE_QWEN3, 'u:q<eos><|assistant|>«(go {"to": "sea"})<eos>»t:wet<eos><|assistant|>«a<eos>»'),
        (LIKE_DEEPSEEK, '<|user|>q<|assistant|>«(function go {"to": "sea"})<eos>»[result]wet[/result]«a<eos>»'),
        (LIKE_GLM, "<|user|>q<|assistant|>«<call>go to=sea</call><|observation|>»wet<|assistant|>«a<|user|>»"),
        (
            LIKE_GPT_OSS,
            'u:q<|end|><|assistant|>«to=go {"to": "sea"}<|call|>»t:wet<|end|><|assistant|>«final:a<|return|>»',
        ),
    ],
    ids=["qwen3", "deepseek", "glm", "gpt-oss"],
)
def test_a_call_is_encoded_once_and_has_a_loss(tmp_path, template, expected, arguments):
    messages = [turn("user", "q"), calling(arguments), turn("tool", "wet"), turn("assistant", "a")]
    assert read(tmp_path, template, messages) == [expected]


def test_several_calls_in_a_last_turn_all_have_a_loss_and_an_end(tmp_path):
    rows = read(tmp_path, LIKE_GLM, [turn("user", "q"), calling({"to": "sea"}, {})], tools=TOOLS)
    assert rows == ["[go]<|user|>q<|assistant|>«<call>go to=sea</call><call>go</call><|observation|>»"]


def test_a_result_that_is_an_object_is_written_as_json(tmp_path):
    messages = [turn("user", "q"), calling({}), turn("tool", {"wet": True}), turn("assistant", "a")]
    assert 't:{"wet": true}<eos>' in read(tmp_path, LIKE_QWEN3, messages)[0]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (LIKE_QWEN3, "«<think>hm</think>a<eos>»"),
        (LIKE_GPT_OSS, "«analysis:hm<|end|><|assistant|>final:a<|return|>»"),
        ("chatml", "«<think>\nhm\n</think>\na<|im_end|>»\n"),
    ],
    ids=["qwen3", "gpt-oss", "built in"],
)
def test_reasoning_goes_into_the_field_that_the_template_reads(tmp_path, template, expected, field):
    (row,) = read(tmp_path, template, [turn("user", "q"), turn("assistant", "a", **{field: "hm"})])
    assert row[row.index("«") :] == expected


@pytest.mark.parametrize(
    "first", [turn("assistant", "a", reasoning="hm"), turn("assistant", "<think>hm</think>a")], ids=["field", "inline"]
)
def test_reasoning_that_a_template_drops_from_earlier_turns_is_learned_where_its_turn_is_the_last(tmp_path, first):
    messages = [turn("user", "q"), first, turn("user", "r"), turn("assistant", "b", reasoning="so")]
    assert read(tmp_path, LIKE_QWEN3, messages) == [
        "u:q<eos><|assistant|>«<think>hm</think>a<eos>»",
        "u:q<eos><|assistant|>a<eos>u:r<eos><|assistant|>«<think>so</think>b<eos>»",
    ]


@pytest.mark.parametrize(
    ("template", "messages", "fields", "message"),
    [
        (LIKE_PHI3, [turn("user", "q"), calling({})], {}, "whose tool_calls the chat template leaves out: 'go'"),
        (LIKE_PHI3, exchange("q", "a"), {"tools": TOOLS}, "has tools, which the chat template leaves out"),
        (LIKE_PHI3, [turn("tool", "wet"), *exchange("q", "a")], {}, "role tool whose content the chat template"),
        (LIKE_PHI3, [turn("user", "q"), turn("assistant", "a", reasoning="hm")], {}, "whose reasoning the chat"),
        (LIKE_GPT_OSS, [turn("user", "q"), calling({}, {})], {}, "whose tool_calls the chat template leaves out"),
        (LIKE_QWEN3, [turn("user", "q"), calling("to sea")], {}, "arguments 'to sea', which are no JSON object"),
    ],
    ids=["call", "tools", "result", "reasoning", "second call", "arguments"],
)
def test_a_text_that_the_template_leaves_out_is_refused(tmp_path, template, messages, fields, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        read(tmp_path, template, messages, **fields)


def loop(answer, end):
    turns = "{% if m.role == 'user' %}u:{{ m.content }}{% else %}a:" + answer + "{% endif %}" + end
    return "{% for m in messages %}" + turns + "{% endfor %}{{ 'a:' if add_generation_prompt }}"


BLOCK = "{% generation %}{{ m.content }}{% endgeneration %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (loop(BLOCK + " ", "<eos>"), ["u:q<eos>a:«x <eos>»u:r<eos>a:«y <eos>»"]),
        (loop(BLOCK, "{{ '\\n' }}<|end|>"), ["u:q\n<|end|>a:«x\n<|end|>»u:r\n<|end|>a:«y\n<|end|>»"]),
        (loop(BLOCK, ";"), ["u:q;a:«x;<eos>»", "u:q;a:x;u:r;a:«y;<eos>»"]),
        (loop("{{ m.content }}", ";"), ["u:q;a:«x;<eos>»", "u:q;a:x;u:r;a:«y;<eos>»"]),
        (loop("{{ m.content }}", "{{ '<eos>' if loop.last }}"), ["u:qa:«x<eos>»", "u:qa:xu:ra:«y<eos>»"]),
        (LIKE_GLM, ["<|user|>q<|assistant|>«x<|user|>»r<|assistant|>«y<|user|>»"]),
    ],
    ids=["a space", "a line break", "blocks and none", "none", "the last alone", "the next header"],
)
def test_every_answer_ends_with_a_token_that_has_a_loss(tmp_path, template, expected):
    assert read(tmp_path, template, exchange("q", "x") + exchange("r", "y")) == expected


def test_a_call_outside_the_generation_block_has_a_loss(tmp_path):
    template = loop(BLOCK + "{% for c in m.tool_calls or [] %}({{ c.function | tojson }}){% endfor %}", "<eos>")
    rows = read(tmp_path, template, [turn("user", "q"), calling({}) | {"content": "x"}])
    assert rows == ['u:q<eos>a:«x({"name": "go", "arguments": {}})<eos>»']


def test_a_further_field_of_a_turn_must_be_written_and_not_merely_named_in_the_template(tmp_path):
    template = loop("{{ m.plan }}{{ m.content }}{{ 'hint' if false }}", "<eos>")
    assert read(tmp_path, template, [turn("user", "q"), turn("assistant", "x", plan="p")]) == ["u:q<eos>a:«px<eos>»"]
    with pytest.raises(Refusal, match="turn 2 has the field hint='h'"):
        read(tmp_path, template, [turn("user", "q"), turn("assistant", "x", hint="h")])
