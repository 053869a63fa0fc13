"""The request and the answer of /v1/completions."""

import dataclasses
import itertools
import secrets
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from MaxText.inference.engine import Generation
from MaxText.inference.runner import MOST_ALTERNATIVES, LogProbs
from MaxText.inference.sampling import Sampler
from MaxText.inference.text import StopTokens, TextStream
from MaxText.tokenizer import Tokenizer

Stop = Annotated[str, Field(max_length=256)]
Chunk = dict[str, Any]  # One entry of an answer's `choices`: a whole completion, or the next part of a streamed one.


class HttpError(Exception):
    """A request that is answered with this status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class StreamOptions(BaseModel):
    """The `stream_options` of a request."""

    model_config = ConfigDict(extra="forbid")

    include_usage: bool = False


class CompletionRequest(BaseModel):
    """The body of a request. An option that is not supported is accepted only at its neutral value."""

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
    logprobs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)] | None = None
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
        """Returns the request in a JSON body, where null stands for a default. Raises `HttpError` if it is wrong."""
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
        """The prompts, each a text or a list of ids."""
        is_single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """What the routes need to know of the model."""

    name: str
    tokenizer: Tokenizer
    encode: Callable[[str], list[int]]  # With BOS, where the model has one.
    vocab_size: int
    max_length: int
    stop_tokens: StopTokens

    def ids(self, prompt: str | list[int], new_tokens: int) -> list[int]:
        """Returns a prompt's ids. Raises `HttpError` unless they are valid and leave room for the new tokens."""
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
    """One completion of a request.

    `emit` gets each chunk of it, from the scheduler's thread. The last chunk has a finish reason, and without `stream`
    it is the only one.
    """

    def __init__(
        self, index: int, ids: list[int], request: CompletionRequest, model: ServedModel, emit: Callable[[Chunk], Any]
    ) -> None:
        self._index = index
        self._request = request
        self._tokenizer = model.tokenizer
        self._emit = emit
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        on_text = self._emit_chunk if request.stream else lambda text: None
        self._stream = TextStream(model.tokenizer, ids, stops, on_text, model.stop_tokens)
        self._echoed_pieces = self._pieces(ids) if request.echo else []
        self._has_emitted = False
        self._tokens_reported = 0
        self._text_offset = 0

        # The n completions of one prompt get consecutive seeds.
        seed = secrets.randbits(32) if request.seed is None else (request.seed + index % request.n) % 2**32
        wants_logprobs = request.logprobs is not None
        self.generation = Generation(
            ids,
            request.max_tokens,
            Sampler(request.temperature, request.top_k, request.top_p, seed),
            on_token=self._stream.add,
            wants_logprobs=wants_logprobs,
            wants_prompt_logprobs=wants_logprobs and request.echo,
        )

    def finish(self) -> None:
        """Emits the last chunk."""
        text = self._stream.close()
        self._emit_chunk("" if self._request.stream else text, self.generation.finish_reason)

    def _pieces(self, ids: list[int]) -> list[str]:
        """Returns the text of each token."""
        stream = TextStream(self._tokenizer, [])
        for token in ids:
            stream.add(token)
        return stream.pieces

    def _emit_chunk(self, text: str, finish_reason: str | None = None) -> None:
        if not self._has_emitted:
            text = "".join(self._echoed_pieces) + text
            self._has_emitted = True
        has_logprobs = self.generation.wants_logprobs and finish_reason != "error"
        logprobs = self._new_logprobs() if has_logprobs else None
        self._emit({"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason})

    def _new_logprobs(self) -> dict[str, list[Any]]:
        """Returns the `logprobs` field for the tokens since the last chunk."""
        all_pieces = self._echoed_pieces + self._stream.pieces
        all_logprobs: list[LogProbs | None] = list(self.generation.logprobs)
        if self._echoed_pieces:
            all_logprobs.insert(0, None)  # Nothing predicts a prompt's first token.
        pieces = all_pieces[self._tokens_reported :]
        logprobs = all_logprobs[self._tokens_reported : len(all_pieces)]
        *offsets, self._text_offset = itertools.accumulate(map(len, pieces), initial=self._text_offset)
        self._tokens_reported = len(all_pieces)
        return {
            "tokens": pieces,
            "text_offset": offsets,
            "token_logprobs": [float(entry.logprob) if entry else None for entry in logprobs],
            "top_logprobs": [self._alternatives(entry) if entry else None for entry in logprobs],
        }

    def _alternatives(self, entry: LogProbs) -> dict[str, float]:
        """Returns the likeliest tokens' log-probabilities by their text. Of two that read alike, the likelier stays."""
        count = self._request.logprobs
        anchor = self._tokenizer.encode(["a"])[0].tolist()  # Decoded before each token, so that a leading space shows.
        anchor_length = len(self._tokenizer.decode(anchor))
        by_text: dict[str, float] = {}
        for token, logprob in zip(entry.top_ids[:count].tolist(), entry.top_logprobs[:count].tolist(), strict=True):
            by_text.setdefault(self._tokenizer.decode([*anchor, token])[anchor_length:], logprob)
        return by_text
