"""A trained model, ready to score and to generate."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from MaxText import console
from MaxText.errors import Refusal
from MaxText.inference.cache import CacheFormat
from MaxText.inference.chat import Chat
from MaxText.inference.engine import Engine, Generation
from MaxText.inference.runner import Runner
from MaxText.inference.sampling import Sampler
from MaxText.inference.saved_prompts import SavedPrompts
from MaxText.inference.text import StopTokens, TextStream, encode_prompt
from MaxText.inference.weights import params_for_inference, with_exact_type_on_cpu
from MaxText.model.build import build_model
from MaxText.parallel import runtime
from MaxText.pyconfig import Config, Trait, keys_with
from MaxText.store import origin
from MaxText.store.tokenizers import tokenizer_of_trained
from MaxText.tokenizer.chat.conversation import Conversation, messages_of
from MaxText.tokenizer.prepared import PreparedTokenizer

# Settings of a generation config that change even greedy text in `transformers`, and the value at which each is idle.
_UNUSED_SETTINGS = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "stop_strings": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "bad_words_ids": None,
    "sequence_bias": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}
_FEW_NEW_TOKENS = 16


class LoadedModel:
    """A model with its weights on the devices, and its tokenizer. `decode`, `serve` and the API share this.

    The methods that take a `Config` read the decoding keys from that, so that each call may have its own.
    """

    def __init__(self, config: Config) -> None:
        self.devices = runtime.start(config.runtime)
        config = with_exact_type_on_cpu(config, self.devices)
        self.config = config
        for hint in config.hints():
            console.say(f"note: {hint}")
        model = build_model(config, self.devices, packed=False)
        self.runner = Runner(model, params_for_inference(config, model))

    @functools.cached_property
    def tokenizer(self) -> PreparedTokenizer:
        """Found on first use, since logits need none."""
        return tokenizer_of_trained(self.config)

    @functools.cached_property
    def stop_tokens(self) -> StopTokens:
        """The tokens that end a completion: those of a Hugging Face model's generation config, or else EOS."""
        source = origin.of_weights(self.config, self.tokenizer)
        settings = source.generation
        if unused := [name for name, idle in _UNUSED_SETTINGS.items() if settings.get(name) not in (None, [], idle)]:
            console.say(f"note: the model's generation config has {', '.join(unused)}, which is not applied here.")
        return StopTokens.of(self.tokenizer, source.stop_ids(self.tokenizer))

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat.for_tokenizer(self.tokenizer, self.stop_tokens.special | self.stop_tokens.ordinary)

    @functools.cached_property
    def context_length(self) -> int:
        """The longest conversation, or request to a server."""
        length = origin.context_length(self.config)
        return min(length, self.runner.model.spec.learned_positions or length)

    def encode(self, prompt: str) -> list[int]:
        return self._checked(encode_prompt(self.tokenizer, prompt, self.config.tokenizer.add_bos))

    def _checked(self, ids: list[int]) -> list[int]:
        vocab_size = self.runner.model.spec.vocab_size
        if max(ids) >= vocab_size:
            raise Refusal(
                f"The prompt has token {max(ids)}, which the tokenizer knows but a model of vocab_size={vocab_size} "
                "does not. Leave it out, or train the model on it first."
            )
        return ids

    def engine(self, config: Config, slots: int) -> Engine:
        """Returns a new engine, with an empty cache for this many sequences."""
        keys = config.decode
        execution = self.runner.model.execution
        order_was_given = "ar_cache_axis_order" in config.given | config.changed().keys()
        cache_format = CacheFormat.from_keys(keys, execution.layout, execution.dtype, order_was_given)
        engine = Engine(self.runner, cache_format, slots)
        if keys.prefill_cache_dir:
            model_keys = _changed_architecture_keys(config)
            engine.prefill = SavedPrompts(self.runner, model_keys, keys.prefill_cache_dir, keys.load_from_prefill_dir)
        return engine

    def slots(self, config: Config) -> int:
        """Returns how many prompts run together."""
        return max(int(config.batch.per_device_batch_size * len(self.devices)), 1)

    def complete(
        self,
        config: Config,
        prompts: Sequence[str],
        max_new_tokens: int | None,
        on_text: Callable[[str], None] = lambda text: None,
    ) -> list[str]:
        """Returns one completion for each prompt. Without `max_new_tokens`, the keys set the limit."""
        if config.chat.use_chat_template:
            conversations = [Conversation([{"role": "user", "content": prompt}]) for prompt in prompts]
            return self.answer(config, conversations, max_new_tokens, on_text)
        if config.decode.system_prompt:
            raise Refusal("system_prompt is for a conversation. Add use_chat_template=true, or leave it out.")
        encoded = [self.encode(prompt) for prompt in prompts]
        if not encoded:
            return []
        if max_new_tokens is None:
            max_new_tokens = _new_tokens_by_keys(config, longest_prompt=max(map(len, encoded)))
        stops = config.decode.decode_stop_strings
        streams = [TextStream(self.tokenizer, ids, stops, on_text, self.stop_tokens) for ids in encoded]
        self._generate(config, encoded, [max_new_tokens] * len(encoded), streams)
        return [stream.close() for stream in streams]

    def answer(
        self,
        config: Config,
        conversations: Sequence[Conversation],
        max_new_tokens: int | None,
        on_text: Callable[[str], None] = lambda text: None,
        on_cut: Callable[[str], None] = lambda cause: None,
    ) -> list[str]:
        """Returns the assistant's next turn in each conversation. `on_cut` gets the limit that has cut one short.

        Where a model writes reasoning before its answer, only `on_text` gets that.
        """
        encoded = [self._prompt_of(config, conversation) for conversation in conversations]
        if not encoded:
            return []
        if max_new_tokens is None and config.decode.max_new_tokens != -1:
            max_new_tokens = config.decode.max_new_tokens
        rooms = [self._room_after(ids) for ids in encoded]
        limits = [room if max_new_tokens is None else min(room, max_new_tokens) for room in rooms]
        stops = [*config.decode.decode_stop_strings, *self.chat.stops]
        streams = [TextStream(self.tokenizer, [], stops, on_text, self.chat.stop_tokens) for _ in encoded]
        generations = self._generate(config, encoded, limits, streams)
        answers = [self.chat.parts(stream.close())[1] for stream in streams]
        for generation, room in zip(generations, rooms, strict=True):
            if generation.finish_reason != "length":
                continue
            if len(generation.tokens) == room:
                on_cut(f"the end of the context of {self.context_length} tokens, which max_target_length sets")
            else:
                on_cut(f"max_new_tokens={max_new_tokens}")
        return answers

    def _prompt_of(self, config: Config, conversation: Conversation) -> list[int]:
        chat = self.chat
        try:
            messages = messages_of(conversation.messages)
            if (system := config.decode.system_prompt) and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            ids = chat.prompt(dataclasses.replace(conversation, messages=messages))
        except Refusal as refusal:
            raise Refusal(f"messages{refusal}") from None
        return self._checked(ids)

    def _room_after(self, ids: Sequence[int]) -> int:
        if len(ids) > self.context_length:
            raise Refusal(
                f"The conversation has {len(ids)} tokens, but the context has {self.context_length}. "
                "Shorten it, or raise max_target_length."
            )
        return self.context_length - len(ids) + 1

    def _generate(
        self, config: Config, prompts: Sequence[list[int]], limits: Sequence[int], streams: Sequence[TextStream]
    ) -> list[Generation]:
        sampler = Sampler.from_keys(config.decode, self.tokenizer.vocab_size)
        generations = [
            Generation(ids, limit, sampler, on_token=stream.add)
            for ids, limit, stream in zip(prompts, limits, streams, strict=True)
        ]
        self.engine(config, min(len(prompts), self.slots(config))).run(generations)
        return generations


