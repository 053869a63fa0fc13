"""What weights bring besides their keys: the context length, and the configs of the model that they came from."""

import dataclasses
import json
from typing import Any

from MaxText import console, storage, tokenizer
from MaxText.checkpoint import integrity, trees
from MaxText.convert import hf_carry, hf_config, hf_files
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.run.folder import RunFolder
from MaxText.tokenizer import Tokenizer
from MaxText.tokenizer.chat.encoder import ChatEncoder

_FORMAT = 1
_EOS = "eos_token_id"
_IDENTIFYING = ("decoder_block", "base_emb_dim", "base_num_decoder_layers")  # Keys that tuning cannot change.


@dataclasses.dataclass(frozen=True)
class Origin:
    """The facts that pass from a Hugging Face model to a run, from run to run, and at last into an export."""

    context_length: int = 0  # The longest sequence that the weights are known to handle. 0: unknown.
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # config.json. Empty for our own models.
    generation_config: dict[str, Any] | None = None  # generation_config.json, if there was one.
    missing: str = ""  # The weights that a run of version 0.1.0 started from, if they are gone.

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
        generation = self.generation | {_EOS: [*stop_ids, token_id] if stop_ids else token_id}
        if self.generation_config is None:
            return dataclasses.replace(self, config=generation)
        return dataclasses.replace(self, generation_config=generation)


def of_weights(config: Config, encoder: Tokenizer | None) -> Origin:
    """Returns the origin of the weights that the keys name, with token ids that hold for `encoder`."""
    path = config.checkpoint.load_parameters_path or config.checkpoint.load_full_state_path
    origin = _at(path, config) if path else Origin()
    is_own_tokenizer = config.tokenizer.tokenizer_path in (path, f"hf://{path}")
    if encoder is None or not origin.config or is_own_tokenizer or not tokenizer.is_named(config.tokenizer):
        return origin
    return _for_other_tokenizer(origin, _tokenizer_at(path, config), encoder)


def keep_with_training(folder: RunFolder, config: Config, encoder: Tokenizer | None, chat: ChatEncoder | None) -> None:
    """Writes a run's origin, as training changes it. Once there is a checkpoint, its first weights are not needed."""
    has_checkpoint = trees.has_steps(folder.checkpoints)
    origin = _of_run(folder, config) if has_checkpoint and folder.config.exists() else of_weights(config, encoder)
    ends = [encoder.eos_id] if encoder and config.tokenizer.add_eos else []
    if chat:
        ends = [*chat.end_ids]
    trained = _trained(origin, config.batch.max_target_length, None)
    for token in ends:
        if (stopping := trained.stopping_at(token)) != trained:
            what = "turns" if chat else "documents"
            console.say(f"note: {what} end with token {token}, so the model's generation config now stops there too.")
            trained = stopping
    save(trained, folder)


def save(origin: Origin, folder: RunFolder) -> None:
    storage.write(folder.origin, json.dumps({"format": _FORMAT} | dataclasses.asdict(origin), indent=1).encode())


def _trained(origin: Origin, length: int, eos_id: int | None) -> Origin:
    return dataclasses.replace(origin.stopping_at(eos_id), context_length=max(origin.context_length, length))


def _at(path: str, config: Config) -> Origin:
    if source := hf_files.find(path, config.data.hf_access_token):
        return _of_source(source)
    run = RunFolder.holding(path)
    if run is None:
        return Origin()
    # The file knows the length of the first phase alone.
    return _trained(_of_run(run, config), run.metadata_at(path).get("longest_length", 0), eos_id=None)


def _of_source(source: hf_files.Source) -> Origin:
    return Origin(hf_carry.context_length(source.config), source.config, source.generation_config())


def _of_run(run: RunFolder, config: Config) -> Origin:
    if not run.origin.exists():
        return _of_released_run(run, config)
    try:
        content = json.loads(storage.read(run.origin))
    except ValueError as error:
        raise Refusal(f"{run.origin} is damaged: {error}. Restore it, or remove it to go on without.") from None
    if (version := content.pop("format")) > _FORMAT:
        raise Refusal(f"{run.origin} has format {version}, which a newer maxloom wrote. Upgrade maxloom.")
    return Origin(**content)


def _of_released_run(run: RunFolder, config: Config) -> Origin:
    """Version 0.1.0 kept no origin, so it is read from the weights that the run names, if those are still there."""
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


def _still_at(path: str, run: RunFolder, config: Config) -> Origin | None:
    """Returns the origin of the weights that a run started from. None if they are gone, or are other ones now."""
    earlier = RunFolder.holding(path)
    if earlier:
        return Origin() if earlier == run else _of_run(earlier, config)
    source = hf_files.find(path, config.data.hf_access_token)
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
    source = hf_files.find(path, token)
    if source is None:
        run = RunFolder.holding(path)
        return tokenizer.load_saved(run.tokenizer) if run else None
    own = {"tokenizer_path": source.location, "tokenizer_type": "auto", "superset_tokenizers": ()}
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
        for field in hf_carry.TOKEN_FIELDS:
            ids = _as_list(fields.get(field))
            same = [i for i in ids if texts_before.get(i) == texts_now.get(i)]
            if same != ids:
                fields[field] = same or replacements[field]
        return fields

    generation_config = origin.generation_config and refitted(origin.generation_config)
    origin = dataclasses.replace(origin, config=refitted(origin.config), generation_config=generation_config)
    has_new_eos = now.eos_id is not None and texts_now.get(now.eos_id) != texts_before.get(before.eos_id)
    return origin.stopping_at(now.eos_id) if has_new_eos else origin


def _texts(encoder: Tokenizer) -> dict[Any, str | bytes]:
    return {**encoder.pieces(), **{token_id: name for name, token_id in encoder.specials().items()}}


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())
