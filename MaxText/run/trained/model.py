"""A trained model, ready to score and to generate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from MaxText import console
from MaxText.errors import Refusal
from MaxText.inference.cache import CacheFormat
from MaxText.inference.engine import Engine, Generation
from MaxText.inference.runner import Runner
from MaxText.inference.sampling import Sampler
from MaxText.inference.saved_prompts import SavedPrompts
from MaxText.inference.text import TextStream
from MaxText.parallel import runtime
from MaxText.pyconfig import Config, Trait, keys_with
from MaxText.run.execution import build_model
from MaxText.run.inputs.loader import find_tokenizer
from MaxText.run.trained.quantize import params_for_inference
from MaxText.tokenizer import Tokenizer


class Loaded:
    """The parts that decode, serve and the API share."""

    def __init__(self, config: Config) -> None:
        self.config, self.devices = config, runtime.start(config.runtime)
        for hint in config.hints():
            console.say(f"note: {hint}")
        model = build_model(config, self.devices, packed=False)
        self.runner = Runner(model, params_for_inference(config, model))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return find_tokenizer(self.config)

    def encode(self, prompt: str) -> list[int]:
        start = [self.tokenizer.bos_id] if self.config.tokenizer.add_bos and self.tokenizer.bos_id is not None else []
        if not (ids := [*start, *self.tokenizer.encode([prompt])[0].tolist()]):
            raise Refusal("The prompt is empty, and there is no BOS to start from. Give it some text.")
        return ids

    def engine(self, config: Config, slots: int) -> Engine:
        keys, execution = config.decode, self.runner.model.execution
        # The default order suits a TPU. Elsewhere it would cost a transposed copy of the cache for every token.
        ordered = execution.layout.platform == "tpu" or "ar_cache_axis_order" in config.given | config.changed().keys()
        form = CacheFormat(
            execution.layout,
            execution.dtype,
            order=tuple(map(int, keys.ar_cache_axis_order.split(","))) if ordered else CacheFormat.order,
            quantization=keys.kv_quant_dtype if keys.quantize_kvcache else "",
            shared_scale=(3,) if keys.kv_quant_axis == "dkv" else (2, 3),
            block=keys.ragged_block_size * keys.use_ragged_attention,
        )
        engine = Engine(self.runner, form, slots)
        if keys.prefill_cache_dir:
            engine.prefill = SavedPrompts(self.runner, keys.prefill_cache_dir, keys.load_from_prefill_dir)
        return engine

    def slots(self, config: Config) -> int:
        return max(int(config.batch.per_device_batch_size * len(self.devices)), 1)

    def complete(
        self, config: Config, prompts: Sequence[str], count: int | None, on_text: Callable[[str], None] = lambda _: None
    ) -> list[str]:
        keys, length, encoded = config.decode, config.batch.max_target_length, [*map(self.encode, prompts)]
        if not encoded:
            return []
        longest, sampler = max(map(len, encoded)), Sampler.from_keys(keys)
        if count is None:
            if not longest <= keys.max_prefill_predict_length <= length:
                raise Refusal(
                    f"max_prefill_predict_length={keys.max_prefill_predict_length} should lie between the longest "
                    f"prompt's {longest} tokens and max_target_length={length}."
                )
            count = length - keys.max_prefill_predict_length + 1
        streams = [TextStream(self.tokenizer, ids, keys.decode_stop_strings, on_text) for ids in encoded]
        generations = (Generation(ids, count, sampler, text.add) for ids, text in zip(encoded, streams, strict=True))
        self.engine(config, min(len(prompts), self.slots(config))).run(generations)
        return [stream.close() for stream in streams]


class Model:
    """Made by `api.load`."""

    def __init__(self, config: Config) -> None:
        self._loaded = Loaded(config)

    def logits(self, tokens: Any) -> np.ndarray:
        """Integer ids [batch, length] to float32 [batch, length, vocabulary]."""
        tokens, size = np.asarray(tokens), self._loaded.runner.model.spec.vocab_size
        if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
            raise Refusal(f"logits takes integers of shape [batch, length], not {tokens.dtype} {list(tokens.shape)}.")
        if tokens.min() < 0 or tokens.max() >= size:
            raise Refusal(f"The ids run from {tokens.min()} to {tokens.max()}, but vocab_size={size}.")
        return self._loaded.runner.logits(tokens)

    def generate(self, prompts: str | Sequence[str], max_new_tokens: int | None = None, **keys: Any) -> list[str]:
        """One completion for each prompt. `keys` override the `decode_*` and cache keys for this call."""
        config = self._loaded.config
        if others := ", ".join(sorted(keys.keys() - keys_with(Trait.PER_CALL))):
            raise Refusal(f"generate does not take {others}. It takes max_new_tokens, and the sampling and cache keys.")
        if max_new_tokens is not None and max_new_tokens < 0:
            raise Refusal(f"max_new_tokens={max_new_tokens} is negative.")
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        return self._loaded.complete(config.override(**keys), texts, max_new_tokens)