def _new_tokens_by_keys(config: Config, longest_prompt: int) -> int:
    """Returns `max_new_tokens`, or else MaxText's number: one from the prefill, and one for each later position."""
    if config.decode.max_new_tokens != -1:
        return config.decode.max_new_tokens
    prefill_length = config.decode.max_prefill_predict_length
    total_length = config.batch.max_target_length
    is_set = "max_prefill_predict_length" in config.given | config.changed().keys()
    if not is_set and prefill_length >= total_length:  # The default would leave a short model no room.
        prefill_length = longest_prompt
    if not longest_prompt <= prefill_length <= total_length:
        raise Refusal(
            f"max_prefill_predict_length={prefill_length} should lie between the longest "
            f"prompt's {longest_prompt} tokens and max_target_length={total_length}."
        )
    count = total_length - prefill_length + 1
    if count < _FEW_NEW_TOKENS:
        console.say_once(
            f"note: max_target_length={total_length} leaves {count} new token(s). Set max_new_tokens for more."
        )
    return count


def _changed_architecture_keys(config: Config) -> dict[str, Any]:
    """Returns the keys that say what the model computes. Defaults are left out, since a later release has more."""
    architecture = config.flat("model", "positions", "experts").keys() & keys_with(Trait.GUARDED)
    return {key: value for key, value in config.changed().items() if key in architecture or key in config.plugin_keys}


