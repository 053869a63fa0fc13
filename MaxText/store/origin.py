"""What weights bring besides their keys: the context length, and the configs of the model that they came from."""

import json
from collections.abc import Sequence
from typing import Any

from MaxText import console, storage, tokenizer
from MaxText.errors import Refusal
from MaxText.interop import hf_config, hf_files
from MaxText.pyconfig import Config
from MaxText.store import adapters, integrity, migrate
from MaxText.store.run_store import Record, RunStore
from MaxText.store.source import ModelSource
from MaxText.store.towers import Towers
from MaxText.tokenizer import Tokenizer
from MaxText.tokenizer.chat.answers import answer_end_ids
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.prepared import PreparedTokenizer

_EOS = "eos_token_id"
_IDENTIFYING = ("decoder_block", "base_emb_dim", "base_num_decoder_layers")  # Keys that tuning cannot change.


class Origin(Record):
    """The facts that pass from a Hugging Face model to a run, from run to run, and at last into an export."""

    FILE = "origin.json"
    IF_REMOVED = "it is read from the weights that the run started from"

    context_length: int = 0  # The longest sequence that the weights are known to handle. 0: unknown.
    config: dict[str, Any] = {}  # config.json. Empty for our own models.
    generation_config: dict[str, Any] | None = None  # generation_config.json, if there was one.
    towers: Towers | None = None  # Those of a multimodal model, whose text model `config` describes.
    missing: str = ""  # The weights that a run without this file started from, if they are gone.

    @property
    def generation(self) -> dict[str, Any]:
        """The settings that `transformers` generates with."""
        return self.config if self.generation_config is None else self.generation_config

    def stop_ids(self, encoder: Tokenizer) -> list[int]:
        """Returns the ids that end a completion."""
        return _as_list(self.generation.get(_EOS) if self.config else encoder.eos_id)

    def stopping_at(self, token_id: int | None) -> "Origin":
        """Returns a copy whose stop ids include this one."""
        stop_ids = _as_list(self.generation.get(_EOS))
        if not self.config or token_id is None or token_id in stop_ids:
            return self
        return self.with_stop_ids([*stop_ids, token_id] if stop_ids else token_id)

    def with_stop_ids(self, ids: int | list[int]) -> "Origin":
        field = "config" if self.generation_config is None else "generation_config"
        return self.model_copy(update={field: self.generation | {_EOS: ids}})


def of_weights(config: Config, encoder: PreparedTokenizer | None) -> Origin:
    """Returns the origin of the weights that the keys name, with token ids that hold for `encoder`."""
    source = ModelSource.of(config)
    origin = _at(source, config)
    adapter = adapters.named_in(config)
    if adapter and origin.config and (generation_config := adapter.generation_config()):
        origin = origin.model_copy(update={"generation_config": generation_config})
    if encoder is None or not origin.config:
        return origin
    is_own_tokenizer = config.tokenizer.tokenizer_path in (source.path, f"hf://{source.path}")
    if not is_own_tokenizer and tokenizer.is_named(config.tokenizer):
        origin = _for_other_tokenizer(origin, _tokenizer_at(source.path, config), encoder)
    stop_ids = origin.stop_ids(encoder)
    if not source.hf and (kept := migrate.stop_ids(stop_ids, encoder)) != stop_ids:
        return origin.with_stop_ids(kept)
    return origin


def context_length(config: Config) -> int:
    """Returns `max_target_length` if the user has set it, and else the longest sequence that the weights handle."""
    length = config.batch.max_target_length
    return length if "max_target_length" in config.chosen else of_weights(config, None).context_length or length


def keep_with_training(
    folder: RunStore, config: Config, encoder: PreparedTokenizer | None, chat: ChatEncoder | None
) -> None:
    """Writes a run's origin, as training changes it. Once there is a checkpoint, its first weights are not needed."""
    has_checkpoint = folder.has_checkpoints()
    origin = _of_run(folder, config) if has_checkpoint and folder.config.exists() else of_weights(config, encoder)
    ends: Sequence[int | None] = [encoder.eos_id] if encoder and config.tokenizer.add_eos else []
    if chat:
        ends = answer_end_ids(chat)
    trained = _trained(origin, config.batch.max_target_length, None)
    for token in ends:
        if (stopping := trained.stopping_at(token)) != trained:
            what = "turns" if chat else "documents"
            console.say(f"note: {what} end with token {token}, so the model's generation config now stops there too.")
            trained = stopping
    if origin.towers and not has_checkpoint and config.checkpoint.enable_checkpointing:
        origin.towers.copy_to(folder, config.data.hf_access_token)
    folder.write(trained)


