"""What a command implies besides the keys that it was given: the demo, a saved run's shape, the tokenizer's size."""

from typing import Any

from MaxText import console, pyconfig, tokenizer
from MaxText.convert import hf_config, hf_files
from MaxText.errors import Refusal
from MaxText.plugins import extensions_of
from MaxText.pyconfig import Config, Request, Trait, keys_with
from MaxText.pyconfig.config import SECTIONS
from MaxText.pyconfig.files import CONFIGS, defaults, read_keys
from MaxText.run.folder import RunFolder
from MaxText.run.inputs.loader import implied_by_data

_NO_DEMO = keys_with(Trait.NAMES_DATA) | {
    "hf_train_files",
    "model_name",
    "load_parameters_path",
    "load_full_state_path",
}
_ARCHITECTURE = ("model", "positions", "experts")


def config_for_training(request: Request) -> Config:
    """Returns the keys of a run that trains. Weights and data that it starts from imply some of them."""
    config = pyconfig.load(request)
    has_dataset = "dataset" in extensions_of(config).replacements
    if not has_dataset and not config.changed().keys() & _NO_DEMO:
        console.say("*** No data was named, so this is the demo: a small model on Python's standard library. ***")
        return pyconfig.load(request, read_keys(CONFIGS / "demo.yml"))
    implied = {}
    if path := _weights_path(config):
        implied = _keys_of_weights(path, config) or _keys_from_first_start(path, config)
    return with_vocabulary(pyconfig.load(request, implied | implied_by_data(config)))


def config_for_trained(request: Request) -> Config:
    """Returns the keys that open trained weights: those that a path names, else those of `run_name`."""
    config = pyconfig.load(request)
    path = _weights_path(config) or str(RunFolder.named(config.run).path)
    implied = _keys_of_weights(path, config)
    if run := RunFolder.holding(path):
        implied |= _saved(run, "precision") | {"max_target_length": run.saved_keys()["max_target_length"]}
    config = pyconfig.load(request, implied)
    return with_vocabulary(config.replace(load_parameters_path=path, load_full_state_path=""))


def config_for_teacher(config: Config, path: str) -> Config:
    """Returns the run's keys with the architecture of other weights, which then share its mesh and precision."""
    architecture = {key: defaults()[key] for key in config.flat(*_ARCHITECTURE)}
    found = _keys_of_weights(path, config)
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


def _keys_of_weights(path: str, config: Config) -> dict[str, Any]:
    """Returns the shape that the weights were saved with, and how their text was prepared, if that is known."""
    if source := hf_files.find(path, config.data.hf_access_token):
        text = {} if tokenizer.is_named(config.tokenizer) else source.tokenizer_keys()
        return hf_config.read(source.config()).keys | text
    run = RunFolder.holding(path)
    if run is None:
        return {}
    saved = run.saved_keys()
    _check_mixers_are_loaded(path, saved, config)
    plugin_keys = {key: saved[key] for key in config.plugin_keys if key in saved}  # A mixer's shape may lie in them.
    # The tokenizer itself is read from the run, since its first file may be gone.
    located = {"tokenizer_path": "", "tokenizer_type": "auto", "model_name": saved["model_name"]}
    return _saved(run, *_ARCHITECTURE, "tokenizer") | plugin_keys | located


def _check_mixers_are_loaded(path: str, saved: dict[str, Any], config: Config) -> None:
    """The run's own plug-ins are named but not imported: opening a folder must not run code that it points to."""
    known = {"attention", *extensions_of(config).mixers}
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
    if not run.config.exists() or path not in run.saved_keys().values():
        return {}
    keys = _saved(run, *_ARCHITECTURE, "tokenizer") | {"max_target_length": run.saved_keys()["max_target_length"]}
    if keys["tokenizer_path"] == path:
        keys["tokenizer_path"] = str(run.tokenizer)
    return keys


def _saved(run: RunFolder, *sections: str) -> dict[str, Any]:
    wanted = {key for name in sections for key in SECTIONS[name].model_fields}
    return {key: value for key, value in run.saved_keys().items() if key in wanted}
