"""What a command implies besides the keys that it was given: the demo, a saved run's shape, the tokenizer's size."""

from collections.abc import Mapping
from typing import Any

from MaxText import console, pyconfig, tokenizer
from MaxText.checkpoint import trees
from MaxText.convert import hf_config, hf_files
from MaxText.errors import Refusal
from MaxText.model.mixer_specs import BUILT_IN_MIXERS
from MaxText.plugins import extensions_of
from MaxText.pyconfig import Config, Request, Trait, keys_with
from MaxText.pyconfig.config import SECTIONS
from MaxText.pyconfig.files import CONFIGS, defaults, read_keys
from MaxText.pyconfig.phases import ROPE_KEYS, VARYING_KEYS
from MaxText.run import adapters
from MaxText.run.folder import RunFolder
from MaxText.run.inputs.chat_template import DEFAULT_TOKENS
from MaxText.run.inputs.loader import implied_by_data
from MaxText.run.inputs.tokenizer import size_with_template
from MaxText.tokenizer import Tokenizer, locate

_NO_DEMO = keys_with(Trait.NAMES_DATA) | {
    "hf_train_files",
    "model_name",
    "load_parameters_path",
    "load_full_state_path",
}
_WITHOUT_PADDING_IDX = ("gpt2", "gpt_neox")  # Their embeddings take no notice of pad_token_id.
ARCHITECTURE = ("model", "positions", "experts")


def config_for_training(request: Request, resumes: bool = True) -> Config:
    """Returns the keys of a run that trains. Weights and data that it starts from imply some of them.

    Without `resumes`, the run's own folder is not looked at.
    """
    request = adapters.with_base_named(request)
    config = pyconfig.load(request)
    has_dataset = "dataset" in extensions_of(config).replacements
    if not has_dataset and not config.changed().keys() & _NO_DEMO:
        console.say("*** No data was named, so this is the demo: a small model on Python's standard library. ***")
        return pyconfig.load(request, read_keys(CONFIGS / "demo.yml") | adapters.implied_layout(config))
    implied = {}
    if path := _weights_path(config):
        first_start = _keys_from_first_start(path, config) if resumes else {}
        implied = _keys_for_tuning(path, config, first_start) | _keys_of_adapter(config, first_start)
        implied |= _keys_of_transformers(path, config, has_begun=bool(first_start))
    implied |= adapters.implied_layout(config) | implied_by_data(config)
    if resumes:
        implied |= _keys_of_optimizer_state(config)
    config = with_vocabulary(pyconfig.load(request, implied))
    size = size_with_template(config)
    return config if size == config.model.vocab_size else config.replace(vocab_size=size)


def config_for_trained(request: Request, also_implied: Mapping[str, Any] | None = None) -> Config:
    """Returns the keys that open trained weights: those that a path names, else those of `run_name`."""
    config = pyconfig.load(request)
    if config.checkpoint.load_parameters_path or not config.run.run_name:
        request = adapters.with_base_named(request)
        config = pyconfig.load(request)
    path = trained_path(config)
    implied = _keys_of_weights(path, config) | dict(also_implied or {})
    of_phase = {}
    if run := RunFolder.holding(path):
        saved = run.keys_at(path)
        implied |= of_sections(saved, "precision") | {"max_target_length": saved["max_target_length"]}
        if config.phases.phases:  # These are the keys that the run began with, and its phases have moved on from them.
            chosen_now = set() if "phases" in request.overrides else request.overrides.keys()
            first = run.saved_keys()
            varying = (VARYING_KEYS & saved.keys() & first.keys()) - chosen_now
            of_phase = {key: saved[key] for key in varying if saved[key] != first[key]}
    config = pyconfig.load(request, implied)
    if run and saved.get("use_sft") and 0 < saved["vocab_size"] - config.model.vocab_size <= len(DEFAULT_TOKENS):
        of_phase["vocab_size"] = saved["vocab_size"]  # The keys of its training do not count the template's tokens.
    return with_vocabulary(config.replace(**of_phase, load_parameters_path=path, load_full_state_path=""))


def trained_path(config: Config) -> str:
    """Returns where the weights lie that a command is to open."""
    return _weights_path(config) or str(RunFolder.named(config.run).path)


def config_for_teacher(config: Config, path: str) -> Config:
    """Returns the run's keys with the architecture of other weights, which then share its mesh and precision."""
    architecture = {key: defaults()[key] for key in config.flat(*ARCHITECTURE)}
    found = _keys_of_weights(path, config, with_text=False)
    if not found:
        raise Refusal(f"The teacher {path} is neither a run, a run's checkpoint nor a Hugging Face model. Check it.")
    shape = {key: value for key, value in found.items() if key in architecture or key in config.plugin_keys}
    without_mtp = {key: value for key, value in shape.items() if not key.startswith("mtp_")}
    return config.replace(**architecture | without_mtp)


def with_vocabulary(config: Config) -> Config:
    """Settles `vocab_size=-1`, where a tokenizer is named."""
    if config.model.vocab_size != -1 or not tokenizer.is_named(config.tokenizer):
        return config
    return config.replace(vocab_size=tokenizer.load(config.tokenizer, config.data.hf_access_token).vocab_size)


def _weights_path(config: Config) -> str:
    return config.checkpoint.load_parameters_path or config.checkpoint.load_full_state_path


