"""From a record of SFT or DPO, in any of the usual layouts, to its prompt and its answers.

The refusals here begin in the middle of a sentence: the caller puts the record's place in front.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from MaxText.data.chat import cells
from MaxText.data.chat.fields import Fields, key_of
from MaxText.data.chat.messages import TurnReader, as_function, turns_in
from MaxText.data.corpus.documents import as_text
from MaxText.data.formats.records import Columns
from MaxText.errors import Refusal
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation, Message

# The names of each kind of column. The first that a record has filled in is used.
_TURNS = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog")
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "inputs", "input")
_ADDITIONS = ("input", "context")  # They follow the question after a blank line.
_ANSWERS = ("completion", "output", "response", "answer", "solution", "targets", "target")
_CHOSEN = ("chosen", "preferred_output", "chosen_response", "response_chosen")
_REJECTED = ("rejected", "non_preferred_output", "rejected_response", "response_rejected")
_SYSTEM = ("system", "system_prompt", "system_message")
_TOOLS = ("tools", "functions")
_HISTORY = "history"
_OPTIONS = "chat_template_kwargs"
_TEXT = "text"


class NoAnswer(Refusal):
    """A record that has nothing to learn from, which `skip_records` can leave out."""

    def __init__(self, cause: str) -> None:
        super().__init__(f" {cause}. Mend or remove it, or add no_answer to skip_records.")


class Exchange(NamedTuple):
    """What a record holds: one conversation for SFT, and for DPO the chosen and the rejected one."""

    conversations: list[Conversation]
    first: int  # The number of the first message that is no part of the prompt.


@dataclasses.dataclass(frozen=True)
class Layout:
    """Reads records by the columns that the user has named, and otherwise by the usual ones."""

    named: Sequence[str]
    key: str  # The key that names them, for messages.
    are_pairs: bool
    ignored: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.are_pairs and len(self.named) not in (2, 3):
            raise Refusal(f"use_dpo=true needs {self.key}=[chosen,rejected] or [prompt,chosen,rejected].")
        if not self.are_pairs and len(self.named) > 2:
            raise Refusal(
                f"{self.key}={list(self.named)} should name one column of turns, or two: a prompt and a completion."
            )

    @property
    def columns(self) -> Columns:
        """Returns what a file's reader is asked for: all columns, below a header that has one of these."""
        usual = _CHOSEN if self.are_pairs else (*_TURNS, *_QUESTIONS, _TEXT)
        first, *others = dict.fromkeys([*self.named[:1], *usual])
        return Columns((first,), self.key, alternatives=tuple(others), takes_all=True)

    def fields(self, row: Mapping[str, Any], is_columnar: bool = False) -> Fields:
        fields = Fields(row, self.ignored, is_columnar)
        request = cells.parsed(fields.get("input")) if self.are_pairs else None
        if isinstance(request, Mapping) and "messages" in request:  # OpenAI's pairs have their prompt in an object.
            fields.take("input")
            fields.add(request)
        return fields

    def text_column(self, fields: Fields) -> str:
        """Returns the column of a record that is a document and no conversation, or else an empty text."""
        if len(self.named) == 1 and fields.has(self.named):
            name = self.named[0]
        elif fields.has([_TEXT]) and not fields.first([*_TURNS, *self.named[1:], *_ANSWERS]):
            name = _TEXT
        else:
            return ""
        cell = fields.get(name)
        is_lines = isinstance(cell, list) and all(isinstance(cells.parsed(line), str) for line in cell)
        return name if key_of(name) not in _TURNS and (is_lines or turns_in(cell) is None) else ""

    def needs_template(self, fields: Fields) -> bool:
        """Returns whether a pair is a conversation. Otherwise its answers continue its prompt, if it has one."""
        prompts = (*self._named_question, "prompt")
        others = () if fields.has(prompts) else _QUESTIONS
        if fields.has([*others, *_TURNS, *_SYSTEM, *_TOOLS, _HISTORY]):
            return True
        return any(turns_in(fields.get(name)) for name in (*prompts, *self.named, *_CHOSEN, *_REJECTED))

    def texts(self, fields: Fields) -> tuple[str, str, str]:
        """Returns the prompt, which may be empty, and the two answers of a pair that needs no template."""
        chosen, rejected = self._take_pair(fields)
        has_prompt_column = fields.has([*self._named_question, *_QUESTIONS])
        prompt = self._take_question(fields) or ""
        has_turns = any(turns_in(cell) is not None for cell in (prompt, chosen, rejected))
        if has_turns or fields.first([*_TURNS, *_SYSTEM, *_TOOLS, _HISTORY]):
            raise Refusal(" is a conversation, but the first pair is plain text. Set use_chat_template=true.")
        fields.check_the_rest("column")
        if has_prompt_column and not prompt and _text(chosen).split()[:1] != _text(rejected).split()[:1]:
            raise NoAnswer("has an empty prompt, and answers that do not begin with one")
        return _text(prompt), _text(chosen), _text(rejected)

    def exchange(self, fields: Fields, turns: TurnReader) -> Exchange:
        lead = _history(fields, turns)
        if self.are_pairs:
            sides, first = self._pair(fields, turns, lead)
        else:
            sides, first = self._conversation(fields, turns, lead)
        system = fields.take(*_SYSTEM)
        tools = _object(fields, _TOOLS, list)
        tools = tools and [as_function(tool, "a tool") for tool in tools]
        options = _object(fields, [_OPTIONS], dict) or {}
        fields.check_the_rest("column")
        conversations = [Conversation(_with_system(messages, system), tools, options) for messages in sides]
        if first:  # A system turn may have moved the messages.
            first += len(conversations[0].messages) - len(sides[0])
        return Exchange(conversations, first)

    def _conversation(self, fields: Fields, turns: TurnReader, lead: list[Message]) -> tuple[list[list[Message]], int]:
        question_names = self._named_question
        name = "" if fields.first(question_names) else fields.first([*self._named_turns, *_TURNS])
        if not name and not fields.first([*question_names, *_QUESTIONS]) and fields.first([_TEXT]):
            if turns_in(fields.get(_TEXT)) is None:
                raise Refusal(" is plain text among conversations. Give it a file of its own, in data_mixture.")
            name = _TEXT
        prompt = _messages(fields.take(name), turns) if name else _side(self._take_question(fields), "user", turns)
        if not prompt:
            if fields.has([*self.named, *_TURNS]) or (fields.has(_QUESTIONS) and fields.has(_ANSWERS)):
                raise NoAnswer("has an empty conversation or prompt")
            raise self._absent(fields, "messages, nor prompt and completion")

        answer_names = (*self.named[1:], *_ANSWERS)
        if name and (prompt[-1]["role"] == ASSISTANT or not fields.first(answer_names)):
            return [_after(lead, prompt)], 0
        if not fields.has(answer_names):
            raise self._absent(fields, "completion, output or response")
        answer = _side(fields.take(*answer_names), ASSISTANT, turns)
        if not answer:
            raise NoAnswer("has an empty answer")
        messages = _after(lead, _after_prompt(prompt, answer))
        # The answers of a history are learned too, as in the tools that this layout comes from.
        return [messages], 0 if lead else min(len(prompt), len(messages) - 1)

    def _pair(self, fields: Fields, turns: TurnReader, lead: list[Message]) -> tuple[list[list[Message]], int]:
        answers = [_side(cell, ASSISTANT, turns) for cell in self._take_pair(fields)]
        is_alone = answers[0][0]["role"] == ASSISTANT
        name = fields.first(_TURNS) if is_alone and not fields.first(self._named_question) else ""
        prompt = _messages(fields.take(name), turns) if name else []
        if prompt and _gist(prompt[-1]) == _gist(answers[0][-1]):  # It is the whole of the chosen conversation.
            prompt.pop()
        prompt = prompt or _side(self._take_question(fields), "user", turns)
        if not prompt and is_alone:
            if fields.has([*self._named_question, *_QUESTIONS, *_TURNS]):
                raise NoAnswer("has an empty prompt")
            raise self._absent(fields, "prompt, which the chat template needs before the answers")
        chosen, rejected = (_after(lead, _after_prompt(prompt, answer)) for answer in answers)
        shortest = min(len(chosen), len(rejected))
        differing = (number for number in range(shortest) if chosen[number] != rejected[number])
        return [chosen, rejected], shortest - 1 if chosen == rejected else next(differing, shortest)

    def _take_pair(self, fields: Fields) -> list[Any]:
        answers = []
        for named, usual in zip(self.named[-2:], (_CHOSEN, _REJECTED), strict=True):
            if not fields.has([named, *usual]):
                raise self._absent(fields, named)
            answers.append(fields.take(named) if fields.has([named]) else fields.take(*usual))
            if answers[-1] is None:
                raise NoAnswer(f"has nothing in {named}")
        return answers

    def _take_question(self, fields: Fields) -> Any:
        """Returns the question's cell. Alpaca's input, or Dolly's context, follows a text after a blank line."""
        name = fields.first([*self._named_question, *_QUESTIONS])
        if key_of(name) == "prompt" and fields.first(["instruction"]) and fields.first(["output"]):
            name = fields.first([*self._named_question, "instruction"])  # The prompt is all of the record, written out.
        question = fields.take(name)
        if question is None or key_of(name) not in _QUESTIONS or turns_in(question) is not None:
            return question
        for addition in _ADDITIONS:
            is_answer = addition in map(key_of, self.named[1:])
            if not is_answer and fields.first([addition]) and fields.get(addition) != question:
                question = f"{_text(question)}\n\n{_text(fields.take(addition))}"
        return question

    @property
    def _named_question(self) -> Sequence[str]:
        return self.named[:1] if len(self.named) == (3 if self.are_pairs else 2) else ()

    @property
    def _named_turns(self) -> Sequence[str]:
        return self.named if len(self.named) == 1 else ()

    def _absent(self, fields: Fields, what: str) -> Refusal:
        listed = ", ".join(name[:40] for name in fields.names[:30]) or "none"
        fix = ", or use_dpo=true for pairs" if not self.are_pairs and fields.has(_CHOSEN) else ""
        return Refusal(f" has no column {what}. Its columns: {listed}.\nSet {self.key}{fix}.")


