"""The answers of /v1/completions."""

import functools
import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from MaxText.inference.runner import LogProbs
from MaxText.inference.text import TextStream
from MaxText.serving.choices import Choice, Chunk, Emit, ServedModel, Work, check_logprobs, likeliest, new_generation
from MaxText.serving.requests import CompletionRequest, HttpError


def candidates_per_prompt(request: CompletionRequest) -> int:
    if request.best_of == 1:
        return request.n
    if request.best_of < request.n or (request.stream and request.best_of > request.n):
        raise HttpError(400, "best_of: it should be at least n, and with stream it should equal n.", "best_of")
    return request.best_of


def work_for(request: CompletionRequest, model: ServedModel, emit: Emit) -> Work:
    """Returns the completions of each prompt, in the prompts' order."""
    count = candidates_per_prompt(request)
    prompts = [_ids(prompt, request, model) for prompt in request.prompts]
    if request.logprobs is not None:
        tokens = sum(request.max_tokens + request.echo * len(ids) for ids in prompts)
        check_logprobs(count * tokens, request.logprobs)
    choices: list[Choice] = []
    for prompt, ids in zip(request.prompts, prompts, strict=True):
        echoed = _echoed_pieces(prompt, ids, model) if request.echo else []
        for _ in range(count):
            choices.append(TextChoice(len(choices), ids, echoed, request, model, emit))
    if count == request.n:
        return Work(choices, count)
    return Work(choices, count, functools.partial(_best, choices, count, request.n))


class TextChoice(Choice):
    """A prompt's continuation."""

    def __init__(
        self, index: int, ids: list[int], echoed: list[str], request: CompletionRequest, model: ServedModel, emit: Emit
    ) -> None:
        self._index = index
        self._request = request
        self._model = model
        self._emit = emit
        on_text = self._emit_chunk if request.stream else lambda text: None
        self._stream = TextStream(model.tokenizer, ids, request.stops, on_text, model.stop_tokens)
        self._echoed_pieces = echoed
        self._has_emitted = False
        self._tokens_reported = 0
        self._text_offset = 0

        count = candidates_per_prompt(request)
        self.generation = new_generation(request, model, ids, request.max_tokens, index % count, self._stream)
        self.generation.wants_logprobs = request.logprobs is not None or count > request.n
        self.generation.wants_prompt_logprobs = request.logprobs is not None and request.echo

    def finish(self) -> None:
        text = self._stream.close()
        self._emit_chunk("" if self._request.stream else text, self.generation.finish_reason)

    def _emit_chunk(self, text: str, finish_reason: str | None = None) -> None:
        if not self._has_emitted:
            text = "".join(self._echoed_pieces) + text
            self._has_emitted = True
        has_logprobs = self._request.logprobs is not None and finish_reason not in ("error", "cancelled")
        logprobs = self._new_logprobs() if has_logprobs else None
        self._emit({"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason})

    def _new_logprobs(self) -> dict[str, list[Any]]:
        """Returns the `logprobs` field for the tokens since the last chunk."""
        all_pieces = self._echoed_pieces + self._stream.pieces
        all_tokens = self.generation.tokens
        all_logprobs: list[LogProbs | None] = list(self.generation.logprobs)
        if self._echoed_pieces:
            all_tokens = self.generation.prompt + all_tokens
            all_logprobs.insert(0, None)  # Nothing predicts a prompt's first token.
        new = slice(self._tokens_reported, len(all_pieces))
        *offsets, self._text_offset = itertools.accumulate(map(len, all_pieces[new]), initial=self._text_offset)
        self._tokens_reported = len(all_pieces)
        return {
            "tokens": all_pieces[new],
            "text_offset": offsets,
            "token_logprobs": [float(entry.logprob) if entry else None for entry in all_logprobs[new]],
            "top_logprobs": list(map(self._alternatives, all_tokens[new], all_logprobs[new])),
        }

    def _alternatives(self, token: int, entry: LogProbs | None) -> dict[str, float] | None:
        """Returns the log-probabilities of the likeliest tokens, and of the one that was taken, by their text."""
        if entry is None:
            return None
        by_text: dict[str, float] = {}
        for other, logprob in (*likeliest(entry, self._request.logprobs or 0), (token, float(entry.logprob))):
            by_text.setdefault(self._model.token_text(other), logprob)
        return by_text


def _ids(prompt: str | list[int], request: CompletionRequest, model: ServedModel) -> list[int]:
    try:
        ids = model.encode(prompt) if isinstance(prompt, str) else prompt
    except ValueError as error:
        raise HttpError(400, f"prompt: {error}", "prompt") from None
    model.check(ids, request.max_tokens, "prompt")
    return ids


def _echoed_pieces(prompt: str | list[int], ids: list[int], model: ServedModel) -> list[str]:
    """Returns the text of each token of a prompt. A BOS that the server has added has none."""
    tokenizer = model.tokenizer
    stream = TextStream(tokenizer, [])
    for token in ids:
        stream.add(token)
    added = len(ids) - len(tokenizer.encode([prompt])[0]) if isinstance(prompt, str) else 0
    pieces = stream.pieces
    for place in range(added, len(ids)):
        if ids[place] in (tokenizer.bos_id, tokenizer.eos_id):
            pieces[place] += model.token_text(ids[place])
    return pieces


def _best(choices: Sequence[Choice], candidates: int, wanted: int, finished: list[Chunk]) -> list[Chunk]:
    """Returns those of each prompt's candidates that have the highest mean log-probability."""

    def score(chunk: Chunk) -> float:
        generation = choices[chunk["index"]].generation
        own = generation.logprobs[len(generation.logprobs) - len(generation.tokens) :]
        return statistics.fmean(float(entry.logprob) for entry in own) if own else 0.0

    best = []
    for first in range(0, len(finished), candidates):
        best += sorted(finished[first : first + candidates], key=score, reverse=True)[:wanted]
    return [chunk | {"index": index} for index, chunk in enumerate(best)]
