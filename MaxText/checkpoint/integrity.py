"""Checksums of a checkpoint's files. The list of them is written last, so it also marks a checkpoint as complete."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import xxhash
from etils import epath

from MaxText import storage
from MaxText.errors import Refusal, RunFailure
from MaxText.parallel import hosts

FORMAT = 1
ABOUT = "about.json"  # Written first.
_CHECKSUMS = "checksums.json"
_CHUNK = 1 << 23


class Team:
    """The hosts that see one folder and share the work on it. Without a channel, this host alone."""

    def __init__(self, channel: str | None = "main") -> None:
        self.channel = channel
        self.index, self.size = hosts.place() if channel else (0, 1)

    def gather(self, value: Any) -> list[Any]:
        return hosts.gather(value, self.channel) if self.channel else [value]

    def from_first(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return hosts.from_first(function, *arguments, channel=self.channel) if self.channel else function(*arguments)

    def own(self, sizes: Mapping[str, int]) -> list[str]:
        """This host's share of the files."""
        return sorted(sizes, key=lambda name: (-sizes[name], name))[self.index :: self.size]


def is_ours(checkpoint: epath.Path) -> bool:
    return (checkpoint / ABOUT).exists() or (checkpoint / _CHECKSUMS).exists()


def is_foreign(checkpoint: epath.Path) -> bool:
    """Written by another program, such as MaxText, and so without checksums."""
    return not is_ours(checkpoint) and (checkpoint / "items" / "_METADATA").exists()


def seal(checkpoint: epath.Path, team: Team) -> None:
    """Reads back every file, and lists it with its size and checksum."""
    sizes = team.from_first(lambda: {name: info.size for name, info in storage.files(checkpoint).items()})
    own = {}
    for name in team.own(sizes):
        storage.sync(checkpoint / name)
        own[name] = {"bytes": sizes[name], "xxh3_128": _checksum(checkpoint / name)}
    listed = {"format": FORMAT, "files": {name: entry for part in team.gather(own) for name, entry in part.items()}}
    text = json.dumps(listed | {"xxh3_128": _checksum_of_list(listed)}, indent=1, sort_keys=True)
    team.from_first(storage.write, checkpoint / _CHECKSUMS, text.encode())


def find_fault(checkpoint: epath.Path, team: Team | None = None) -> str | None:
    """What is wrong with the checkpoint. Storage that does not answer is an error, and no verdict on it."""
    team = team or Team()
    try:
        faults = _own_faults(checkpoint, team)
    except OSError as error:
        faults = {"error": storage.reason(error)}
    verdicts = team.gather(faults)
    for failure in (verdict["error"] for verdict in verdicts if "error" in verdict):
        raise RunFailure(f"{checkpoint} cannot be read: {failure}. Nothing was changed; check the storage.")
    return next((verdict["fault"] for verdict in verdicts if verdict), None)


def _own_faults(checkpoint: epath.Path, team: Team) -> dict[str, str]:
    present = storage.files(checkpoint)
    if _CHECKSUMS not in present:
        return {"fault": f"it has no {_CHECKSUMS}, as if it were half-written"}
    try:
        listed = dict(json.loads(storage.read(checkpoint / _CHECKSUMS)))
    except (ValueError, TypeError):
        listed = {}
    if listed.pop("xxh3_128", None) != _checksum_of_list(listed):
        return {"fault": f"{_CHECKSUMS} is damaged"}
    if listed["format"] > FORMAT:
        raise Refusal(f"{checkpoint} has format {listed['format']}, which a newer maxloom wrote. Upgrade maxloom.")
    sizes = {name: entry["bytes"] for name, entry in listed["files"].items()}
    for name, size in sizes.items():
        if name not in present:
            return {"fault": f"{name} is missing"}
        if present[name].size != size:
            return {"fault": f"{name} has {present[name].size} bytes instead of {size}"}
    for name in team.own(sizes):
        if _remembered_checksum(checkpoint / name, present[name]) != listed["files"][name]["xxh3_128"]:
            return {"fault": f"{name} does not match its checksum"}
    return {}


def _checksum(path: epath.Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


@functools.lru_cache(maxsize=1 << 14)
def _remembered_checksum(path: epath.Path, version: storage.FileInfo) -> str:
    """Finding a checkpoint and reading it both verify it; an unchanged file is read for that once."""
    return _checksum(path)


def _checksum_of_list(listed: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(listed, sort_keys=True).encode())
