"""Finds the tokenizer that the keys name, or the one that is kept with the weights."""

import dataclasses
import functools
import math
from collections.abc import Callable

from MaxText import storage, tokenizer
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.store import adapters, migrate
from MaxText.store.origin import Origin
from MaxText.store.run_store import RunStore
from MaxText.store.source import ModelSource
from MaxText.tokenizer import Tokenizer, hf_folder, hugging_face
from MaxText.tokenizer.chat import choice
from MaxText.tokenizer.chat.template import DEFAULT, sources_in
from MaxText.tokenizer.prepared import PreparedTokenizer


@dataclasses.dataclass(frozen=True)
class TokenizerChoice:
    """What the keys, the loaded weights and the run's own folder say of the tokenizer for the data."""

    _config: Config

    @functools.cached_property
    def is_given(self) -> bool:
        return _given(self._config) is not None

    @property
    def are_ids_fixed(self) -> bool:
        """Whether weights or a preset give the ids a meaning, so that no new tokenizer may be trained."""
        return bool(self._config.checkpoint.weights_path) or self._config.run.model_name != "default"

    @functools.cached_property
    def found(self) -> PreparedTokenizer:
        """The tokenizer that the keys name, or else the one that is kept with the loaded weights."""
        config = self._config
        found = _given(config) or tokenizer.load(config.tokenizer)
        if config.chat.wants_template:
            found = choice.for_training(config, found, config.model.vocab_size)
        return _prepared(config, found)

    @functools.cached_property
    def with_template(self) -> PreparedTokenizer:
        """As `found`, and with a chat template even if no key has asked for one."""
        config = self._config
        if config.chat.wants_template:
            return self.found
        return PreparedTokenizer(choice.for_training(config, self.found.inner, self.found.vocab_size), config.tokenizer)

    def kept_or(self, train: Callable[[], Tokenizer]) -> PreparedTokenizer:
        """Returns the tokenizer that the run has trained before, or else a new one."""
        return _prepared(self._config, _kept_with_run(self._config) or train())


def size_with_template(config: Config) -> int:
    """Returns the `vocab_size` that has room for the tokens of a default chat template, if the run needs one."""
    size = config.model.vocab_size
    found = _given(config) if config.chat.wants_template and size > 0 else None
    if found is None or found.vocab_size > size:
        return size
    return max(size, choice.for_training(config, found, room=math.inf).vocab_size)


def tokenizer_of_trained(config: Config) -> PreparedTokenizer:
    """Returns the tokenizer for inference and export.

    Weights may come with a tokenizer that has more tokens than they do, such as one for padding. Only a text that
    holds such a token is then at fault.
    """
    found = choice.with_named_template(config, _given(config) or tokenizer.load(config.tokenizer))
    is_own = (
        config.tokenizer.tokenizer_path in ("", config.checkpoint.weights_path) or "tokenizer_path" not in config.given
    )
    return PreparedTokenizer(found, config.tokenizer) if is_own else _prepared(config, found)


def tokenizer_if_any(config: Config) -> PreparedTokenizer | None:
    """Returns the tokenizer that the keys name or that the weights come with. Weights may have none."""
    source = ModelSource.of(config)
    run = source.run
    if not source.has_kept_tokenizer and not tokenizer.is_named(config.tokenizer):
        return None
    encoder = tokenizer_of_trained(config)
    if run and run.read(Origin) is None and not tokenizer.is_named(config.tokenizer):
        location = run.saved_keys()["tokenizer_path"]
        return migrate.with_chat_template(encoder, config.tokenizer, location, config.data.hf_access_token)
    return encoder


def _given(config: Config) -> Tokenizer | None:
    """Returns the tokenizer that the keys name, directly or through the weights, if they do."""
    found = _named_or_kept(config)
    if found is None:
        return None
    source = ModelSource.of(config)
    if source.lone_checkpoint and "tokenizer_path" not in config.given:
        _check_it_is_the_checkpoints(found, source, config)
    template = _template_of_adapter(config)
    if not template:
        return found
    return choice.with_named_template(config.replace(chat_template=template), found)


