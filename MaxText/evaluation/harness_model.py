"""A model as lm-evaluation-harness asks it. This file imports the harness, so it is imported only for `eval_tasks`."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM

from MaxText.errors import Refusal
from MaxText.evaluation.generation import Prompt
from MaxText.evaluation.scoring import Query, Scores
from MaxText.inference.chat import Chat
from MaxText.inference.sampling import Sampler
from MaxText.tokenizer import Tokenizer
from MaxText.tokenizer.chat.conversation import Conversation
from MaxText.tokenizer.chat.template import settings_in

_DEFAULT_NEW_TOKENS = 256  # The harness's own.
_LENGTH_SETTINGS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_USED_SETTINGS = {"until", "do_sample", "temperature", "top_k", "top_p", *_LENGTH_SETTINGS}
_NEUTRAL_SETTINGS = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "no_repeat_ngram_size": 0, "use_cache": True}


class HarnessModel(TemplateLM):
    """Turns the harness's requests into tokens as its `hf` back end does, so that the scores can be compared."""

    def __init__(
        self,
        encoder: Tokenizer,
        add_bos: bool,
        context: int,
        score: Callable[[Sequence[Query]], list[Scores]],
        write: Callable[[Sequence[Prompt]], list[str]],
        chat: Chat | None = None,
    ) -> None:
        super().__init__()
        self._encoder = encoder
        self._add_bos = add_bos and encoder.bos_id is not None
        self._context = context
        self._score = score
        self._write = write
        self._chat = chat
        self._task_names: list[str] = []  # Of the requests that `loglikelihood` is answering.
        self._has_no_bos = not self._add_bos and settings_in(encoder.files()).get("bos_token", "") is None
        self.was_cut: dict[str, list[bool]] = collections.defaultdict(list)  # For each request, by its task.
        self.doubles_bos = self._add_bos  # In rolling likelihood, as the `hf` back end does.

    @property
    def tokenizer_name(self) -> str:
        """The harness asks for this with a chat template, to name a cache that is not used here."""
        return "maxloom"

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without `add_generation_prompt`, the last message is the beginning of the answer."""
        assert self._chat is not None
        messages = list(chat_history)
        beginning = "" if add_generation_prompt else messages.pop()["content"]
        try:
            return self._chat.encoder.template.render(Conversation(messages), as_prompt=True) + beginning
        except Refusal as refusal:
            raise Refusal(f"A task's question{refusal}") from None

    @property
    def eot_token_id(self) -> int | None:
        return self._encoder.eos_id

    @property
    def prefix_token_id(self) -> int:
        """What a text without context is predicted from."""
        for token in (None if self._has_no_bos else self._encoder.bos_id, self._encoder.eos_id):
            if token is not None:
                return token
        raise Refusal(
            "A task scores a text from its start, but the tokenizer has neither BOS nor EOS to put before it."
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._encoder.encode([string])[0].tolist()
        if self._add_bos and add_special_tokens is not False and ids[:1] != [self._encoder.bos_id]:
            ids.insert(0, self._encoder.bos_id)
        return ids

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        self._task_names = [request.task_name for request in requests]
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        queries = []
        for (_context, text), context, continuation in requests:
            if not continuation:
                raise Refusal(f"A task's answer {text!r:.60} adds no token to its question. Check target_delimiter.")
            context = context or [self.prefix_token_id]
            queries.append(Query(np.array(context + continuation, np.int32), len(context)))
        for task_name, query in zip(self._task_names, queries, strict=True):
            self.was_cut[task_name].append(len(query.tokens) > self._context + 1)
        return [(float(logprobs.sum()), bool(is_likeliest.all())) for logprobs, is_likeliest in self._score(queries)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        texts = (self.tok_encode(request.args[0], add_special_tokens=self.doubles_bos) for request in requests)
        queries = [Query(np.array([self.prefix_token_id, *tokens], np.int32), 1) for tokens in texts]
        return [float(scores.logprobs.sum()) for scores in self._score(queries)]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        prompts = []
        for seed, request in enumerate(requests):
            text, settings = request.args
            tokens = self.tok_encode(text) or [self.prefix_token_id]
            new_tokens = next((int(settings[name]) for name in _LENGTH_SETTINGS if settings.get(name)), None)
            new_tokens = new_tokens or _DEFAULT_NEW_TOKENS
            room = self._context - new_tokens
            if room <= 0:
                raise Refusal(
                    f"The task {request.task_name} generates {new_tokens} tokens, which leaves its prompts no room in "
                    f"max_target_length={self._context}. Raise that, or lower the task's max_gen_toks."
                )
            self.was_cut[request.task_name].append(len(tokens) > room)
            stops = settings.get("until") or []
            stops = [stops] if isinstance(stops, str) else stops
            stops = [*stops, *(self._chat.stops if self._chat else ())]
            prompts.append(Prompt(tokens[-room:], new_tokens, _sampler(settings, seed), stops))
        texts = self._write(prompts)
        return [self._chat.parts(text)[1] for text in texts] if self._chat else texts


def _sampler(settings: Mapping[str, Any], seed: int) -> Sampler:
    for name in sorted(settings.keys() - _USED_SETTINGS):
        if settings[name] not in (None, _NEUTRAL_SETTINGS.get(name)):
            raise Refusal(f"A task's generation_kwargs has {name}={settings[name]}, which is not supported. Remove it.")
    temperature = float(settings.get("temperature") or 0)
    if not settings.get("do_sample", temperature > 0):
        return Sampler()
    return Sampler(float(settings.get("temperature", 1)), settings.get("top_k") or 0, settings.get("top_p") or 1, seed)
