"""Merges the sources of keys in their order of precedence."""

import copy
import dataclasses
import difflib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from MaxText.errors import Refusal
from MaxText.pyconfig import aliases, luna, phases, plugin_keys, suggestions, unbuilt
from MaxText.pyconfig.config import OWNERS, Config, build, is_key, same_value
from MaxText.pyconfig.files import BASE, CONFIGS, STORED_ONLY, defaults, find_asset, find_config, read_keys
from MaxText.pyconfig.request import Once, Request, list_from_text, value_from_text

Keys = dict[str, Any]

# A file with this many keys is an edited copy of a base.yml (MaxText's has 276), or a run's config.yml.
_KEYS_IN_A_COPY = 200


@dataclasses.dataclass(frozen=True)
class _Layer:
    """The keys of one source, in our spelling."""

    keys: Keys
    where: str  # Names the source in a message, as in "Unknown key x {where}."
    given: frozenset[str]  # The keys that count as the user's own choice.
    is_packaged: bool = False  # A file of ours, which another release may have had otherwise.


def load(request: Request, implied: Mapping[str, Any] | None = None) -> Config:
    """Returns the checked keys of a request.

    The sources are, lowest first: base.yml, `implied` (the demo, or a saved run), the YAML chain, and then the M_*
    variables and the overrides. A model preset goes in just below the source that names it. The keys that a
    resumed run keeps win over all but what the user wrote.
    """
    implied = implied or {}
    path = find_config(request.config)
    layers = _with_preset(_layers(request, path), implied, path.parent, request.once)

    keys = defaults() | dict(implied)
    given: set[str] = set()
    for layer in layers:
        _check_names(layer)
        _check_text(layer)
        keys |= layer.keys
        given |= layer.given
    written = {key for layer in layers if not layer.is_packaged for key in layer.keys}
    kept = {key: value for key, value in request.kept.items() if key not in written}
    keys |= kept

    keys |= {key: _as_text(keys[key]) for key in OWNERS if OWNERS[key].model_fields[key].annotation is str}
    for key, default in defaults().items():
        if isinstance(default, list) and isinstance(keys[key], str) and key != "plugins":  # A list of one.
            keys[key] = [keys[key]] if keys[key] else []
    if given & {aliases.WANDB_SWITCH, aliases.WANDB_NAME}:
        given.add("wandb_project")
    _settle_wandb(keys)
    keys["run_name"] = keys["run_name"] or os.environ.get("JOBSET_NAME", "")
    keys["base_output_directory"] = keys["base_output_directory"] or defaults()["base_output_directory"]
    keys["tokenizer_path"] = find_asset(keys["tokenizer_path"], path.parent)
    keys["plugins"] = _find_plugins(keys["plugins"], path.parent)
    if isinstance(keys["allow_resume_changes"], list | tuple):
        keys["allow_resume_changes"] = [aliases.RENAMED.get(str(key), key) for key in keys["allow_resume_changes"]]

    unbuilt_keys = {key: keys[key] for layer in layers for key in layer.keys if key in keys and not is_key(key)}
    notes = unbuilt.notes_on(unbuilt_keys)
    config = build(keys, frozenset(filter(is_key, given)), tuple(notes))
    chosen = frozenset(key for layer in layers if not layer.is_packaged for key in layer.given if is_key(key))
    config = dataclasses.replace(
        config, chosen=chosen, kept=frozenset(kept), extensions=request.extensions, once=request.once
    )
    return phases.with_first_phase(config, from_arguments=layers[-1].keys)


def requested_plugins(request: Request) -> list[str]:
    """Returns the `plugins` key of a request. No name is checked, since the plug-ins may yet register keys."""
    path = find_config(request.config)
    plugins: Any = []
    for layer in _layers(request, path):
        plugins = layer.keys.get("plugins", plugins)
    return _find_plugins(plugins, path.parent)


def _layers(request: Request, path: Path) -> list[_Layer]:
    """Returns the sources that the user wrote, lowest first."""
    overrides = dict(request.overrides)
    file_keys = {} if path == BASE else request.once(read_keys, path)
    if not luna.recognises(file_keys):
        return [*_chain(path, request.once), _variables_and_arguments(overrides, request.imposed)]
    paths = {key: overrides.pop(key) for key in luna.PATHS if key in overrides}
    # None of a LUNA file's keys counts as given, since its own auto_config may replace them.
    translated = _Layer(luna.translate(file_keys | paths, path), f"in {path}", given=frozenset())
    return [translated, _variables_and_arguments(overrides, request.imposed)]


def _layer(keys: Mapping[str, Any], where: str) -> _Layer:
    ours = aliases.respell(keys, where, same_value)
    return _Layer(ours, where, frozenset(ours))


def _chain(path: Path, once: Once, children: tuple[Path, ...] = ()) -> list[_Layer]:
    """Returns a YAML file's `base_config` ancestors, and then the file."""
    if path in children:
        raise Refusal(f"base_config goes in a circle: {' -> '.join(map(str, (*children, path)))}.")
    if path == BASE:
        return []
    keys = copy.deepcopy(once(read_keys, path))
    if not keys:
        raise Refusal(f"{path} sets no key. Save the keys in it, or leave it out.")
    parent = keys.pop("base_config", None)
    ancestors = _chain(find_config(str(parent), path.parent), once, (*children, path)) if parent else []
    layer = dataclasses.replace(_layer(keys, f"in {path}"), is_packaged=path.is_relative_to(CONFIGS))
    if len(keys) < _KEYS_IN_A_COPY:
        return [*ancestors, layer]
    # Whoever copies base.yml has chosen only the lines that they edited.
    edited = {
        key for key, value in layer.keys.items() if key not in defaults() or not same_value(key, value, defaults()[key])
    }
    if not edited and not parent:
        return []
    return [*ancestors, dataclasses.replace(layer, given=frozenset(edited))]


