"""What a command implies besides the keys that it was given."""

from typing import Any

from MaxText import console, pyconfig, tokenizer
from MaxText.convert import hf_config, hf_files
from MaxText.pyconfig import Config, Request, Trait, keys_with
from MaxText.pyconfig.config import SECTIONS
from MaxText.pyconfig.files import CONFIGS, read_keys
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
    config = pyconfig.load(request)
    if not config.changed().keys() & _NO_DEMO:
        console.say("*** No data was named, so this is the demo: a small model on Python's standard library. ***")
        return pyconfig.load(request, read_keys(CONFIGS / "demo.yml"))
    path = config.checkpoint.load_parameters_path or config.checkpoint.load_full_state_path
    implied = (_keys_of_weights(path, config) or _keys_from_first_start(path, config)) if path else {}
    return with_vocabulary(pyconfig.load(request, implied | implied_by_data(config)))


def config_for_trained(request: Request) -> Config:
    """Points `load_parameters_path` at the run, unless a path is set, and starts from the keys saved there."""
    config = pyconfig.load(request)
    named = config.checkpoint.load_parameters_path or config.checkpoint.load_full_state_path
    path = named or str(RunFolder.named(config.run).path)
    implied = _keys_of_weights(path, config)
    if run := RunFolder.holding(path):
        implied |= _saved(run, "precision") | {"max_target_length": run.saved_keys()["max_target_length"]}
    return with_vocabulary(pyconfig.load(request, implied).replace(load_parameters_path=path, load_full_state_path=""))


def with_vocabulary(config: Config) -> Config:
    """Settles `vocab_size=-1`, where a tokenizer is named."""
    if config.model.vocab_size != -1 or not tokenizer.is_named(config.tokenizer):
        return config
    return config.replace(vocab_size=tokenizer.load(config.tokenizer, config.data.hf_access_token).vocab_size)


def _keys_of_weights(path: str, config: Config) -> dict[str, Any]:
    """The shape that the weights were saved with, and how their text was prepared."""
    if source := hf_files.find(path, config.data.hf_access_token):
        text = {} if tokenizer.is_named(config.tokenizer) else source.tokenizer_keys()
        return hf_config.read(source.config()).keys | text
    if not (run := RunFolder.holding(path)):
        return {}
    # The tokenizer itself is read from the run, since its first file may be gone.
    located = {"tokenizer_path": "", "tokenizer_type": "auto", "model_name": run.saved_keys()["model_name"]}
    return _saved(run, *_ARCHITECTURE, "tokenizer") | located


def _keys_from_first_start(path: str, config: Config) -> dict[str, Any]:
    """A run still resumes once the weights that gave it its shape are gone."""
    own = RunFolder.named(config.run) if config.run.run_name else None
    if not (own and own.config.exists() and path in own.saved_keys().values()):
        return {}
    saved = _saved(own, *_ARCHITECTURE, "tokenizer") | {"max_target_length": own.saved_keys()["max_target_length"]}
    return saved | ({"tokenizer_path": str(own.tokenizer)} if saved["tokenizer_path"] == path else {})


def _saved(run: RunFolder, *sections: str) -> dict[str, Any]:
    wanted = {key for name in sections for key in SECTIONS[name].model_fields}
    return {key: value for key, value in run.saved_keys().items() if key in wanted}
