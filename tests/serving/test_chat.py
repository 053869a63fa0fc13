"""/v1/chat/completions, through OpenAI's own client."""

import json

import pytest

from MaxText.inference.chat import tool_calls_in
from MaxText.serving.requests import ChatRequest, HttpError
from tests.chat import material
from tests.chat.conftest import base
from tests.chat.material import exchange, turn
from tests.serving.test_app import serving

__all__ = ["base"]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def client_of(server):
    import openai

    return openai.OpenAI(base_url=f"http://{server[0]}:{server[1]}/v1", api_key="none", max_retries=0)


@pytest.mark.peer
def test_the_answer_is_the_greedy_one_of_transformers_whether_streamed_or_not():
    import openai
    import transformers

    messages = [turn("system", "Be brief."), *exchange("Hi", "Hello!"), turn("user", "What is the capital of France?")]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    made = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    expected = tokenizer.decode(made, skip_special_tokens=True)

    with serving(f"hf://{SMOL}", dtype="float32", serve_slots=2) as server:
        client = client_of(server)
        asked = {"model": client.models.retrieve(SMOL).id, "messages": messages, "temperature": 0}
        answer = client.chat.completions.create(**asked, logprobs=True, top_logprobs=2)
        choice = answer.choices[0]
        assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected, "stop")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (prompt["input_ids"].shape[1], len(made))
        assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == expected
        assert all(entry.top_logprobs[0].token == entry.token for entry in choice.logprobs.content)
        type(answer).model_validate(answer.to_dict())  # The client's classes are made from the specification.

        *parts, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
        assert "".join(part.choices[0].delta.content or "" for part in parts) == expected
        assert (parts[0].choices[0].delta.role, parts[-1].choices[0].finish_reason) == ("assistant", "stop")
        assert len(parts) > 3 and last.usage == answer.usage
        for part in parts:
            type(part).model_validate(part.to_dict())
        assert client.chat.completions.create(**asked, max_completion_tokens=2).choices[0].finish_reason == "length"

        faults = {
            "messages, turn 2 has the role 'robot'": {"messages": [turn("user", "a"), turn("robot", "b")]},
            "messages has an empty conversation": {"messages": []},
            "tools, which the chat template does not read": {"tools": material.TOOLS},
            "exceed the context": {"max_tokens": 10**6},
        }
        for message, fields in faults.items():
            with pytest.raises(openai.BadRequestError, match=message) as caught:
                client.chat.completions.create(**asked | {"max_tokens": 1} | fields)
            assert caught.value.param == "messages"

        def prompt_tokens(result):
            fields = {"messages": [turn("tool", result)], "max_tokens": 1}
            return client.chat.completions.create(**asked | fields).usage.prompt_tokens

        assert prompt_tokens({"a": 1}) == prompt_tokens('{"a": 1}')  # A result that is an object is written as JSON.


@pytest.mark.peer
def test_a_model_that_was_taught_a_call_makes_it_and_reads_its_result(base, tmp_path):
    files = material.write(tmp_path / "calls.jsonl", [{"messages": material.WITH_CALLS, "tools": material.TOOLS}])
    keys = {"max_target_length": 256, "per_device_batch_size": 1, "steps": 300}
    with serving(material.tune(tmp_path, base, grain_train_files=files, **keys).folder) as server:
        completions = client_of(server).chat.completions
        asked = {"model": "any", "messages": material.WITH_CALLS[:1], "tools": material.TOOLS, "temperature": 0}
        whole = completions.create(**asked).choices[0]
        (delta,), (last,) = (part.choices for part in completions.create(**asked, stream=True))
        for (call,), reason in (
            (whole.message.tool_calls, whole.finish_reason),
            (delta.delta.tool_calls, last.finish_reason),
        ):
            assert (call.function.name, json.loads(call.function.arguments), reason) == (
                "go",
                {"to": "é<"},
                "tool_calls",
            )
        asked["messages"] += [whole.message, turn("tool", "arrived", tool_call_id=call.id)]
        assert completions.create(**asked).choices[0].message.content == "We are there."


@pytest.mark.parametrize(
    ("answer", "text", "names"),
    [
        ('So.\n<tool_call>\n{"name": "a", "arguments": {}}\n</tool_call>', "So.", ["a"]),
        ('{"name": "a", "parameters": {"x": 1}}', "", ["a"]),
        ('<tool_call>{"name": "a"</tool_call> ', '<tool_call>{"name": "a"</tool_call> ', []),
        ('{"name": "Ada"}', '{"name": "Ada"}', []),
    ],
)
def test_only_a_well_formed_call_leaves_the_text(answer, text, names):
    rest, calls = tool_calls_in(answer)
    assert (rest, [call.name for call in calls]) == (text, names)


@pytest.mark.parametrize(
    "option",
    [
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
        {"tool_choice": {"type": "function", "function": {"name": "go"}}},
        {"tool_choice": "required"},
        {"min_p": 0.05},
        {"repetition_penalty": 1.1},
        {"guided_regex": "a+"},
        {"stream_options": {"continuous_usage_stats": True}},
    ],
)
def test_an_option_that_is_not_built_is_called_that(option):
    neutral = {"messages": [turn("user", "a")], "min_p": 0.0, "repetition_penalty": 1}
    ChatRequest.parse(json.dumps(neutral).encode())
    with pytest.raises(HttpError, match="not supported") as caught:
        ChatRequest.parse(json.dumps(neutral | option).encode())
    assert (caught.value.status, [caught.value.param]) == (400, list(option))
