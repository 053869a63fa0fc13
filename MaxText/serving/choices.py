"""What the completions of both routes share: the served model, and one sequence on its way to the client."""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from MaxText.inference.chat import Chat
from MaxText.inference.engine import Generation
from MaxText.inference.runner import LogProbs
from MaxText.inference.sampling import LogitBias, Sampler
from MaxText.inference.text import StopTokens, TextStream
from MaxText.serving.requests import GenerationRequest, HttpError
from MaxText.tokenizer import Tokenizer

Chunk = dict[str, Any]  # One entry of an answer's `choices`: a whole completion, or the next part of a streamed one.
Emit = Callable[[Chunk], Any]

MOST_LOGPROBS = 2**21  # In one answer, which is held in memory.


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """What the routes need to know of the model."""

    name: str
    tokenizer: Tokenizer
    encode: Callable[[str], list[int]]  # With BOS, where the model has one.
    vocab_size: int
    max_length: int
    stop_tokens: StopTokens
    chat: Chat | None = None  # None: it has no chat template.

    def check(self, ids: Sequence[int], new_tokens: int, param: str) -> None:
        """Raises `HttpError` unless a prompt's ids are valid and leave room for the new tokens."""
        if not ids or min(ids) < 0 or max(ids) >= self.vocab_size:
            raise HttpError(
                400, f"{param}: it needs at least one token, and ids from 0 to {self.vocab_size - 1}.", param
            )
        if len(ids) + max(new_tokens - 1, 0) > self.max_length:
            message = (
                f"A prompt of {len(ids)} tokens and max_tokens={new_tokens} exceed the context of {self.max_length}."
            )
            raise HttpError(400, message, param, "context_length_exceeded")

    def token_bytes(self, token: int) -> bytes:
        return self._bytes.get(token) or b"<%d>" % token

    def token_text(self, token: int) -> str:
        """Returns a token's text. A part of a character is spelled out, so that no two tokens read alike."""
        content = self.token_bytes(token)
        try:
            return content.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)

    @functools.cached_property
    def _bytes(self) -> dict[int, bytes]:
        texts = {**self.tokenizer.pieces(), **{token: name for name, token in self.tokenizer.specials().items()}}
        return {token: text if isinstance(text, bytes) else text.encode() for token, text in texts.items()}


class Choice:
    """One completion of a request.

    `emit` gets each chunk of it, from the scheduler's thread. The last chunk has a finish reason, and without `stream`
    it is the only one.
    """

    generation: Generation

    def finish(self) -> None:
        """Emits the last chunk."""
        raise NotImplementedError


class Work(NamedTuple):
    """A request's completions."""

    choices: list[Choice]
    per_prompt: int  # They come in runs of this many, one run for each prompt.
    # Picks the answer's choices from the finished ones, which are in order.
    select: Callable[[list[Chunk]], list[Chunk]] = list


def new_generation(
    request: GenerationRequest, model: ServedModel, ids: list[int], new_tokens: int, nth: int, stream: TextStream
) -> Generation:
    """Returns the `nth` generation of one prompt. Those of a prompt get consecutive seeds."""
    if max(request.logit_bias, default=0) >= model.vocab_size:
        raise HttpError(400, f"logit_bias: its tokens should be ids from 0 to {model.vocab_size - 1}.", "logit_bias")
    seed = secrets.randbits(32) if request.seed is None else (request.seed + nth) % 2**32
    sampler = Sampler(request.temperature, request.top_k, request.top_p, seed, model.tokenizer.vocab_size)
    logit_bias = LogitBias(request.logit_bias, request.frequency_penalty, request.presence_penalty)
    return Generation(ids, new_tokens, sampler, on_token=stream.add, logit_bias=logit_bias if any(logit_bias) else None)


def check_logprobs(tokens: int, alternatives: int) -> None:
    """Refuses a request for more log-probabilities than one answer may hold."""
    if (count := tokens * (alternatives + 1)) > MOST_LOGPROBS:
        message = f"The request asks for up to {count} log-probabilities, and the limit is {MOST_LOGPROBS}. Split it."
        raise HttpError(400, message, "logprobs")


def likeliest(entry: LogProbs, count: int) -> list[tuple[int, float]]:
    """Returns the likeliest tokens in one place, with their log-probabilities."""
    return list(zip(entry.top_ids[:count].tolist(), entry.top_logprobs[:count].tolist(), strict=True))