def _text(cell: Any) -> str:
    """A whole number has one spelling, so it is as good as its text."""
    return str(cell) if type(cell) is int else as_text(cell)


def _messages(cell: Any, turns: TurnReader) -> list[Message]:
    found = turns_in(cell)
    if found is None and isinstance(cells.parsed(cell), list):  # Its turns are faulty, and the fault is to be named.
        found = cells.parsed(cell)
    if found is None:
        raise Refusal(
            f' holds {cell!r:.40}, not a list of turns such as {{"role": "user", "content": "..."}}. Mend it.'
        )
    return turns.messages(found)


def _side(cell: Any, role: str, turns: TurnReader) -> list[Message]:
    """Returns the messages of a prompt or of an answer. A plain text is one turn of this role."""
    if cell is None:
        return []
    found = turns_in(cell)
    return [{"role": role, "content": _text(cell)}] if found is None else turns.messages(found)


def _history(fields: Fields, turns: TurnReader) -> list[Message]:
    """Returns the turns before the question. Alpaca's layout has them as pairs of texts."""
    history = _object(fields, [_HISTORY], list) or []
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        roles = ("user", ASSISTANT)
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    try:
        return turns.messages(history)
    except Refusal as refusal:
        raise Refusal(f", {_HISTORY}{refusal}") from None


