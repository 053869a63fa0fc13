"""The keys that weights imply: their shape, their tokenizer, and how their text was prepared."""

from collections.abc import Mapping
from typing import Any

from MaxText import hub, pyconfig, tokenizer
from MaxText.errors import Refusal
from MaxText.interop import hf_config, hf_files
from MaxText.model.mixers import mixers
from MaxText.pyconfig import Config, Request
from MaxText.pyconfig.config import SECTIONS
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.phases import ROPE_KEYS, VARYING_KEYS
from MaxText.store import adapters, architecture, origin
from MaxText.store.architecture import ARCHITECTURE
from MaxText.store.run_store import RunStore
from MaxText.store.source import ModelSource
from MaxText.tokenizer import Tokenizer, locate
from MaxText.tokenizer.chat.choice import DEFAULT_TOKENS

_UNIT_KEYS = ("hf_weight_units", "padding_idx")
_ADAPTER_KEYS = ("lora_rank", "lora_alpha", "lora_module_path")


def config_for_trained(request: Request) -> Config:
    """Returns the keys that open trained weights: those that a path names, else those of `run_name`."""
    return with_keys_of_weights(*with_weights_named(request), also_implied={})


def with_keys_of_weights(request: Request, config: Config, also_implied: Mapping[str, Any]) -> Config:
    """Completes what `with_weights_named` has returned with the keys that the weights imply."""
    source = trained_source(config)
    implied = keys_of_weights(source, config) | dict(also_implied)
    if "add_bos" not in implied:
        implied |= _bos_of_named_tokenizer(config)
    if not config.phases.phases:
        implied |= architecture.keeping_rotation(source, implied, config)
    of_phase = {}
    if saved := source.keys:
        implied |= of_sections(saved, "precision") | {"max_target_length": saved["max_target_length"]}
    if source.run and config.phases.phases:  # These are the keys that the run began with, and its phases have moved on.
        chosen_now = set() if "phases" in request.overrides else request.overrides.keys()
        first = source.run.saved_keys()
        varying = (VARYING_KEYS & saved.keys() & first.keys()) - chosen_now
        of_phase = {key: saved[key] for key in varying if saved[key] != first[key]}
    config = pyconfig.load(request, implied)
    architecture.check_preset_fits(source, implied, config)
    if saved.get("use_sft") and 0 < saved["vocab_size"] - config.model.vocab_size <= len(DEFAULT_TOKENS):
        of_phase["vocab_size"] = saved["vocab_size"]  # The keys of its training do not count the template's tokens.
    return with_vocabulary(config.replace(**of_phase, load_parameters_path=source.path, load_full_state_path=""))


def with_weights_named(request: Request) -> tuple[Request, Config]:
    """Returns a request that names the weights and the adapter that the user means, and its keys as written.

    A config file that has trained a run still names the weights that it started from. With it, the run is meant.
    """
    hub.forget()
    config = pyconfig.load(request)
    naming = _keys_naming_weights(config, request)
    if not naming:
        return request, config
    request = request.overriding(naming)
    return request, pyconfig.load(request)


def _keys_naming_weights(config: Config, request: Request) -> dict[str, Any]:
    unnamed = {"load_parameters_path": "", "load_full_state_path": "", "hf_lora_adapter_path": ""}
    path = config.checkpoint.weights_path or config.lora.hf_lora_adapter_path
    if path and not unnamed.keys() & request.overrides.keys():
        stored = stored_keys(config)
        if path in (stored.get(key) for key in unnamed):
            is_for_first_weights = stored.get("use_ema") and "use_ema" not in request.overrides
            return unnamed | {"use_ema": False} if is_for_first_weights else unnamed
    if config.checkpoint.load_parameters_path or not config.run.run_name:
        return adapters.keys_naming_base(config, first_start={})
    return {}


def trained_source(config: Config) -> ModelSource:
    """Returns the weights that a command is to open."""
    path = config.checkpoint.weights_path or str(RunStore.named(config.run).path)
    return ModelSource.at(path, config)


def with_shape_of(config: Config, path: str) -> Config | None:
    """Returns the same keys with the architecture of these weights. None: that is unknown."""
    usual = {key: defaults()[key] for key in config.flat(*ARCHITECTURE)}
    found = keys_of_weights(ModelSource.at(path, config), config, with_text=False)
    shape = {key: value for key, value in found.items() if key in usual or key in config.plugin_keys}
    return config.replace(**usual | shape) if found else None


