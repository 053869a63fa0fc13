"""A model as lm-evaluation-harness asks it. This file imports the harness, so it is imported only for `eval_tasks`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM

from MaxText import console
from MaxText.errors import Refusal
from MaxText.evaluation.generation import Prompt
from MaxText.evaluation.scoring import Query, Scores
from MaxText.inference.sampling import Sampler
from MaxText.tokenizer import Tokenizer

_DEFAULT_NEW_TOKENS = 256  # The harness's own.
_LENGTH_SETTINGS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_USED_SETTINGS = {"until", "do_sample", "temperature", "top_k", "top_p", *_LENGTH_SETTINGS}


class HarnessModel(TemplateLM):
    """Turns the harness's requests into tokens as its `hf` back end does, so that the scores can be compared."""

    def __init__(
        self,
        encoder: Tokenizer,
        add_bos: bool,
        context: int,
        score: Callable[[Sequence[Query]], list[Scores]],
        write: Callable[[Sequence[Prompt]], list[str]],
    ) -> None:
        super().__init__()
        self._encoder = encoder
        self._add_bos = add_bos and encoder.bos_id is not None
        self._context = context
        self._score = score
        self._write = write

    @property
    def eot_token_id(self) -> int | None:
        return self._encoder.eos_id

    @property
    def prefix_token_id(self) -> int:
        """What a text without context is predicted from."""
        for token in (self._encoder.bos_id, self._encoder.eos_id):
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
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        queries = []
        for (_context, text), context, continuation in requests:
            if not continuation:
                raise Refusal(f"A task's answer {text!r:.60} adds no token to its question. Check target_delimiter.")
            context = context or [self.prefix_token_id]
            queries.append(Query(np.array(context + continuation, np.int32), len(context)))
        self._report_cut(sum(len(query.tokens) > self._context + 1 for query in queries), len(queries))
        return [(float(logprobs.sum()), bool(is_likeliest.all())) for logprobs, is_likeliest in self._score(queries)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        texts = (self.tok_encode(request.args[0]) for request in requests)
        queries = [Query(np.array([self.prefix_token_id, *tokens], np.int32), 1) for tokens in texts]
        return [float(scores.logprobs.sum()) for scores in self._score(queries)]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        prompts = []
        cut = 0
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
            cut += len(tokens) > room
            stops = settings.get("until") or []
            stops = [stops] if isinstance(stops, str) else stops
            prompts.append(Prompt(tokens[-room:], new_tokens, _sampler(settings, seed), stops))
        self._report_cut(cut, len(prompts))
        return self._write(prompts)

    def _report_cut(self, count: int, total: int) -> None:
        if count:
            console.warn_once(
                f"{count:,} of {total:,} requests of the tasks do not fit a context of {self._context} tokens, "
                "so the model does not see their beginnings."
            )


def _sampler(settings: Mapping[str, Any], seed: int) -> Sampler:
    if unused := sorted(settings.keys() - _USED_SETTINGS):
        console.warn_once(f"A task's generation_kwargs has {', '.join(unused)}, which is not applied here.")
    temperature = float(settings.get("temperature") or 0)
    if not settings.get("do_sample", temperature > 0):
        return Sampler()
    return Sampler(float(settings.get("temperature", 1)), settings.get("top_k") or 0, settings.get("top_p") or 1, seed)