def _template_of_adapter(config: Config) -> str:
    """Returns a chat template that an adapter has without a tokenizer, unless the run or the user has chosen one."""
    adapter = adapters.named_in(config)
    if adapter is None or config.tokenizer.tokenizer_path == adapter.location:
        return ""
    if config.chat.chat_template or config.chat.chat_template_path:
        return ""
    if config.run.run_name and config.tokenizer.tokenizer_path == str(RunStore.named(config.run).tokenizer):
        return ""
    file = adapter.file(hf_folder.TEMPLATE)
    files = {hf_folder.TEMPLATE: storage.read(file)} if file else {}
    return sources_in(files, adapter.json(hugging_face.SETTINGS[0]) or {}).get(DEFAULT, "")


def _check_it_is_the_checkpoints(found: Tokenizer, source: ModelSource, config: Config) -> None:
    """A checkpoint that has no copy of its tokenizer still knows that one's digest."""
    trained_with = source.metadata.get("identity", {}).get("tokenizer_path")
    is_implied = config.tokenizer.tokenizer_path == source.keys.get("tokenizer_path") and not source.has_kept_tokenizer
    if is_implied and trained_with and trained_with != tokenizer.digest(found):
        raise Refusal(
            f"{source.path} was trained with another tokenizer than its keys name now. "
            "Set tokenizer_path to the tokenizer folder of its run."
        )


def _named_or_kept(config: Config) -> Tokenizer | None:
    keys = config.tokenizer
    token = config.data.hf_access_token
    source = ModelSource.of(config)
    is_its_own = not tokenizer.is_named(keys) or (source.run and _was_given_a_template(source.run, config))
    if is_its_own and (kept := source.kept_tokenizer):
        if source.run:
            _check_it_was_not_replaced(source.run, source.path)
        return kept
    if not tokenizer.is_named(keys) and not keys.superset_tokenizers:
        return None
    if config.data.load_lingua_state_path:
        return tokenizer.load(keys, token, alone=True)
    kept = None if "tokenizer_path" in config.checkpoint.allow_resume_changes else _kept_with_run(config)
    try:
        named = config.once(tokenizer.load, keys, token)
    except Refusal:
        if kept and migrate.began_without_side_files(kept, keys, token):
            return kept
        raise
    differs = kept and tokenizer.digest(kept) != tokenizer.digest(named)
    return kept if kept and differs and migrate.began_without_side_files(kept, keys, token) else named


def _was_given_a_template(run: RunStore, config: Config) -> bool:
    """Returns whether the keys name the tokenizer of which a run keeps the form for chat."""
    saved = run.readable_keys()
    keys = config.tokenizer
    is_same = (saved.get("tokenizer_path"), saved.get("tokenizer_type")) == (keys.tokenizer_path, keys.tokenizer_type)
    return is_same and (run.tokenizer / hugging_face.FOR_EXPORT / hf_folder.TEMPLATE).exists()


def _check_it_was_not_replaced(run: RunStore, path: str) -> None:
    """A run keeps one tokenizer: that of its latest start."""
    own, newest = (run.metadata_at(each).get("identity", {}).get("tokenizer_path") for each in (path, str(run.path)))
    if own and newest and own != newest:
        raise Refusal(f"{run.path} has changed its tokenizer since {path}. Set tokenizer_path to the earlier one.")


def _kept_with_run(config: Config) -> Tokenizer | None:
    """Returns the run's own tokenizer once saved weights depend on it, whatever has happened to the corpus since."""
    run = RunStore.resumed(config.run)
    return config.once(tokenizer.load_saved, run.tokenizer) if run else None


def _prepared(config: Config, found: Tokenizer) -> PreparedTokenizer:
    if found.vocab_size > config.model.vocab_size:
        raise Refusal(
            f"The tokenizer has {found.vocab_size} tokens, but vocab_size={config.model.vocab_size}. "
            f"Set vocab_size={found.vocab_size} or more."
        )
    return PreparedTokenizer(found, config.tokenizer)
