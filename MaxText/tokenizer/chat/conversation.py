"""A conversation in the form that chat templates take, from the forms in which people store one.

The refusals here begin in the middle of a sentence: the caller puts the conversation's place in front.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from MaxText.errors import Refusal

Message = dict[str, Any]  # With `role` and `content`, and whatever else a template may read, such as `tool_calls`.

ASSISTANT = "assistant"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")  # Templates read one, or none.
_ROLES = ("system", "user", ASSISTANT, "tool", "developer", "ipython", "function")
_SHAREGPT_ROLES = {"human": "user", "gpt": ASSISTANT, "chatgpt": ASSISTANT, "model": ASSISTANT, "observation": "tool"}
_EXAMPLE = '{"role": "user", "content": "..."}'


@dataclasses.dataclass(frozen=True)
class Conversation:
    """All that a template is given of one conversation."""

    messages: Sequence[Message]
    tools: Sequence[Any] | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Such as enable_thinking.


def messages_of(turns: Any) -> list[Message]:
    """Returns checked messages, from turns with `role` and `content`, or with ShareGPT's `from` and `value`."""
    if not isinstance(turns, list | tuple):
        raise Refusal(f" holds {turns!r:.40}, not a list of turns such as {_EXAMPLE}. Mend it.")
    if not turns:
        raise Refusal(" has an empty conversation. Give it turns, or remove it.")
    messages = []
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(checked_message(turn))
        except Refusal as refusal:
            raise Refusal(f", turn {number}{refusal}") from None
    return messages


def checked_message(turn: Any) -> Message:
    if not isinstance(turn, Mapping):
        raise Refusal(f" is {turn!r:.40}, not an object such as {_EXAMPLE}. Mend it.")
    fields = {name: value for name, value in turn.items() if value is not None}
    stated = fields.pop("role", None) or fields.pop("from", None)
    role = stated.strip().lower() if isinstance(stated, str) else None
    role = _SHAREGPT_ROLES.get(role or "", role)
    if role not in _ROLES:
        has = "no role" if stated is None else f"the role {stated!r:.40}"
        raise Refusal(f" has {has}. Use system, user, assistant or tool.")
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if content is None and not fields.get("tool_calls"):
        raise Refusal(" has no content. Give it a text.")
    if fields.get("weight", 1) not in (0, 1):
        raise Refusal(f" has weight={fields['weight']!r:.20}. Use 1, or 0 for a turn without a loss.")
    return {"role": role, "content": _content(content, role)} | fields


def _content(content: Any, role: str) -> Any:
    """Returns a turn's text. A list of text parts is joined, and a tool's result may be any object."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and content and all(isinstance(part, Mapping) and "type" in part for part in content):
        for part in content:
            if part["type"] != "text" or not isinstance(part.get("text"), str):
                raise Refusal(
                    f" has a part of type {part['type']!r:.20} without text, and only text is read. Remove it."
                )
        return "".join(part["text"] for part in content)
    if role in ("tool", "ipython", "function"):
        return content
    raise Refusal(f" has the content {content!r:.40}, not text. Write it as a string.")
