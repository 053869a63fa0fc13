"""Merges the sources of keys in their order of precedence."""

import dataclasses
import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from MaxText.errors import Refusal
from MaxText.pyconfig import luna
from MaxText.pyconfig.config import OWNERS, Config, build
from MaxText.pyconfig.files import BASE, CONFIGS, defaults, find_asset, find_config, parse_yaml, read_keys

Keys = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked for: a YAML file and overrides."""

    config: str = "base.yml"
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "Request":
        """Reads `[CONFIG] key=value...`. The last of a repeated key wins, so scripts can append."""
        config, pairs = cls.config, list(arguments)
        if pairs and ("=" not in pairs[0] or os.path.isfile(pairs[0])):
            config = pairs.pop(0)
        overrides = {}
        for pair in pairs:
            key, equals, text = pair.partition("=")
            if not equals:
                raise Refusal(f"The argument {pair!r} is not key=value. Only the first argument may name a config.")
            overrides[key] = _from_text(key, text)
        return cls(config, overrides)


def load(request: Request, implied: Mapping[str, Any] | None = None) -> Config:
    """Lowest first: base.yml, `implied` (the demo, a saved run), the YAML chain, then variables and overrides."""
    path = find_config(request.config)
    overrides, fallbacks = dict(request.overrides), {}
    if path != BASE and luna.recognises(foreign := read_keys(path)):
        fallbacks = luna.translate(foreign | {key: overrides.pop(key) for key in luna.PATHS if key in overrides}, path)
    layers = [*([fallbacks] if fallbacks else _chain(path)), _top_layer(overrides)]
    keys = defaults() | dict(implied or {})
    naming = max((index for index, layer in enumerate(layers) if "model_name" in layer), default=None)
    given: set[str] = set(implied or ())
    for index, layer in enumerate(layers):
        if index == naming and layer["model_name"] != (implied or {}).get("model_name"):  # A saved run has its own.
            layer = _preset(str(layer["model_name"]), path.parent, keys["logical_axis_rules"]) | layer
        keys |= layer
        if index or not fallbacks:  # auto_config may replace what LUNA's file says.
            given |= layer.keys()
    keys |= {key: _as_text(value) for key, value in keys.items() if OWNERS[key].model_fields[key].annotation is str}
    keys["run_name"] = keys["run_name"] or os.environ.get("JOBSET_NAME", "")
    keys["base_output_directory"] = keys["base_output_directory"] or defaults()["base_output_directory"]
    keys["tokenizer_path"] = find_asset(keys["tokenizer_path"], path.parent)
    return build(keys, frozenset(given))


def _chain(path: Path, children: tuple[Path, ...] = ()) -> list[Keys]:
    if path in children:
        raise Refusal(f"base_config goes in a circle: {' -> '.join(map(str, (*children, path)))}.")
    keys = read_keys(path)
    if path == BASE or keys == defaults():
        return []
    parent = keys.pop("base_config", None)
    _check_names(keys, f"in {path}")
    return [*(_chain(find_config(str(parent), path.parent), (*children, path)) if parent else []), keys]


def _top_layer(overrides: Mapping[str, Any]) -> Keys:
    variables = {name[2:].lower(): text for name, text in os.environ.items() if name.startswith("M_")}
    _check_names(variables, "among the M_* variables")
    _check_names(overrides, "among the arguments")
    for key in variables.keys() & overrides.keys():
        raise Refusal(f"{key} is set both as an argument and by M_{key.upper()}. Keep one.")
    return {key: _from_text(key, text) for key, text in variables.items()} | dict(overrides)


def _preset(name: str, beside: Path, rules: list[Any]) -> Keys:
    if name == "default":
        return {}
    presets = {path.stem: path for folder in (CONFIGS, beside) for path in (folder / "models").glob("*.yml")}
    if name not in presets:
        advice = _nearest(name, presets) or f" The presets are: {', '.join(sorted(presets))}."
        raise Refusal(f"model_name={name} is not a preset.{advice}")
    keys: Keys = {}
    for layer in _chain(presets[name]):
        keys |= layer
    if own := keys.get("logical_axis_rules"):
        replaced = {rule[0] for rule in own}
        keys["logical_axis_rules"] = [rule for rule in rules if rule[0] not in replaced] + own
    return keys


def _check_names(keys: Iterable[str], where: str) -> None:
    if unknown := [key for key in keys if key not in OWNERS]:
        lines = [f"Unknown key {key} {where}.{_nearest(key, OWNERS)}" for key in unknown[:5]]
        raise Refusal("\n".join([*lines, f"The keys are listed in {BASE}."]))


def _nearest(name: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name.lower(), list(known), n=2)
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


def _from_text(key: str, text: str) -> Any:
    """Only lists go through YAML: pydantic reads numbers and booleans, and text stays as typed."""
    if not isinstance(defaults().get(key), list):
        return "" if text in ('""', "''") else text
    if text.lstrip().startswith("["):
        return parse_yaml(text, f"The value of {key}")
    return text.split(",") if text else []


def _as_text(value: Any) -> Any:
    if value is None:
        return ""
    return str(value) if isinstance(value, int | float | os.PathLike) and not isinstance(value, bool) else value
