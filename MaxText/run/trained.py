"""A trained model, ready to score and to generate."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.errors import Refusal
from MaxText.inference.generation import Generator
from MaxText.inference.sampling import Sampler
from MaxText.model.execution import Tokens
from MaxText.parallel import runtime
from MaxText.pyconfig import Config
from MaxText.run.assemble import build_model
from MaxText.run.feeding import find_tokenizer
from MaxText.run.weights import initial_params
from MaxText.tokenizer import Tokenizer


class Model:
    """Made by `api.load`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._model = build_model(config, runtime.start(config.runtime), packed=False)
        self._params = initial_params(config, self._model)
        self._logits = jax.jit(self._model.logits, out_shardings=self._model.execution.layout.sharding())

    def logits(self, tokens: Any) -> np.ndarray:
        """Integer ids [batch, length] to float32 [batch, length, vocabulary]."""
        tokens, size = np.asarray(tokens), self._model.spec.vocab_size
        if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
            raise Refusal(f"logits takes integers of shape [batch, length], not {tokens.dtype} {list(tokens.shape)}.")
        if tokens.min() < 0 or tokens.max() >= size:
            raise Refusal(f"The ids run from {tokens.min()} to {tokens.max()}, but vocab_size={size}.")
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        return np.asarray(self._logits(self._params, tokens.astype(np.int32), Tokens(positions)))

    def generate(self, prompts: str | Sequence[str], max_new_tokens: int | None = None, **keys: Any) -> list[str]:
        """One completion for each prompt. `keys` override the decoding keys for this call."""
        config = self._config.replace(**keys)
        decode, length, encoder = config.decode, config.batch.max_target_length, self._tokenizer
        sampler = Sampler.from_keys(decode)
        start = [encoder.bos_id] if config.tokenizer.add_bos and encoder.bos_id is not None else []
        encoded = [[*start, *ids] for ids in encoder.encode([prompts] if isinstance(prompts, str) else prompts)]
        if not all(encoded):
            raise Refusal("A prompt is empty, and there is no BOS to start from. Give it some text.")
        longest = max(map(len, encoded))
        if max_new_tokens is None:
            if longest > decode.max_prefill_predict_length or decode.max_prefill_predict_length > length:
                raise Refusal(
                    f"max_prefill_predict_length={decode.max_prefill_predict_length} should lie between the "
                    f"prompt's {longest} tokens and max_target_length={length}."
                )
            max_new_tokens = length - decode.max_prefill_predict_length + 1
        completions = self._generator(encoded, max_new_tokens, sampler, decode.decode_seed, encoder.eos_id)
        # Decoded with the prompt, since a piece's leading space depends on what comes before it.
        return [
            encoder.decode([*prompt, *new]).removeprefix(encoder.decode(prompt))
            for prompt, new in zip(encoded, completions, strict=True)
        ]

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return find_tokenizer(self._config)

    @functools.cached_property
    def _generator(self) -> Generator:
        return Generator(self._model, self._params)
