"""What a command implies besides the keys that it was given: the demo, a saved run's shape, the tokenizer's size."""

import dataclasses
from typing import Any

from MaxText import console, hub, pyconfig, tokenizer
from MaxText.data.build import lingua
from MaxText.data.build.length import with_length_for_tuning
from MaxText.data.lingua import state as lingua_state
from MaxText.errors import with_true_exit_code
from MaxText.model.architecture import steers_routing_bias
from MaxText.pyconfig import Config, Request, Trait, keys_with, phases
from MaxText.pyconfig.files import CONFIGS, read_keys
from MaxText.store import adapters, architecture, migrate, teacher
from MaxText.store.checkpoints import check_path
from MaxText.store.implied_keys import (
    keys_for_training,
    of_sections,
    stored_keys,
    with_vocabulary,
)
from MaxText.store.run_store import RunStore
from MaxText.store.source import ModelSource
from MaxText.store.tokenizers import size_with_template

_NO_DEMO = keys_with(Trait.NAMES_DATA) | {
    "distill_teacher_path",
    "hf_train_files",
    "model_name",
    "load_parameters_path",
    "load_full_state_path",
}
_OF_LENGTH = {"steps", "max_train_tokens", "learning_rate_schedule_steps"}


def config_for_training(request: Request, resumes: bool = True, has_demo: bool = True) -> Config:
    """Returns the keys of a run that trains. Weights and data that it starts from imply some of them.

    Without `resumes`, the run's own folder is not looked at. With `has_demo`, naming no data gives the demo.
    """
    hub.forget()
    config = pyconfig.load(request)
    stored = _stored_keys(config) if resumes else {}
    naming = adapters.keys_naming_base(config, stored)
    if stored or naming:
        request = dataclasses.replace(request.overriding(naming), kept=_kept_on_resume(config, stored))
        config = pyconfig.load(request)
    has_dataset = "dataset" in config.extensions.replacements
    if has_demo and not has_dataset and not config.changed().keys() & _NO_DEMO:
        console.say("*** No data was named, so this is the demo: a small model on Python's standard library. ***")
        return pyconfig.load(request, read_keys(CONFIGS / "demo.yml") | adapters.implied_layout(config))
    source = ModelSource.of(config)
    implied = keys_for_training(source, config, stored)
    implied |= adapters.implied_layout(config) | implied_by_data(config)
    if config.distillation.distill_teacher_path and not source.path and not tokenizer.is_named(config.tokenizer):
        implied |= _text_keys_of_teacher(config, stored)
    if resumes:
        implied |= _keys_of_optimizer_state(config, stored)
    config = with_vocabulary(pyconfig.load(request, implied))
    if source.path and not stored:
        architecture.check_preset_fits(source, implied, config)
        config = _with_steady_routing(config)
    if not stored:
        architecture.check_new_run(config)
    size = size_with_template(config)
    if size != config.model.vocab_size:
        config = config.replace(vocab_size=size)
    if stored:
        return config
    return with_length_for_tuning(config, needs_data=resumes)


def config_for_planning(request: Request) -> Config:
    """As for training, but no data is needed, so there is no demo."""
    config = pyconfig.load(request)
    shaped_elsewhere = (
        config.checkpoint.load_parameters_path
        or config.model.vocab_size == -1
        or config.distillation.distill_teacher_path
    )
    if shaped_elsewhere:
        return config_for_training(request, resumes=False)
    return with_length_for_tuning(pyconfig.load(request, adapters.implied_layout(config)), needs_data=False)


def _stored_keys(config: Config) -> dict[str, Any]:
    if config.run.run_name and config.checkpoint.enable_checkpointing:
        check_path(RunStore.named(config.run).checkpoints)
    with with_true_exit_code():
        return stored_keys(config)


def _kept_on_resume(config: Config, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that a run keeps from its first start, unless the user sets them."""
    if not stored:
        return {}
    return migrate.kept_on_resume(stored) | _left_out(config, stored)


def _left_out(config: Config, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the stored keys that shape the updates, and that a restart does not name.

    Their defaults would make it another run. A guarded key is refused instead, and `auto_config` chooses anew.
    """
    if config.planning.auto_config:
        return {}
    names = {"init_weights_seed", "enable_dropout", "skip_batches", *config.flat("optimizer"), *_OF_LENGTH}
    if config.preference.use_dpo:
        names.update(config.flat("preference"))
    if config.distillation.distill_teacher_path:
        names.update(config.flat("distillation"))
    if config.given & _OF_LENGTH:  # Any one of them replaces the others.
        names -= _OF_LENGTH
    names -= config.given | keys_with(Trait.GUARDED) | {"learning_rate_ramp"}  # The checkpoint itself has its ramp.
    return {key: stored[key] for key in names & stored.keys()}


def _text_keys_of_teacher(config: Config, stored: dict[str, Any]) -> dict[str, Any]:
    """A student that names no tokenizer has its teacher's. One that has begun has kept a copy."""
    if not stored:
        return teacher.text_keys(config)
    keys = of_sections(stored, "tokenizer") | {"vocab_size": stored["vocab_size"]}
    if keys["tokenizer_path"]:
        keys["tokenizer_path"] = str(RunStore.named(config.run).tokenizer)
    return keys


def _with_steady_routing(config: Config) -> Config:
    """The routing bias moves at its own rate, whatever the learning rate. That would undo a model that is tuned."""
    is_tuning = config.chat.use_sft or config.preference.use_dpo or config.lora.enable_lora
    has_bias = steers_routing_bias(config)
    if is_tuning and has_bias and "routed_bias_update_rate" not in config.given:
        return config.replace(routed_bias_update_rate=0.0)
    return config


def _keys_of_optimizer_state(config: Config, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that suit the optimizer state which the run goes on from: its own, or a branch's."""
    if not stored and config.checkpoint.load_full_state_path:
        stored = ModelSource.of(config).metadata.get("keys", {})
    return migrate.keys_of_optimizer_state(stored) if stored else {}


def implied_by_data(config: Config) -> dict[str, Any]:
    """Returns the keys that the data settles, unless the user sets them."""
    if config.data.load_lingua_state_path:
        rank = lingua_state.load(config.data.load_lingua_state_path)[0]
        implied = lingua.implied_keys(rank)
        if rank.peak_learning_rate is not None and config.data.data_rules > 1:
            implied["learning_rate"] = rank.peak_learning_rate
        return implied
    sources = [source for phase in phases.listed(config) for source in phase.config.data.data_mixture]
    members = list(dict.fromkeys(source.tokenizer for source in sources if source.tokenizer))
    if members and not config.checkpoint.weights_path:
        return {"tokenizer_type": "super", "superset_tokenizers": members}
    if config.checkpoint.load_full_state_path and (source := ModelSource.of(config)).run:
        saved = source.keys
        if saved["data_mixture"] or not sources:  # The weights of a branch mean what they did in its run.
            return {"data_mixture_unit": saved["data_mixture_unit"]}
    return {}
