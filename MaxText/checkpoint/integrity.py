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
METADATA = "about.json"  # Written first.
_CHECKSUMS = "checksums.json"  # Written last.
_CHUNK_BYTES = 1 << 23


class HostGroup:
    """The hosts that see one folder and share the work on it. Without a channel, it is this host alone."""

    def __init__(self, channel: str | None = "main") -> None:
        self.channel = channel
        self.index, self.size = hosts.place() if channel else (0, 1)

    def gather(self, value: Any) -> list[Any]:
        """Returns every member's JSON value, on every member."""
        return hosts.gather(value, self.channel) if self.channel else [value]

    def from_first(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the function on the first member alone, and returns its JSON result on all."""
        return hosts.from_first(function, *arguments, channel=self.channel) if self.channel else function(*arguments)

    def own_files(self, sizes: Mapping[str, int]) -> list[str]:
        """Returns the files that this host is to handle. They are dealt out largest first, to even out the bytes."""
        largest_first = sorted(sizes, key=lambda name: (-sizes[name], name))
        return largest_first[self.index :: self.size]


def is_ours(checkpoint: epath.Path) -> bool:
    """Returns whether maxloom wrote the checkpoint, or began to."""
    return (checkpoint / METADATA).exists() or (checkpoint / _CHECKSUMS).exists()


def is_complete(checkpoint: epath.Path) -> bool:
    """Returns whether maxloom has written the checkpoint to its end. It may have been damaged since."""
    return (checkpoint / _CHECKSUMS).exists()


def is_foreign(checkpoint: epath.Path) -> bool:
    """Returns whether another program, such as MaxText, wrote the checkpoint. It then has no checksums."""
    return not is_ours(checkpoint) and (checkpoint / "items" / "_METADATA").exists()


def write_checksums(checkpoint: epath.Path, group: HostGroup) -> None:
    """Reads back every file, and lists it with its size and checksum. That completes the checkpoint."""
    sizes = group.from_first(lambda: {name: info.size for name, info in storage.files(checkpoint).items()})
    own_entries = {}
    for name in group.own_files(sizes):
        storage.sync(checkpoint / name)
        own_entries[name] = {"bytes": sizes[name], "xxh3_128": _checksum(checkpoint / name)}
    entries = {name: entry for part in group.gather(own_entries) for name, entry in part.items()}
    manifest = {"format": FORMAT, "files": entries}
    text = json.dumps(manifest | {"xxh3_128": _checksum_of_manifest(manifest)}, indent=1, sort_keys=True)
    group.from_first(storage.write, checkpoint / _CHECKSUMS, text.encode())


def find_damage(checkpoint: epath.Path, group: HostGroup | None = None) -> str | None:
    """Returns what is wrong with the checkpoint, or None if it is intact.

    Storage that does not answer says nothing about the checkpoint, and raises `RunFailure`.
    """
    group = group or HostGroup()
    try:
        own_report = {"damage": _damage_seen_here(checkpoint, group)}
    except OSError as error:
        own_report = {"error": storage.reason(error)}
    reports = group.gather(own_report)
    errors = [report["error"] for report in reports if "error" in report]
    if errors:
        raise RunFailure(f"{checkpoint} cannot be read: {errors[0]}. Nothing was changed; check the storage.")
    return next((report["damage"] for report in reports if report["damage"]), None)


def _damage_seen_here(checkpoint: epath.Path, group: HostGroup) -> str | None:
    """Checks the size of every file, and the checksums of those that this host handles."""
    present = storage.files(checkpoint)
    if _CHECKSUMS not in present:
        return f"it has no {_CHECKSUMS}, as if it were half-written"
    try:
        manifest = dict(json.loads(storage.read(checkpoint / _CHECKSUMS)))
    except (ValueError, TypeError):
        return f"{_CHECKSUMS} is damaged"
    stored_checksum = manifest.pop("xxh3_128", None)
    if stored_checksum != _checksum_of_manifest(manifest):
        return f"{_CHECKSUMS} is damaged"
    if manifest["format"] > FORMAT:
        raise Refusal(f"{checkpoint} has format {manifest['format']}, which a newer maxloom wrote. Upgrade maxloom.")

    sizes = {name: entry["bytes"] for name, entry in manifest["files"].items()}
    for name, size in sizes.items():
        if name not in present:
            return f"{name} is missing"
        if present[name].size != size:
            return f"{name} has {present[name].size} bytes instead of {size}"
    for name in group.own_files(sizes):
        if _remembered_checksum(checkpoint / name, present[name]) != manifest["files"][name]["xxh3_128"]:
            return f"{name} does not match its checksum"
    return None


def _checksum(path: epath.Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


@functools.lru_cache(maxsize=1 << 14)
def _remembered_checksum(path: epath.Path, version: storage.FileInfo) -> str:
    """Reads each version of a file once, although finding a checkpoint and restoring it both verify it."""
    return _checksum(path)


def _checksum_of_manifest(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
