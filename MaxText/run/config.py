"""What a command implies besides the keys that it was given: the demo, a saved run's shape, the tokenizer's size."""

from typing import Any

from MaxText import console, hub, pyconfig, tokenizer
from MaxText.data.build.length import with_length_for_tuning
from MaxText.data.build.phases import implied_by_data
from MaxText.errors import Refusal
from MaxText.interop import hf_config
from MaxText.model.architecture import steers_routing_bias
from MaxText.pyconfig import Config, Request, Trait, keys_with
from MaxText.pyconfig.files import CONFIGS, read_keys
from MaxText.pyconfig.phases import ROPE_KEYS
from MaxText.store import adapters, architecture, origin
from MaxText.store.architecture import ARCHITECTURE
from MaxText.store.implied_keys import (
    bos_of_named_tokenizer,
    keys_of_weights,
    of_sections,
    stored_keys,
    with_vocabulary,
)
from MaxText.store.run_store import RunStore, as_resumed
from MaxText.store.source import ModelSource
from MaxText.store.tokenizers import size_with_template
from MaxText.tokenizer import Tokenizer

_NO_DEMO = keys_with(Trait.NAMES_DATA) | {
    "hf_train_files",
    "model_name",
    "load_parameters_path",
    "load_full_state_path",
}
_UNIT_KEYS = ("hf_weight_units", "padding_idx")
_ADAPTER_KEYS = ("lora_rank", "lora_alpha", "lora_module_path")


def config_for_training(request: Request, resumes: bool = True) -> Config:
    """Returns the keys of a run that trains. Weights and data that it starts from imply some of them.

    Without `resumes`, the run's own folder is not looked at.
    """
    hub.forget()
    if resumes:
        request = as_resumed(request)
    stored = stored_keys(pyconfig.load(request)) if resumes else {}
    request = adapters.with_base_named(request, stored)
    config = pyconfig.load(request)
    has_dataset = "dataset" in config.extensions.replacements
    if not has_dataset and not config.changed().keys() & _NO_DEMO:
        console.say("*** No data was named, so this is the demo: a small model on Python's standard library. ***")
        return pyconfig.load(request, read_keys(CONFIGS / "demo.yml") | adapters.implied_layout(config))
    implied = {}
    source = ModelSource.of(config)
    if source.path:
        first_start = _keys_from_first_start(source.path, config, stored)
        implied = _keys_for_tuning(source, config, first_start) | _keys_of_adapter(source, config, stored)
        if not stored:
            implied |= _keys_of_transformers(source, config) | architecture.keeping_rotation(source, implied, config)
        elif "rope_type" in config.given:
            implied |= {key: stored[key] for key in architecture.KEYS_ACROSS_ROPE_TYPES if key in stored}
    if "add_bos" not in implied:
        implied |= {"add_bos": stored["add_bos"]} if stored else bos_of_named_tokenizer(config)
    implied |= adapters.implied_layout(config) | implied_by_data(config)
    if resumes:
        implied |= _keys_of_optimizer_state(config)
    config = with_vocabulary(pyconfig.load(request, implied))
    if source.path and not stored:
        architecture.check_preset_fits(source, implied, config)
        config = _with_steady_routing(config)
    if not stored:
        architecture.check_new_run(config)
    size = size_with_template(config)
    if size != config.model.vocab_size:
        config = config.replace(vocab_size=size)
    return config if stored else with_length_for_tuning(config, needs_data=resumes)


def _keys_for_tuning(source: ModelSource, config: Config, first_start: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that weights imply for training. On a resume, `first_start` stands in if they are gone."""
    if first_start and (source.lone_checkpoint or config.lora.hf_lora_adapter_path):
        return first_start  # Earlier releases took less from these than a new run would.
    try:
        implied = keys_of_weights(source, config)
    except Refusal:
        if not first_start:
            raise
        return first_start
    if not implied:
        return first_start
    if first_start:
        # Version 0.1.0 settled the first two otherwise for some folders. A run may since have entered another phase.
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


def _with_steady_routing(config: Config) -> Config:
    """The routing bias moves at its own rate, whatever the learning rate. That would undo a model that is tuned."""
    is_tuning = config.chat.use_sft or config.preference.use_dpo or config.lora.enable_lora
    has_bias = steers_routing_bias(config)
    if is_tuning and has_bias and "routed_bias_update_rate" not in config.given:
        return config.replace(routed_bias_update_rate=0.0)
    return config


def _keys_of_optimizer_state(config: Config) -> dict[str, Any]:
    """Under Muon, version 0.1.0 kept AdamW's moments for multi-token prediction. A run with such a state goes on so."""
    if config.optimizer.opt_type != "muon":
        return {}
    own = str(RunStore.named(config.run).path) if config.run.run_name else ""
    for path in filter(None, (own, config.checkpoint.load_full_state_path)):
        run = RunStore.holding(path)
        if run and (saved := run.metadata_at(path).get("keys")):
            is_unaffected = saved["opt_type"] != "muon" or not saved["mtp_num_layers"]
            return {"muon_include_mtp": saved.get("muon_include_mtp", is_unaffected)}
    return {}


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
        own: Tokenizer | None = tokenizer.load(keys, config.data.hf_access_token)
    else:
        own = source.kept_tokenizer()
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


def config_for_planning(request: Request) -> Config:
    """As for training, but no data is needed, so there is no demo."""
    config = pyconfig.load(request)
    shaped_elsewhere = config.checkpoint.load_parameters_path or config.model.vocab_size == -1
    if shaped_elsewhere:
        return config_for_training(request, resumes=False)
    return with_length_for_tuning(pyconfig.load(request, adapters.implied_layout(config)), needs_data=False)