def _object(fields: Fields, names: Sequence[str], kind: type) -> Any:
    """Returns a cell that holds a list or an object, which may be written out. None if it is empty."""
    name = fields.first(names)
    cell = fields.take(name)
    value = cells.parsed(cell)
    if value and not isinstance(value, kind):
        raise Refusal(f" has {name}={cell!r:.40}, which is no JSON {'list' if kind is list else 'object'}. Mend it.")
    return value or None


def _gist(message: Message) -> tuple[str, str]:
    return message["role"], str(message["content"]).strip()


def _after_prompt(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Many data sets repeat the prompt at the start of each answer."""
    if set(map(_gist, prompt)) <= set(map(_gist, answer)):
        return answer
    if prompt[-1]["role"] == "user" and answer[0]["role"] in ("user", "system"):
        raise Refusal(" has a prompt, and answers that begin with another. Make them agree, or remove the prompt.")
    return prompt + answer


def _after(history: list[Message], messages: list[Message]) -> list[Message]:
    system = messages[:1] if messages[0]["role"] == "system" else []
    return system + history + messages[len(system) :]


def _with_system(messages: list[Message], cell: Any) -> list[Message]:
    if cell is None:
        return messages
    system = _text(cell)
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if system.strip() != str(messages[0]["content"]).strip():
        raise Refusal(" has a system turn, and another text in its system column. Keep one.")
    return messages
