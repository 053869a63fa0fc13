"""What the commands of this package show and write: tables, `train` commands and files."""

import contextlib
import json
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from MaxText import console, storage
from MaxText.errors import Refusal
from MaxText.parallel import hosts
from MaxText.pyconfig import Config, Request, aliases
from MaxText.pyconfig.config import OWNERS
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.sections.experiments import ExperimentKeys

_WIDEST_CELL = 60


def check_keys(config: Config, command: str, used: Collection[str]) -> None:
    """Warns of the keys of the other commands here. They may well share one config file."""
    for key in config.experiments.changed():
        if key not in used:
            console.warn_once(f"{key} has no effect on {command}.")


def as_text(value: Any) -> str:
    """Returns a key's value as it is typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def brief(value: Any) -> str:
    """Returns a key's value for a person to read. A data mixture is its names and weights."""
    if value and isinstance(value, list) and all(isinstance(entry, dict) and "weight" in entry for entry in value):
        return " ".join(f"{entry['name']}:{entry['weight']:g}" for entry in value)
    text = as_text(value)
    return text if len(text) <= _WIDEST_CELL else f"...{text[3 - _WIDEST_CELL :]}"


def say_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [heads, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        console.say("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def train_command(request: Request, config: Config, keys: Mapping[str, Any]) -> str:
    """Returns the user's own command as one that trains a run with these keys. It has no secrets."""
    own = {aliases.RENAMED.get(key, key): value for key, value in request.overrides.items()}
    own = {key: value for key, value in own.items() if key not in OWNERS or key not in OWNERS[key].secrets}
    words = {key: value for key, value in own.items() if key not in ExperimentKeys.model_fields}
    words |= {key: defaults()[key] for key in config.experiments.changed() if key not in own}  # The file sets these.
    now = config.flat()
    words |= {key: value for key, value in keys.items() if key in words or value != now[key]}
    file = [] if request.config == Request.config else [request.config]
    return shlex.join(["maxloom", "train", *file, *(f"{key}={_as_argument(value)}" for key, value in words.items())])


def _as_argument(value: Any) -> str:
    return str(value) if hasattr(value, "__fspath__") else as_text(value)


def check_output_file(key: str, path: str, first_field: str) -> None:
    """Refuses, before any work, a path that holds anything but an earlier such file."""
    if not path:
        return
    file = storage.locate(path)
    if file.is_dir():
        raise Refusal(f"{key}={path} is a folder. Name a file.")
    storage.check_replaceable(file, key, rb'\s*{\s*("%s"|})' % first_field.encode())


def write_output_file(path: str, content: Mapping[str, Any]) -> None:
    if path:
        write(storage.locate(path), json.dumps(content, indent=1) + "\n")


def write(path: epath.Path, text: str) -> None:
    """Replaces a file, on the first host."""
    if not hosts.is_first():
        return
    try:
        # Two jobs of an array may end together. They write the same, and one then takes the other's draft.
        with contextlib.suppress(FileNotFoundError) if path.parent.exists() else contextlib.nullcontext():
            storage.write(path, text.encode(errors="replace"))
    except OSError as error:
        raise Refusal(f"{path} cannot be written: {storage.reason(error)}. Check the path.") from None
