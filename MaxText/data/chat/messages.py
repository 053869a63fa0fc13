"""From a record's turns to messages, with their reasoning, their tool calls and their say on the loss.

The refusals here begin in the middle of a sentence: the caller puts the record's place in front.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from MaxText.data.chat import cells
from MaxText.data.chat.fields import Fields
from MaxText.errors import Refusal
from MaxText.tokenizer.chat.conversation import ASSISTANT, REASONING_FIELDS, Message, checked_message
from MaxText.tokenizer.chat.forms import Forms

_ROLE_FIELDS = ("role", "from", "speaker")
_CONTENT_FIELDS = ("content", "value", "text")
_OTHER_ROLES = {"function": "tool", "function_response": "tool", "tool_response": "tool"}
_OTHER_ROLES |= {"bot": ASSISTANT, "bard": ASSISTANT, "bing": ASSISTANT, "ai": ASSISTANT, "prompter": "user"}
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's turns whose text is a call.
_KNOWN_ROLES = {"system", "developer", "user", "human", ASSISTANT, "gpt", "model", "tool", "observation"}
# The flags of other tuning tools, each with the value that gives a turn a loss.
_LOSS_FLAGS = dict.fromkeys(("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask"), True)
_LOSS_FLAGS |= {"masked": False}
_FLAG = TypeAdapter(bool)
_LIKE_TURNS = re.compile(r"""\s*\[\s*\{\s*\\?['"](role|from|content|value)\\?['"]\s*:""")
_NAMES_A_ROLE = re.compile(r"""['"](role|from)\\?['"]\s*:\s*\\?['"](system|user|human|assistant|gpt)""")


def turns_in(cell: Any) -> list[Any] | None:
    """Returns the turns that a cell holds, however its container writes them. None if it is a text or a number."""
    value = cells.parsed(cell)
    if isinstance(value, str):
        if _LIKE_TURNS.match(value) and _NAMES_A_ROLE.search(value):
            raise Refusal(
                f" holds {value!r:.40}, which begins as a list of turns but is neither JSON nor Python. It may have "
                "been cut short. Mend it."
            )
        return None
    if isinstance(value, Mapping):
        has_lists = all(isinstance(field, list) for field in value.values())
        if has_lists and len(set(map(len, value.values()))) == 1:  # `datasets` may store a list for each field.
            value = [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
        else:
            value = [value]
    if not isinstance(value, list | tuple):
        return None
    turns = [cells.parsed(turn) for turn in value]
    # A text that is JSON, as an answer may well be, stays a text unless it is made of turns.
    return turns if not isinstance(cell, str) or (turns and _is_turn(turns[0])) else None


def _is_turn(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    named = {str(name).lower(): field for name, field in value.items()}
    has_role = any(str(named.get(field)).lower() in _KNOWN_ROLES for field in _ROLE_FIELDS)
    return has_role and not named.keys().isdisjoint((*_CONTENT_FIELDS, "tool_calls", "function_call"))


@dataclasses.dataclass(frozen=True)
class TurnReader:
    """Makes messages of turns. A message of the assistant's that has no loss gets `weight` 0."""

    forms: Forms  # A field that the template reads is handed to it.
    ignored: Collection[str] = ()
    masks_turns: bool = True  # False: every token has a loss, so no turn can go without.

    def messages(self, turns: list[Any]) -> list[Message]:
        messages = []
        for number, turn in enumerate(turns, 1):
            try:
                messages.append(self._message(turn) if isinstance(turn, Mapping) else checked_message(turn))
            except Refusal as refusal:
                raise Refusal(f", turn {number}{refusal}") from None
        return messages

    def _message(self, turn: Mapping[str, Any]) -> Message:
        fields = Fields(turn, self.ignored)
        role = fields.take(*_ROLE_FIELDS)
        content = fields.take(*_CONTENT_FIELDS)
        if content is None:  # An empty text is a content too.
            content = next((text for text in map(fields.get, _CONTENT_FIELDS) if text is not None), None)
        calls = fields.take("tool_calls", "function_call")
        stated = str(role).strip().lower()
        if stated in _CALLING_ROLES and calls is None:
            role, calls, content = ASSISTANT, content, None
        message = {"role": _OTHER_ROLES.get(stated, role), "content": content}
        if calls := cells.parsed(calls):
            message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        if (reasoning := fields.take(*REASONING_FIELDS)) is not None:
            if not isinstance(reasoning, str):
                raise Refusal(f" has the reasoning {reasoning!r:.40}, not text. Write it as a string.")
            message |= {REASONING_FIELDS[0]: reasoning, "content": content or ""}
        message = checked_message(message)

        if not self._has_loss(fields, message["role"]):
            message["weight"] = 0
        for name in fields.left:
            value = fields.get(name)
            is_read = name in ("name", "tool_call_id") or self.forms.reads(name, is_text=isinstance(value, str))
            if is_read and name not in message and not cells.is_empty(value):
                message[name] = fields.take(name)
        fields.check_the_rest("field")
        return message

    def _has_loss(self, fields: Fields, role: str) -> bool:
        has_loss = True
        while name := fields.first(_LOSS_FLAGS):
            value = fields.take(name)
            try:
                is_set = _FLAG.validate_python(value.removesuffix(".0") if isinstance(value, str) else value)
            except ValidationError:
                raise Refusal(f" has {name}={value!r:.20}. Use 1 or 0, or true or false.") from None
            wants_loss = is_set == _LOSS_FLAGS[name]
            if not wants_loss and not self.masks_turns:
                raise Refusal(
                    f" has {name}={value}, but sft_train_on_completion_only=false gives every token a loss. "
                    f"Leave that key out, or add {name} to ignored_data_columns."
                )
            has_loss = has_loss and wants_loss
        return has_loss or role != ASSISTANT


def _call(call: Any) -> dict[str, Any]:
    """Returns a call in OpenAI's shape, from that or from {name, arguments}."""
    call = as_function(call, "a tool call")
    function = dict(call["function"])
    arguments = function.pop("arguments", None) or function.pop("parameters", None)
    if cells.is_empty(arguments):
        arguments = {}
    if not isinstance(cells.parsed(arguments), Mapping):
        raise Refusal(f" has a tool call with the arguments {arguments!r:.40}, which are no JSON object. Mend them.")
    if isinstance(arguments, str) and not cells.is_json(arguments):
        arguments = cells.parsed(arguments)
    return call | {"function": function | {"arguments": arguments}}


def as_function(item: Any, noun: str) -> dict[str, Any]:
    """Returns a tool or a call as {type, function: {name, ...}}, which is what templates take."""
    item = cells.parsed(item)
    if isinstance(item, Mapping) and "function" not in item:
        outer = {name: item[name] for name in ("id", "type") if name in item}
        item = outer | {"function": {name: value for name, value in item.items() if name not in outer}}
    function = item["function"] if isinstance(item, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise Refusal(f" has {noun} without a function's name: {function or item!r:.60}. Mend it.")
    return dict(item) if "type" in item else {"type": "function", **item}
