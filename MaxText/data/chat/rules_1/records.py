"""From the cells of a record to a conversation, or to the two of a preference pair.

The refusals here begin in the middle of a sentence: the caller puts the record's place in front.
"""

import ast
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from MaxText.data.corpus.documents import as_text
from MaxText.data.formats.records import Columns, fold
from MaxText.errors import Refusal
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation, Message, messages_of

Row = Mapping[str, Any]  # A record's cells by column, without the empty ones.

_TURNS = ("messages", "conversations", "conversation")
_EXCHANGES = (("prompt", "completion"), ("instruction", "output"))
_BESIDE = ("system", "tools", "chat_template_kwargs")
_TEXT = "text"


def conversation_columns(named: Sequence[str], key: str) -> Columns:
    """Returns the columns of SFT: any that the user has named, and the usual ones, of which a record needs some."""
    if len(named) > 2:
        raise Refusal(f"{key}={list(named)} should name one column of turns, or two: a prompt and a completion.")
    leading = list(dict.fromkeys([*named[:1], *_TURNS, *(prompt for prompt, _ in _EXCHANGES), _TEXT]))
    others = [*named[1:], *(completion for _, completion in _EXCHANGES), "input", *_BESIDE]
    optional = tuple(dict.fromkeys([*leading[1:], *others]))
    fix = ", or name the columns messages, or prompt and completion"
    return Columns((leading[0],), key, optional, fix, alternatives=tuple(leading[1:]))


def pair_columns(named: Sequence[str], key: str) -> Columns:
    """Returns the columns of DPO, from [chosen, rejected] or [prompt, chosen, rejected]."""
    if len(named) not in (2, 3):
        raise Refusal(f"use_dpo=true needs {key}=[chosen,rejected] or [prompt,chosen,rejected].")
    taken = set(map(fold, named))
    return Columns(tuple(named), key, tuple(name for name in ("prompt", *_TURNS, *_BESIDE) if name not in taken))


def row_of(columns: Columns, cells: Sequence[Any], is_columnar: bool = False) -> Row:
    """In Parquet and Arrow, an object has every field that any object of its column has. Those are dropped again."""
    row = {name: _plain(cell) for name, cell in zip((*columns.names, *columns.optional), cells, strict=True)}
    row = {name: cell for name, cell in row.items() if cell is not None}
    return _without_nulls(row) if is_columnar else row


def is_plain_text(row: Row, named: Sequence[str]) -> bool:
    """Returns whether a record is a document, and no conversation."""
    if len(named) == 1 and named[0] in row:
        return not _are_turns(_decoded(row[named[0]])) and named[0] not in _TURNS
    has_others = any(name in row for name in (*_TURNS, *named[1:], "completion", "output"))
    return _TEXT in row and not has_others and not _are_turns(_decoded(row[_TEXT]))


def conversation_of(row: Row, named: Sequence[str]) -> tuple[Conversation, int]:
    """Returns a record's conversation, and the number of its first message that is no part of a prompt."""
    if len(named) != 2 or named[0] not in row:
        for name in (*named[:1], *_TURNS):
            if row.get(name, "") != "":
                return _conversation(row, messages_of(_turns(row[name]))), 0
    for prompt_name, completion_name in ([named] if len(named) == 2 else []) + [*_EXCHANGES]:
        if row.get(prompt_name, "") != "" and row.get(completion_name, "") != "":
            question = row[prompt_name]
            if prompt_name == "instruction" and row.get("input"):
                question = f"{as_text(question)}\n\n{as_text(row['input'])}"
            completion = _side(row[completion_name], ASSISTANT)
            conversation = _conversation(row, _side(question, "user") + completion)
            return conversation, len(conversation.messages) - len(completion)
    if _are_turns(turns := _decoded(row.get(_TEXT))):
        return _conversation(row, messages_of(turns)), 0
    if _TEXT in row:
        raise Refusal(" is plain text among conversations. Give it a file of its own, in data_mixture.")
    raise Refusal(" has an empty conversation. Give it messages, or a prompt and a completion, or remove it.")


def has_turns(row: Row, named: Sequence[str]) -> bool:
    """Returns whether a pair is made of messages, and not of plain texts."""
    return any(not isinstance(_decoded(row[name]), str) for name in (*named, "prompt") if name in row)