def _trained(origin: Origin, length: int, eos_id: int | None) -> Origin:
    return origin.stopping_at(eos_id).model_copy(update={"context_length": max(origin.context_length, length)})


def _at(source: ModelSource, config: Config) -> Origin:
    if source.hf:
        return _of_source(source.hf)
    if source.run:
        origin = _of_run(source.run, config)
        if origin.towers:
            origin = origin.model_copy(update={"towers": origin.towers.kept_in(source.run)})
    elif source.lone_checkpoint and source.keys:
        origin = Origin.read(source.lone_checkpoint) or Origin(context_length=source.keys["max_target_length"])
    else:
        return Origin()
    # The file knows the length of the first phase alone.
    return _trained(origin, source.metadata.get("longest_length", 0), eos_id=None)


def _of_source(source: hf_files.Source) -> Origin:
    return Origin(
        context_length=hf_config.context_length(source.config),
        config=source.config,
        generation_config=source.generation_config(),
        towers=Towers.of(source),
    )


def _of_run(run: RunStore, config: Config) -> Origin:
    return run.read(Origin) or _from_first_weights(run, config)


def _from_first_weights(run: RunStore, config: Config) -> Origin:
    """Returns the origin of a run that lacks the file, from the weights that it names, if those are still there."""
    keys = run.saved_keys()
    path = keys["load_parameters_path"] or keys["load_full_state_path"]
    origin = _still_at(path, run, config) if path else Origin()
    if origin is None:
        origin = Origin(missing=path)
    first = run.checkpoints / "0" / integrity.METADATA
    if origin.context_length and first.exists() and "parameters_of" in json.loads(storage.read(first)):
        return origin  # Nothing was trained.
    encoder = tokenizer.load_saved(run.tokenizer) if origin.config else None
    if encoder and keys["tokenizer_path"] not in ("", path, f"hf://{path}"):
        origin = _for_other_tokenizer(origin, _tokenizer_at(path, config), encoder)
    return _trained(origin, keys["max_target_length"], encoder.eos_id if encoder and keys["add_eos"] else None)


def _still_at(path: str, run: RunStore, config: Config) -> Origin | None:
    """Returns the origin of the weights that a run started from. None if they are gone, or are other ones now."""
    first = ModelSource.at(path, config)
    if first.run:
        return Origin() if first.run == run else _of_run(first.run, config)
    source = first.hf
    if source is None:
        return Origin() if storage.locate(path).exists() else None
    try:
        origin = _of_source(source)
        shape = hf_config.read(source.config).keys
    except Refusal:
        return None
    saved = run.saved_keys()
    return origin if all(saved[key] == shape[key] for key in _IDENTIFYING) else None


def _tokenizer_at(path: str, config: Config) -> Tokenizer | None:
    """Returns the tokenizer that came with weights, if there is one that we can read."""
    token = config.data.hf_access_token
    source = ModelSource.at(path, config)
    if source.hf is None:
        return source.kept_tokenizer
    own = {"tokenizer_path": source.hf.location, "tokenizer_type": "auto", "superset_tokenizers": ()}
    try:
        return tokenizer.load(config.tokenizer.model_copy(update=own), token)
    except Refusal:  # That may be why the user named another.
        return None


def _for_other_tokenizer(origin: Origin, before: Tokenizer | None, now: Tokenizer) -> Origin:
    """Returns the origin without the ids that mean other tokens now. A new EOS joins those that stop."""
    if before is None:
        return origin.stopping_at(now.eos_id)
    texts_before = _texts(before)
    texts_now = _texts(now)
    replacements = {"bos_token_id": now.bos_id, _EOS: now.eos_id, "pad_token_id": None}

    def refitted(fields: dict[str, Any]) -> dict[str, Any]:
        fields = dict(fields)
        for field in hf_config.TOKEN_FIELDS:
            ids = _as_list(fields.get(field))
            same = [i for i in ids if texts_before.get(i) == texts_now.get(i)]
            if same != ids:
                fields[field] = same or replacements[field]
        return fields

    generation_config = origin.generation_config and refitted(origin.generation_config)
    origin = origin.model_copy(update={"config": refitted(origin.config), "generation_config": generation_config})
    has_new_eos = now.eos_id is not None and texts_now.get(now.eos_id) != texts_before.get(before.eos_id)
    return origin.stopping_at(now.eos_id) if has_new_eos else origin


def _texts(encoder: Tokenizer) -> dict[Any, str | bytes]:
    return {**encoder.pieces(), **{token_id: name for name, token_id in encoder.specials().items()}}


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())