def config_for_teacher(config: Config, path: str) -> Config:
    """Returns the run's keys with the architecture of its teacher, which predicts only the next token."""
    own = with_shape_of(config, path)
    if own is None:
        raise Refusal(f"The teacher {path} is neither a run, a run's checkpoint nor a Hugging Face model. Check it.")
    return own.replace(**{key: defaults()[key] for key in own.flat("model") if key.startswith("mtp_")})


def with_vocabulary(config: Config) -> Config:
    """Settles `vocab_size=-1`, where a tokenizer is named."""
    if config.model.vocab_size != -1 or not tokenizer.is_named(config.tokenizer):
        return config
    return config.replace(
        vocab_size=config.once(tokenizer.load, config.tokenizer, config.data.hf_access_token).vocab_size
    )


def stored_keys(config: Config) -> dict[str, Any]:
    """Returns the keys of the run `run_name` if it has trained and saved, and else nothing."""
    run = RunStore.resumed(config.run)
    if run is None:
        return {}
    metadata = run.newest_metadata()
    if "parameters_of" in metadata or not ("keys" in metadata or run.config.exists()):
        return {}
    return run.saved_keys()


def _bos_of_named_tokenizer(config: Config) -> dict[str, Any]:
    """A tokenizer that says that it has no BOS, or adds none, gets none unless the user asks."""
    keys = config.tokenizer
    if not keys.tokenizer_path or keys.superset_tokenizers or keys.tokenizer_type == "bytes":
        return {}
    if "add_bos" in config.given:
        return {}
    return {"add_bos": False} if tokenizer.declines_bos(keys.tokenizer_path, config.data.hf_access_token) else {}


def keys_of_weights(source: ModelSource, config: Config, with_text: bool = True) -> dict[str, Any]:
    """Returns the shape that the weights were saved with, and how their text was prepared, if that is known."""
    if source.hf:
        keys = hf_config.read(source.hf.config).keys
    elif source.keys:
        keys = _keys_of_checkpoint(source, config)
    else:
        keys = {}
    if not with_text:
        return keys
    adapter = adapters.named_in(config)
    is_named = tokenizer.is_named(config.tokenizer)
    if adapter and not is_named and locate.has_tokenizer(adapter.location, config.data.hf_access_token):
        # An exported tokenizer has the rules for text built in.
        usual = {key: defaults()[key] for key in ("lowercase", "special_markers", "superset_tokenizers")}
        return keys | usual | {"tokenizer_type": "auto"} | _text_keys(adapter, config)
    return keys | _text_keys(source.hf, config) if source.hf else keys


def _keys_of_checkpoint(source: ModelSource, config: Config) -> dict[str, Any]:
    saved = source.keys
    _check_mixers_are_loaded(source.path, saved, config)
    keys = of_sections(saved, *ARCHITECTURE, "tokenizer") | {"model_name": saved["model_name"]}
    keys |= {key: saved[key] for key in config.plugin_keys if key in saved}  # A mixer's shape may lie in them.
    if source.run or source.has_kept_tokenizer or tokenizer.is_named(config.tokenizer):
        keys |= {"tokenizer_path": "", "tokenizer_type": "auto"}  # The kept copy is read; the first may be gone.
    return keys


def _text_keys(source: hf_files.Source, config: Config) -> dict[str, Any]:
    """Returns the keys that name a Hugging Face model's tokenizer, unless the user has, and that add BOS as it does."""
    token = config.data.hf_access_token
    keys: dict[str, Any] = {}
    if not tokenizer.is_named(config.tokenizer) and locate.has_tokenizer(source.location, token):
        keys["tokenizer_path"] = source.location
    location = keys.get("tokenizer_path", config.tokenizer.tokenizer_path)
    is_single = config.tokenizer.tokenizer_type != "bytes" and not config.tokenizer.superset_tokenizers
    if location and is_single and "add_bos" not in config.given:
        add_bos = tokenizer.starts_text_with_bos(location, token)
        keys["add_bos"] = config.tokenizer.add_bos if add_bos is None else add_bos
    return keys


def _check_mixers_are_loaded(path: str, saved: dict[str, Any], config: Config) -> None:
    """The run's own plug-ins are named but not imported: opening a folder must not run code that it points to."""
    known = mixers(config)
    if missing := [name for name in saved.get("token_mixers", ()) if name not in known]:
        raise Refusal(
            f"{path} has the token mixer {missing[0]}, whose plug-in is not loaded.\n"
            f"Add 'plugins=[{','.join(saved['plugins'])}]', with which it was trained."
        )