def _keys_for_tuning(path: str, config: Config, first_start: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that weights imply for training. On a resume, `first_start` stands in if they are gone."""
    try:
        implied = _keys_of_weights(path, config)
    except Refusal:
        if not first_start:
            raise
        return first_start
    if not implied:
        return first_start
    if first_start:
        # Version 0.1.0 settled the first two otherwise for some folders. A run may since have entered another phase.
        kept = {"add_bos", "vocab_size", *(ROPE_KEYS if RunFolder.holding(path) else ())}
        return implied | {key: first_start[key] for key in kept & implied.keys() & first_start.keys()}
    return implied | _room_for_own_tokenizer(path, implied, config)


def _keys_of_transformers(path: str, config: Config, has_begun: bool) -> dict[str, Any]:
    """Returns the keys with which SFT and LoRA update a Hugging Face model as `transformers` does.

    Other runs update its weights as they are stored, as MaxText and version 0.1.0 do.
    """
    if earlier := RunFolder.named(config.run) if has_begun else RunFolder.holding(path):
        saved = earlier.saved_keys()
        return {key: saved[key] for key in ("hf_weight_units", "padding_idx") if key in saved}
    source = hf_files.find(path, config.data.hf_access_token)
    is_tuning = config.chat.use_sft or config.lora.enable_lora
    is_wanted = config.optimizer.hf_weight_units if "hf_weight_units" in config.given else is_tuning
    if source is None or not is_wanted:
        return {}
    padding: Any = source.config.get("pad_token_id")
    has_padding = isinstance(padding, int) and source.config["model_type"] not in _WITHOUT_PADDING_IDX
    size = hf_config.read(source.config).keys["vocab_size"]
    return {"hf_weight_units": True, "padding_idx": padding % size if has_padding else -1}


def _keys_of_optimizer_state(config: Config) -> dict[str, Any]:
    """Under Muon, version 0.1.0 kept AdamW's moments for multi-token prediction. A run with such a state goes on so."""
    if config.optimizer.opt_type != "muon":
        return {}
    own = str(RunFolder.named(config.run).path) if config.run.run_name else ""
    for path in filter(None, (own, config.checkpoint.load_full_state_path)):
        run = RunFolder.holding(path)
        if run and (saved := run.metadata_at(path).get("keys")):
            is_unaffected = saved["opt_type"] != "muon" or not saved["mtp_num_layers"]
            return {"muon_include_mtp": saved.get("muon_include_mtp", is_unaffected)}
    return {}


def _keys_of_adapter(config: Config, first_start: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that a PEFT adapter implies. A run that has begun no longer needs its files."""
    if first_start and config.lora.hf_lora_adapter_path and config.lora.enable_lora:
        saved = RunFolder.named(config.run).saved_keys()
        return {key: saved[key] for key in ("lora_rank", "lora_alpha") if key in saved}
    return adapters.implied_by_adapter(config)


def _room_for_own_tokenizer(path: str, implied: dict[str, Any], config: Config) -> dict[str, Any]:
    """Returns a larger `vocab_size` if tokens were added to the weights' own tokenizer, but not to the weights."""
    if tokenizer.is_named(config.tokenizer) or config.data.dataset_type == "synthetic":
        return {}
    if location := implied.get("tokenizer_path"):
        keys = config.tokenizer.model_copy(update={"tokenizer_path": location})
        own: Tokenizer | None = tokenizer.load(keys, config.data.hf_access_token)
    else:
        run = RunFolder.holding(path)
        own = tokenizer.load_saved(run.tokenizer) if run else None
    return {"vocab_size": max(own.vocab_size, implied["vocab_size"])} if own else {}


def _keys_of_weights(path: str, config: Config, with_text: bool = True) -> dict[str, Any]:
    """Returns the shape that the weights were saved with, and how their text was prepared, if that is known."""
    if source := hf_files.find(path, config.data.hf_access_token):
        text = _text_keys(source, config) if with_text else {}
        return hf_config.read(source.config).keys | text
    run = RunFolder.holding(path)
    if run is None:
        return {}
    saved = run.keys_at(path)
    _check_mixers_are_loaded(path, saved, config)
    plugin_keys = {key: saved[key] for key in config.plugin_keys if key in saved}  # A mixer's shape may lie in them.
    # The tokenizer itself is read from the run, since its first file may be gone.
    located = {"tokenizer_path": "", "tokenizer_type": "auto", "model_name": saved["model_name"]}
    return of_sections(saved, *ARCHITECTURE, "tokenizer") | plugin_keys | located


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
    known = {*BUILT_IN_MIXERS, *extensions_of(config).mixers}
    if missing := [name for name in saved.get("token_mixers", ()) if name not in known]:
        raise Refusal(
            f"{path} has the token mixer {missing[0]}, whose plug-in is not loaded.\n"
            f"Add 'plugins=[{','.join(saved['plugins'])}]', with which it was trained."
        )


def _keys_from_first_start(path: str, config: Config) -> dict[str, Any]:
    """Returns the run's own saved shape, so that it still resumes once the weights that it started from are gone."""
    if not config.run.run_name:
        return {}
    run = RunFolder.named(config.run)
    if not trees.has_steps(run.checkpoints) or not run.config.exists() or path not in run.saved_keys().values():
        return {}
    saved = run.saved_keys()
    keys = of_sections(saved, *ARCHITECTURE, "tokenizer") | {"max_target_length": saved["max_target_length"]}
    came_with_weights = not tokenizer.is_named(config.tokenizer) and not keys["superset_tokenizers"]
    if came_with_weights and keys["tokenizer_type"] != "bytes" and run.tokenizer.exists():
        keys["tokenizer_path"] = str(run.tokenizer)
    return keys


def of_sections(keys: Mapping[str, Any], *sections: str) -> dict[str, Any]:
    """Returns those of a run's saved keys that belong to these sections."""
    wanted = {key for name in sections for key in SECTIONS[name].model_fields}
    return {key: value for key, value in keys.items() if key in wanted}