class Model:
    """A trained model, as `api.load` returns it."""

    def __init__(self, config: Config) -> None:
        self._loaded = LoadedModel(config)

    def logits(self, tokens: Any) -> np.ndarray:
        """Runs the forward pass.

        Args:
            tokens: Integer token ids, [batch, length].

        Returns:
            The float32 logits of each next token, [batch, length, vocabulary].
        """
        tokens = np.asarray(tokens)
        vocab_size = self._loaded.runner.model.spec.vocab_size
        if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
            raise Refusal(f"logits takes integers of shape [batch, length], not {tokens.dtype} {list(tokens.shape)}.")
        if tokens.min() < 0 or tokens.max() >= vocab_size:
            raise Refusal(f"The ids run from {tokens.min()} to {tokens.max()}, but vocab_size={vocab_size}.")
        return self._loaded.runner.logits(tokens)

    def generate(self, prompts: str | Sequence[str], max_new_tokens: int | None = None, **keys: Any) -> list[str]:
        """Continues some texts.

        Args:
            prompts: One text, or several, which are decoded in batches.
            max_new_tokens: The most tokens of one completion. Without it, the keys set the limit.
            **keys: The `decode_*` and KV cache keys for this call.

        Returns:
            One completion for each prompt, without the prompt.
        """
        config = self._for_call("generate", max_new_tokens, keys)
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        return self._loaded.complete(config, texts, max_new_tokens)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_new_tokens: int | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **keys: Any,
    ) -> str:
        """Answers a conversation, which the model's chat template writes out.

        Args:
            messages: The turns so far, such as {"role": "user", "content": "Hi"}.
            max_new_tokens: The most tokens of the answer. Without it, the answer may fill the context.
            tools: Functions that the model may call, in OpenAI's form.
            chat_template_kwargs: Further variables of the chat template, such as `enable_thinking`.
            **keys: As for `generate`.

        Returns:
            The text of the assistant's next turn.
        """
        config = self._for_call("chat", max_new_tokens, keys)
        conversation = Conversation(cast(Any, messages), tools, chat_template_kwargs or {})
        return self._loaded.answer(config, [conversation], max_new_tokens)[0]

    def _for_call(self, method: str, max_new_tokens: int | None, keys: Mapping[str, Any]) -> Config:
        if others := ", ".join(sorted(keys.keys() - keys_with(Trait.PER_CALL))):
            raise Refusal(f"{method} does not take {others}. It takes max_new_tokens, and the sampling and cache keys.")
        if max_new_tokens is not None and max_new_tokens < 0:
            raise Refusal(f"max_new_tokens={max_new_tokens} is negative.")
        return self._loaded.config.override(**keys)