def of_sections(keys: Mapping[str, Any], *sections: str) -> dict[str, Any]:
    """Returns those of a run's saved keys that belong to these sections."""
    wanted = {key for name in sections for key in SECTIONS[name].model_fields}
    return {key: value for key, value in keys.items() if key in wanted}


def keys_for_training(source: ModelSource, config: Config, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that a run's first weights and its tokenizer imply. `stored` has its own, if it has begun."""
    implied = {}
    if source.path:
        first_start = _keys_from_first_start(source.path, config, stored)
        implied = _keys_for_tuning(source, config, first_start) | _keys_of_adapter(source, config, stored)
        if not stored:
            implied |= _keys_of_transformers(source, config) | architecture.keeping_rotation(source, implied, config)
        elif "rope_type" in config.given:
            implied |= {key: stored[key] for key in architecture.KEYS_ACROSS_ROPE_TYPES if key in stored}
    if "add_bos" in implied:
        return implied
    if stored:
        return implied | {"add_bos": stored["add_bos"]}
    return implied | _bos_of_named_tokenizer(config)


def _keys_for_tuning(source: ModelSource, config: Config, first_start: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that weights imply for training. On a resume, `first_start` stands in if they are gone."""
    if first_start and (source.lone_checkpoint or config.lora.hf_lora_adapter_path):
        return first_start
    try:
        implied = keys_of_weights(source, config)
    except Refusal:
        if not first_start:
            raise
        return first_start
    if not implied:
        return first_start
    if first_start:
        # The first two decide what the ids mean. A run that it started from may since have entered another phase.
        kept = {"add_bos", "vocab_size", *(ROPE_KEYS if source.run else ())}
        return implied | {key: first_start[key] for key in kept & implied.keys() & first_start.keys()}
    return implied | _room_for_own_tokenizer(source, implied, config)


def _keys_of_transformers(source: ModelSource, config: Config) -> dict[str, Any]:
    """Returns the keys with which a new run updates weights from Hugging Face as `transformers` would."""
    inherited = {key: source.keys[key] for key in _UNIT_KEYS if key in source.keys}
    if config.checkpoint.load_full_state_path:  # The optimizer's state is in that run's units.
        return inherited
    fields = origin.of_weights(config, None).config
    if not fields:
        return inherited
    implied = hf_config.training_keys(fields)
    if "keys" in source.metadata:  # A run has trained them since, and its choices for the experts stand.
        implied = inherited if inherited["hf_weight_units"] else {key: implied[key] for key in _UNIT_KEYS}
    if "hf_weight_units" in config.given and not config.optimizer.hf_weight_units:
        del implied["padding_idx"]
    return implied


def _keys_of_adapter(source: ModelSource, config: Config, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that a PEFT adapter implies. A run that has begun no longer needs its files."""
    if not config.lora.enable_lora:
        return {}
    if stored:
        return {key: stored[key] for key in _ADAPTER_KEYS if key in stored}
    if source.keys.get("enable_lora") and source.keys["hf_lora_adapter_path"]:
        return {key: source.keys[key] for key in _ADAPTER_KEYS}
    return adapters.implied_by_adapter(config)


def _room_for_own_tokenizer(source: ModelSource, implied: dict[str, Any], config: Config) -> dict[str, Any]:
    """Returns a larger `vocab_size` if tokens were added to the weights' own tokenizer, but not to the weights."""
    if tokenizer.is_named(config.tokenizer) or config.data.dataset_type == "synthetic":
        return {}
    if location := implied.get("tokenizer_path"):
        keys = config.tokenizer.model_copy(update={"tokenizer_path": location})
        own: Tokenizer | None = config.once(tokenizer.load, keys, config.data.hf_access_token)
    else:
        own = source.kept_tokenizer
    return {"vocab_size": max(own.vocab_size, implied["vocab_size"])} if own else {}


def _keys_from_first_start(path: str, config: Config, saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the run's own saved shape, so that it still resumes once the weights that it started from are gone."""
    if path not in saved.values():
        return {}
    run = RunStore.named(config.run)
    keys = of_sections(saved, *ARCHITECTURE, "tokenizer") | {"max_target_length": saved["max_target_length"]}
    came_with_weights = not tokenizer.is_named(config.tokenizer) and not keys["superset_tokenizers"]
    if came_with_weights and keys["tokenizer_type"] != "bytes" and run.tokenizer.exists():
        keys["tokenizer_path"] = str(run.tokenizer)
    return keys