def _variables_and_arguments(overrides: Mapping[str, Any], imposed: Mapping[str, Any]) -> _Layer:
    """Returns the top source."""
    texts = {name.removeprefix("M_").lower(): text for name, text in os.environ.items() if name.startswith("M_")}
    if twice := sorted(texts.keys() & overrides.keys()):
        raise Refusal(f"{twice[0]} is set both as an argument and by M_{twice[0].upper()}. Keep one.")
    variables = {key: value_from_text(key, text) for key, text in texts.items()}
    where = "among the arguments and M_* variables" if variables else "among the arguments"
    return _layer(_layer(variables | dict(overrides), where).keys | dict(imposed), where)


def _with_preset(layers: list[_Layer], implied: Mapping[str, Any], beside: Path, once: Once) -> list[_Layer]:
    """Returns the layers, with the model preset put in below the last one that sets `model_name`."""
    naming = [index for index, layer in enumerate(layers) if "model_name" in layer.keys]
    if not naming:
        return layers
    below = layers[: naming[-1]]
    above = layers[naming[-1] :]
    name = str(above[0].keys["model_name"])
    if name in ("default", implied.get("model_name")):  # A saved run has its own copy of the preset's keys.
        return layers
    rules = implied.get("logical_axis_rules", defaults()["logical_axis_rules"])
    for layer in below:
        rules = layer.keys.get("logical_axis_rules", rules)
    preset = _preset(name, beside, rules, once)
    # The user chose the preset's keys by naming it, unless a LUNA file named it for them.
    given = frozenset(preset) if "model_name" in above[0].given else frozenset()
    is_packaged = beside.is_relative_to(CONFIGS) or not (beside / "models" / f"{name}.yml").exists()
    return [*below, _Layer(preset, f"in the preset {name}", given, is_packaged), *above]


def _preset(name: str, beside: Path, rules: list[Any], once: Once) -> Keys:
    """Returns a preset's keys. Its sharding rules replace their namesakes in `rules`, and go last."""
    presets = {path.stem: path for folder in (CONFIGS, beside) for path in (folder / "models").glob("*.yml")}
    if name not in presets:
        nearest = " or ".join(difflib.get_close_matches(name.lower(), presets, n=2))
        advice = f"Did you mean {nearest}?" if nearest else f"The presets are: {', '.join(sorted(presets))}."
        if "/" in name:
            advice = f"For a Hugging Face model or a run, set load_parameters_path={name} instead."
        raise Refusal(f"model_name={name} is not a preset. {advice}")
    keys: Keys = {}
    for layer in _chain(presets[name], once):
        keys |= layer.keys
    if own_rules := keys.get("logical_axis_rules"):
        replaced = {rule[0] for rule in own_rules}
        keys["logical_axis_rules"] = [rule for rule in rules if rule[0] not in replaced] + own_rules
    return keys


def _check_names(layer: _Layer) -> None:
    if len(layer.keys) < _KEYS_IN_A_COPY:
        for key in sorted(layer.keys.keys() & STORED_ONLY.keys()):
            raise Refusal(f"{key} {layer.where} is no key to set. Leave it out: a stored run keeps its own value.")
    others = [key for key in layer.keys if not is_key(key) and key not in aliases.NAMES]
    unknown = [key for key in others if key not in unbuilt.table()]
    if unknown:
        known = [*OWNERS, *plugin_keys.REGISTERED, *aliases.NAMES]
        lines = [f"Unknown key {key} {layer.where}.{suggestions.did_you_mean(key, known)}" for key in unknown[:5]]
        raise Refusal("\n".join([*lines, f"The keys are listed in {BASE}."]))


def _check_text(layer: _Layer) -> None:
    """Refuses half of an escaped emoji, and an argument that is not UTF-8. Neither could be tokenized or saved."""
    for key, value in layer.keys.items():
        if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)):
            raise Refusal(f"{key} {layer.where} has a character that is not valid Unicode. Write it in UTF-8.")


def _settle_wandb(keys: Keys) -> None:
    """Replaces MaxText's switch and project name in `keys` by `wandb_project`."""
    switch = keys.pop(aliases.WANDB_SWITCH, None)
    name = _as_text(keys.pop(aliases.WANDB_NAME, None)) or None
    try:
        enabled = None if switch is None else TypeAdapter(bool).validate_python(switch)
    except ValidationError:
        raise Refusal(f"{aliases.WANDB_SWITCH}={switch!r:.120}: should be true or false.") from None
    keys["wandb_project"] = aliases.wandb_project(keys["wandb_project"], enabled, name)


def _find_plugins(plugins: Any, beside: Path) -> list[str]:
    """Returns the plug-ins' names. A file that is not found as it is named is also sought beside the config."""
    if isinstance(plugins, str | os.PathLike):
        plugins = list_from_text("plugins", os.fspath(plugins))
    if not isinstance(plugins, list | tuple) or not all(isinstance(name, str | os.PathLike) for name in plugins):
        raise Refusal(f"plugins={plugins!r:.120}: should be a list of module names and .py files.")
    names = [os.fspath(name) for name in plugins]
    return [find_asset(name, beside) if name.endswith(".py") else name for name in names]


def _as_text(value: Any) -> Any:
    """Returns what YAML read as nothing or as a number, or a path, as text. Other values are left to the type check."""
    if value is None:
        return ""
    if isinstance(value, int | float | os.PathLike) and not isinstance(value, bool):
        return str(value)
    return value