def texts_of_pair(row: Row, named: Sequence[str]) -> list[Any]:
    """Returns [prompt, chosen, rejected], or [chosen, rejected] if there is no prompt or both have it already."""
    texts = [row.get(name, "") for name in named]
    prompt = row.get("prompt")
    if len(named) == 3 or not prompt or all(str(text).startswith(str(prompt)) for text in texts):
        return texts
    return [prompt, *texts]


def conversations_of_pair(row: Row, named: Sequence[str]) -> tuple[list[Conversation], int]:
    """Returns the chosen and the rejected conversation, and the number of their first message that differs."""
    for name in named[-2:]:
        if row.get(name, "") == "":
            raise Refusal(f" has nothing in {name}. Fill it in, or remove the record.")
    answers = [_side(row[name], ASSISTANT) for name in named[-2:]]
    is_alone = answers[0][0]["role"] == ASSISTANT
    sources = (named[0],) if len(named) == 3 else ("prompt", *(_TURNS if is_alone else ()))
    prompt = next((_side(row[name], "user") for name in sources if row.get(name)), [])
    if not prompt and is_alone:
        raise Refusal(" has answers, but no prompt for the chat template. Add a prompt column.")
    chosen, rejected = (_conversation(row, _after_prompt(prompt, answer)) for answer in answers)
    both = zip(chosen.messages, rejected.messages, strict=False)
    shortest = min(len(chosen.messages), len(rejected.messages))
    shared = next((number for number, (one, other) in enumerate(both) if one != other), shortest)
    if chosen == rejected:
        shared = shortest - 1
    return [chosen, rejected], shared


def _after_prompt(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Many data sets repeat the prompt at the start of each answer."""

    def gist(message: Message) -> tuple[str, str]:
        return message["role"], str(message["content"]).strip()

    if set(map(gist, prompt)) <= set(map(gist, answer)):
        return answer
    if prompt[-1]["role"] == "user" and answer[0]["role"] in ("user", "system"):
        raise Refusal(" has a prompt, and answers that begin with another. Make them agree, or remove the prompt.")
    return prompt + answer


def _conversation(row: Row, messages: list[Message]) -> Conversation:
    system = as_text(row.get("system"))
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    elif system and system.strip() != str(messages[0]["content"]).strip():
        raise Refusal(" has a system turn, and another text in its system column. Keep one.")
    conversation = Conversation(messages, _object(row, "tools", list))
    return dataclasses.replace(conversation, options=_object(row, "chat_template_kwargs", dict) or {})


def _object(row: Row, name: str, kind: type) -> Any:
    """Returns a cell that holds a list or an object, which may be written out. None if it is empty."""
    cell = row.get(name)
    value = _parsed(cell) if isinstance(cell, str) else cell
    if value and not isinstance(value, kind):
        raise Refusal(f" has {name}={cell!r:.40}, which is no JSON {'list' if kind is list else 'object'}. Mend it.")
    return value or None


def _side(cell: Any, role: str) -> list[Message]:
    """Returns the messages of a prompt or of an answer. A plain text is one turn of this role."""
    value = _decoded(cell)
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    is_single = isinstance(value, dict) and isinstance(value.get("role", value.get("from")), str)
    return messages_of([value] if is_single else _turns(value))


def _turns(cell: Any) -> Any:
    """Returns a list of turns, however a container holds one: written out, or as a list for each field."""
    value = _parsed(cell) if isinstance(cell, str) else cell
    if isinstance(value, list):
        return [_parsed(turn) if isinstance(turn, str) else turn for turn in value]
    has_lists = isinstance(value, dict) and all(isinstance(field, list) for field in value.values())
    if has_lists and len(set(map(len, value.values()))) == 1:
        return [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
    return value


def _decoded(cell: Any) -> Any:
    """Returns the turns that a text spells out. Any other text stays text, even if it is JSON."""
    value = _parsed(cell) if isinstance(cell, str) else cell
    return value if _are_turns(value) else cell


def _are_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys())


def _parsed(text: str) -> Any:
    """Returns the list or object that a text is, in JSON or as pandas writes one to CSV; or else the text."""
    if not text.lstrip().startswith(("[", "{")):
        return text
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def _plain(cell: Any) -> Any:
    """Returns a cell with texts for bytes. A tf.train.Example holds a lone text as a list of one."""
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    if isinstance(cell, list) and cell and all(isinstance(item, bytes) for item in cell):
        texts = [as_text(item) for item in cell]
        return texts[0] if len(texts) == 1 else texts
    if isinstance(cell, float):
        return None if np.isnan(cell) else cell
    return as_text(cell) if isinstance(cell, bytes) else cell


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(field) for name, field in value.items() if field is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
