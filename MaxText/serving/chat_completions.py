"""The answers of /v1/chat/completions."""

import contextlib
import json
import uuid
from typing import Any

from MaxText.errors import Refusal
from MaxText.inference.chat import Chat, tool_calls_in
from MaxText.inference.text import TextStream
from MaxText.serving.choices import Choice, Emit, ServedModel, Work, check_logprobs, likeliest, new_generation
from MaxText.serving.requests import ChatRequest, HttpError
from MaxText.tokenizer.chat.conversation import ASSISTANT, Conversation, Message, messages_of


def work_for(request: ChatRequest, model: ServedModel, emit: Emit) -> Work:
    """Returns the `n` answers. Without a limit, each may fill the context."""
    if model.chat is None:
        raise HttpError(400, "The model has no chat template. Use /v1/completions, or serve with chat_template_path.")
    if request.top_logprobs and not request.logprobs:
        raise HttpError(400, "top_logprobs: it needs logprobs=true.", "top_logprobs")
    limits = {limit for limit in (request.max_tokens, request.max_completion_tokens) if limit is not None}
    if len(limits) > 1:
        raise HttpError(400, "max_tokens and max_completion_tokens differ. Keep one.", "max_tokens")
    ids = _prompt(request, model.chat, model.max_length)
    new_tokens = limits.pop() if limits else max(model.max_length - len(ids) + 1, 1)
    model.check(ids, new_tokens, "messages")
    if request.logprobs:
        check_logprobs(request.n * new_tokens, request.top_logprobs)
    return Work([ChatChoice(index, ids, new_tokens, request, model, emit) for index in range(request.n)], request.n)


class ChatChoice(Choice):
    """The assistant's next turn. One that may call tools or reason is sent whole, since only its end shows that."""

    def __init__(
        self, index: int, ids: list[int], new_tokens: int, request: ChatRequest, model: ServedModel, emit: Emit
    ) -> None:
        assert model.chat is not None
        self._index = index
        self._request = request
        self._model = model
        self._emit = emit
        self._may_call = bool(request.tools) and request.tool_choice == "auto"
        self._chat = model.chat
        self._is_piecewise = request.stream and not self._may_call and not model.chat.answer_header
        self._has_emitted = False
        self._tokens_reported = 0
        self._stop_tokens = model.chat.stop_tokens
        on_text = self._emit_text if self._is_piecewise else lambda text: None
        self._stream = TextStream(model.tokenizer, [], [*request.stops, *model.chat.stops], on_text, self._stop_tokens)
        self.generation = new_generation(request, model, ids, new_tokens, index, self._stream)
        self.generation.wants_logprobs = request.logprobs

    def finish(self) -> None:
        reasoning, text = self._chat.parts(self._stream.close())
        reason = self.generation.finish_reason
        message: Message = {"content": text}
        if self._may_call:
            message = self._with_calls(text)
            reason = "tool_calls" if "tool_calls" in message and reason == "stop" else reason
        if reasoning:
            message["reasoning_content"] = reasoning
        if not self._request.stream:
            self._send("message", {"role": ASSISTANT, "refusal": None} | message, reason)
            return
        if not self._is_piecewise or not self._has_emitted:
            self._emit_delta(message)
        self._send("delta", {}, reason)

    def _with_calls(self, answer: str) -> Message:
        text, calls = tool_calls_in(answer)
        if not calls:
            return {"content": text}
        entries = [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
            | ({"index": number} if self._request.stream else {})
            for number, call in enumerate(calls if self._request.parallel_tool_calls else calls[:1])
        ]
        return {"content": text or None, "tool_calls": entries}

    def _emit_text(self, text: str) -> None:
        self._emit_delta({"content": text})

    def _emit_delta(self, delta: Message) -> None:
        self._send("delta", delta if self._has_emitted else {"role": ASSISTANT} | delta, None)
        self._has_emitted = True

    def _send(self, field: str, message: Message, finish_reason: str | None) -> None:
        has_logprobs = self._request.logprobs and finish_reason not in ("error", "cancelled")
        logprobs = {"content": self._new_logprobs(), "refusal": None} if has_logprobs else None
        self._emit({"index": self._index, field: message, "logprobs": logprobs, "finish_reason": finish_reason})

    def _new_logprobs(self) -> list[dict[str, Any]]:
        """Returns an entry for each token of the text since the last chunk."""
        new = slice(self._tokens_reported, len(self.generation.tokens))
        self._tokens_reported = new.stop
        entries = []
        for token, entry in zip(self.generation.tokens[new], self.generation.logprobs[new], strict=True):
            if token not in self._stop_tokens.special:
                others = [self._entry(*other) for other in likeliest(entry, self._request.top_logprobs)]
                entries.append(self._entry(token, float(entry.logprob)) | {"top_logprobs": others})
        return entries

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        model = self._model
        return {"token": model.token_text(token), "logprob": logprob, "bytes": list(model.token_bytes(token))}


def _prompt(request: ChatRequest, chat: Chat, max_length: int) -> list[int]:
    if len(request.messages) > max_length:
        message = f"{len(request.messages)} messages exceed the context of {max_length} tokens."
        raise HttpError(400, message, "messages", "context_length_exceeded")
    effort = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
    knows_developers = any("developer" in source for source in chat.encoder.template.sources.values())
    try:
        messages = [_for_template(message, knows_developers) for message in messages_of(request.messages)]
        tools = request.tools if request.tools and request.tool_choice == "auto" else None
        return chat.prompt(Conversation(messages, tools, request.chat_template_kwargs | effort))
    except Refusal as refusal:
        raise HttpError(400, f"messages{refusal}", "messages") from None


def _for_template(message: Message, knows_developers: bool) -> Message:
    """Clients send a call's arguments as JSON text, where templates take an object."""
    if message["role"] == "developer" and not knows_developers:
        return message | {"role": "system"}
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):  # The template gets it as it is.
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message
