"""What a command implies besides the keys that it was given."""

from typing import Any

from MaxText import console, pyconfig
from MaxText.pyconfig import Config, Request
from MaxText.pyconfig.config import SECTIONS
from MaxText.pyconfig.files import CONFIGS, read_keys
from MaxText.run.feeding import implied_by_data
from MaxText.run.folder import RunFolder

_NO_DEMO = (
    "dataset_type grain_train_files data_mixture dataset_path hf_path hf_train_files model_name "
    "load_parameters_path load_full_state_path load_lingua_state_path"
)
_ARCHITECTURE = ("model", "positions", "experts")


def for_training(request: Request) -> Config:
    config = pyconfig.load(request)
    if not config.changed().keys() & set(_NO_DEMO.split()):
        console.say("*** No data was named, so this is the demo: a small model on Python's standard library. ***")
        return pyconfig.load(request, read_keys(CONFIGS / "demo.yml"))
    path = config.checkpoint.load_parameters_path or config.checkpoint.load_full_state_path
    return pyconfig.load(request, (_keys_of_weights(path) if path else {}) | implied_by_data(config))


def for_trained(request: Request) -> Config:
    """Points `load_parameters_path` at the run, unless it is set, and starts from the keys saved there."""
    config = pyconfig.load(request)
    path = config.checkpoint.load_parameters_path or str(RunFolder.named(config.run).path)
    implied = _keys_of_weights(path)
    if run := RunFolder.holding(path):
        implied |= _saved(run, "precision") | {"max_target_length": run.saved_keys()["max_target_length"]}
    return pyconfig.load(request, implied).replace(load_parameters_path=path)


def _keys_of_weights(path: str) -> dict[str, Any]:
    """The shape that the weights were saved with, and how their text was prepared."""
    if not (run := RunFolder.holding(path)):
        return {}
    # The tokenizer itself is read from the run, since its first file may be gone.
    located = {"tokenizer_path": "", "tokenizer_type": "auto", "model_name": run.saved_keys()["model_name"]}
    return _saved(run, *_ARCHITECTURE, "tokenizer") | located


def _saved(run: RunFolder, *sections: str) -> dict[str, Any]:
    wanted = {key for name in sections for key in SECTIONS[name].model_fields}
    return {key: value for key, value in run.saved_keys().items() if key in wanted}
