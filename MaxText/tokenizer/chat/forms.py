"""The forms in which a chat template takes tool calls, their results and reasoning. Small samples reveal them."""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
from typing import Any

from MaxText.errors import Refusal
from MaxText.tokenizer.chat.conversation import ASSISTANT, REASONING_FIELDS, Conversation, Message
from MaxText.tokenizer.chat.markers import marker
from MaxText.tokenizer.chat.template import ChatTemplate

QUESTION = {"role": "user", "content": marker(0)}
ANSWER = {"role": ASSISTANT, "content": marker(1)}
NEXT_QUESTION = {"role": "user", "content": marker(2)}
FUNCTION = "function_name"
TOOL = {
    "type": "function",
    "function": {"name": FUNCTION, "description": "", "parameters": {"type": "object", "properties": {}}},
}
_CALL_ID = "abcdefghi"  # Mistral's templates insist on nine characters.
RESULT = {"role": "tool", "content": marker(2), "tool_call_id": _CALL_ID, "name": FUNCTION}
_AS_PYTHON = "'key'"  # How Jinja prints a key of an object that no filter has turned into JSON.


def sample_call(arguments: Any, content: str | None = "") -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": FUNCTION, "arguments": arguments}}
    return {"role": ASSISTANT, "content": content, "tool_calls": [call]}


def rendered_sample(template: ChatTemplate, sample: Conversation, as_prompt: bool = False) -> str:
    """Returns a sample's text. It is empty if the template cannot render the sample."""
    system = {"role": "system", "content": "system"}
    for messages in (sample.messages, [system, *sample.messages]):  # Some insist on a system turn.
        with contextlib.suppress(Refusal):
            return template.render(dataclasses.replace(sample, messages=messages), as_prompt)
    return ""


@dataclasses.dataclass(frozen=True)
class Forms:
    """Puts conversations into the forms that one template takes."""

    template: ChatTemplate

    def adapted(self, conversation: Conversation) -> Conversation:
        return dataclasses.replace(conversation, messages=list(map(self.message, conversation.messages)))

    def message(self, message: Message) -> Message:
        message = dict(message)
        if not isinstance(message["content"], str) and not self._takes_as_object(message["content"]):
            message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
        given = next((field for field in REASONING_FIELDS if message.get(field)), None)
        if given and self._reasoning_field:
            message[self._reasoning_field] = message.pop(given)
        if message.get("tool_calls") and isinstance(message["tool_calls"], list):
            takes_text, no_content = self._call_form
            message["content"] = message["content"] or no_content
            message["tool_calls"] = [_with_arguments(call, takes_text) for call in message["tool_calls"]]
        return message

    def reads(self, field: str, is_text: bool) -> bool:
        """Returns whether the template takes a further field of a turn. One that holds text must also be written."""
        if (field, is_text) not in self._fields:
            is_named = any(re.search(rf"[.'\"]{re.escape(field)}\b", text) for text in self.template.sources.values())
            turns = [{"role": "system", "content": "system"}, QUESTION, self.message(sample_call({})), RESULT, ANSWER]
            samples = (
                [turn | {field: marker(3)} for turn in own] for own in ([QUESTION, ANSWER], turns[:2], turns[1:])
            )
            is_written = (marker(3) in rendered_sample(self.template, Conversation(sample)) for sample in samples)
            self._fields[field, is_text] = is_named and (not is_text or any(is_written))
        return self._fields[field, is_text]

    @functools.cached_property
    def _fields(self) -> dict[tuple[str, bool], bool]:
        return {}

    @functools.cached_property
    def _call_form(self) -> tuple[bool, str | None]:
        """Whether a call's arguments must be JSON text, and the content of a turn that has nothing but calls."""
        arguments = {"key": marker(1)}
        for takes_text, content in itertools.product((False, True), ("", None)):
            call = sample_call(json.dumps(arguments) if takes_text else arguments, content)
            if self._writes_json([QUESTION, call], marker(1)):
                return takes_text, content
        return False, ""

    @functools.cached_property
    def _reasoning_field(self) -> str | None:
        for field in REASONING_FIELDS:
            sample = Conversation([QUESTION, ANSWER | {field: marker(2)}])
            if marker(2) in rendered_sample(self.template, sample):
                return field
        return None

    def _takes_as_object(self, result: Any) -> bool:
        return isinstance(result, dict) and self._takes_objects_as_results

    @functools.cached_property
    def _takes_objects_as_results(self) -> bool:
        result = RESULT | {"content": {"key": marker(2)}}
        return self._writes_json([QUESTION, self.message(sample_call({})), result], marker(2))

    def _writes_json(self, messages: list[Message], wanted: str) -> bool:
        text = rendered_sample(self.template, Conversation(messages, [TOOL]))
        return wanted in text and _AS_PYTHON not in text


def _with_arguments(call: Any, as_text: bool) -> Any:
    """Returns a call whose arguments are JSON text, or else an object. A call of another shape stays as it is."""
    try:
        arguments = call["function"]["arguments"]
        if as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif not as_text and isinstance(arguments, str):
            arguments = json.loads(arguments, strict=False)
    except (KeyError, TypeError, ValueError, RecursionError):
        return call
    return call | {"function": call["function"] | {"arguments": arguments}}
