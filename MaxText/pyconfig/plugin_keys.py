"""Keys that a plug-in adds. They are set, saved and guarded on a resume like the built-in ones."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, JsonValue, TypeAdapter, ValidationError

from MaxText.errors import Refusal
from MaxText.pyconfig import aliases
from MaxText.pyconfig.files import defaults, parse_yaml
from MaxText.pyconfig.request import list_from_text
from MaxText.pyconfig.section import Float, Int

_SCALAR_TYPES: dict[type, Any] = {bool: bool, int: Int, float: Float, str: str}
_NOT_KEYS = ("base_config", "config")  # A YAML file's parent, and the first argument of `api.train`.


@dataclasses.dataclass(frozen=True)
class PluginKey:
    """A registered key. Its type is that of its default."""

    name: str
    default: Any
    help: str

    def validate(self, value: Any) -> Any:
        """Returns the value in this key's type. It may be text from the command line."""
        if isinstance(value, str) and isinstance(self.default, list):
            value = list_from_text(self.name, value)
        elif isinstance(value, str) and isinstance(self.default, dict):
            value = parse_yaml(value, f"The value of {self.name}")
        adapter = TypeAdapter(self._annotation(), config=ConfigDict(coerce_numbers_to_str=True))
        try:
            return adapter.validate_python(value)
        except ValidationError as error:
            fault = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise Refusal(f"{self.name}={value!r:.120}: {fault}. The key's help says: {self.help}") from None

    def _annotation(self) -> Any:
        if isinstance(self.default, dict):
            return dict[str, JsonValue]
        if not isinstance(self.default, list):
            return _SCALAR_TYPES[type(self.default)]
        item_types = {type(item) for item in self.default}
        item: Any = _SCALAR_TYPES.get(item_types.pop(), JsonValue) if len(item_types) == 1 else JsonValue
        return list[item]


REGISTERED: dict[str, PluginKey] = {}


def register_key(name: str, default: Any, help: str) -> None:
    """Adds a key, whose value is then found in `Config.plugin_keys`.

    `default` is a bool, int, float, str, list or dict, and gives the key its type. Registering the same key with the
    same default again does nothing, so a plug-in may be imported twice.
    """
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise Refusal(f"{name!r} cannot be a key. Use lowercase letters, digits and underscores, a letter first.")
    if name in defaults() or name in aliases.NAMES or name in _NOT_KEYS:
        raise Refusal(f"{name} is one of maxloom's own keys. Give the plug-in's key another name.")
    key = PluginKey(name, _plain_default(name, default), help)
    known = REGISTERED.setdefault(name, key)
    if repr(known.default) != repr(key.default):  # By their text, since 1 == 1.0 == True.
        raise Refusal(f"Two plug-ins register {name}, with the defaults {known.default!r} and {default!r}. Rename one.")


def _plain_default(name: str, default: Any) -> Any:
    """Returns the default as config.yml would give it back."""
    advice = f"The default of {name} is {default!r}. Make it a bool, int, finite float, str, list or dict."
    if default is None:
        raise Refusal(advice)
    try:
        return json.loads(json.dumps(default, allow_nan=False))
    except (TypeError, ValueError):
        raise Refusal(advice) from None


def values_in(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the checked value of every registered key: the one in `keys`, else its default."""
    return {name: key.validate(keys.get(name, key.default)) for name, key in REGISTERED.items()}
