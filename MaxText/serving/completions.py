"""The request and the answer of /v1/completions."""

import dataclasses
import itertools
import secrets
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from MaxText.inference.engine import Generation
from MaxText.inference.runner import ALTERNATIVES
from MaxText.inference.sampling import Sampler
from MaxText.inference.text import TextStream
from MaxText.tokenizer import Tokenizer

Stop = Annotated[str, Field(max_length=256)]


class HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    include_usage: bool = False


class CompletionRequest(BaseModel):
    """What we cannot honour is accepted only at its neutral value."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    model: str = ""
    max_tokens: Annotated[int, Field(ge=0)] = 16
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0, lt=2**31)] = 0
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=ALTERNATIVES)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""
    best_of: Literal[1] = 1
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}
    suffix: Literal[""] = ""

    @classmethod
    def parse(cls, body: Any) -> "CompletionRequest":
        if not isinstance(body, dict):
            raise HttpError(400, "The body should be a JSON object.")
        try:
            return cls.model_validate({name: value for name, value in body.items() if value is not None})
        except ValidationError as error:
            faults = {
                str(fault["loc"][0] if fault["loc"] else "body")[:80]: fault["msg"] for fault in error.errors()[:8]
            }
            raise HttpError(400, "; ".join(f"{name}: {text}" for name, text in faults.items())) from None

    @property
    def prompts(self) -> list[Any]:
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if single else list(self.prompt)


@dataclasses.dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    encode: Callable[[str], list[int]]  # With BOS, where the model has one.
    vocab_size: int
    max_length: int

    def ids(self, prompt: str | list[int], new_tokens: int) -> list[int]:
        try:
            ids = self.encode(prompt) if isinstance(prompt, str) else prompt
        except ValueError as error:
            raise HttpError(400, f"prompt: {error}") from None
        if not ids or min(ids) < 0 or max(ids) >= self.vocab_size:
            raise HttpError(400, f"prompt: it needs at least one token, and ids from 0 to {self.vocab_size - 1}.")
        if len(ids) + max(new_tokens - 1, 0) > self.max_length:
            raise HttpError(
                400,
                f"A prompt of {len(ids)} tokens and max_tokens={new_tokens} exceed the context of {self.max_length}.",
            )
        return ids


class Choice:
    """One completion. `emit` gets each new part of it, from the scheduler's thread; the last has a finish reason."""

    def __init__(
        self, index: int, ids: list[int], request: CompletionRequest, model: ServedModel, emit: Callable[[Any], None]
    ) -> None:
        self._index, self._request, self._tokenizer, self._emit = index, request, model.tokenizer, emit
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        self._stream = TextStream(model.tokenizer, ids, stops, self._part if request.stream else lambda text: None)
        self._echo = [*self._pieces(ids)] if request.echo else []
        self._reported, self._offset, self._begun = 0, 0, False
        seed = secrets.randbits(32) if request.seed is None else (request.seed + index % request.n) % 2**32
        scored, sampler = request.logprobs is not None, Sampler(request.temperature, request.top_k, request.top_p, seed)
        self.generation = Generation(
            ids, request.max_tokens, sampler, self._stream.add, scored, scored and request.echo
        )

    def finish(self) -> None:
        text = self._stream.close()
        self._part("" if self._request.stream else text, self.generation.finish)

    def _pieces(self, ids: list[int]) -> list[str]:
        stream = TextStream(self._tokenizer, [])
        for token in ids:
            stream.add(token)
        return stream.pieces

    def _part(self, text: str, finish: str | None = None) -> None:
        echoed, self._begun = "" if self._begun else "".join(self._echo), True
        logprobs = self._logprobs() if self.generation.scored and finish != "error" else None
        self._emit({"index": self._index, "text": echoed + text, "logprobs": logprobs, "finish_reason": finish})

    def _logprobs(self) -> dict[str, list[Any]]:
        """Of the tokens since the last part. Nothing predicts a prompt's first token."""
        pieces = (self._echo + self._stream.pieces)[self._reported :]
        scores = ([None] * bool(self._echo) + list(self.generation.scores))[self._reported :][: len(pieces)]
        offsets = list(itertools.accumulate(map(len, pieces), initial=self._offset))
        self._reported, self._offset = self._reported + len(pieces), offsets.pop()
        return {
            "tokens": pieces,
            "text_offset": offsets,
            "token_logprobs": [score and float(score.chosen) for score in scores],
            "top_logprobs": [score and self._alternatives(score) for score in scores],
        }

    def _alternatives(self, score: Any) -> dict[str, float]:
        """Where two tokens read the same, the likelier one stays."""
        likeliest = list(zip(score.top_ids.tolist(), score.top.tolist(), strict=True))[: self._request.logprobs]
        anchor = self._tokenizer.encode(["a"])[0].tolist()  # So that a leading space shows.
        named: dict[str, float] = {}
        for token, value in likeliest:
            named.setdefault(self._tokenizer.decode([*anchor, token])[len(self._tokenizer.decode(anchor)) :], value)
        return named
