"""Checksums of a checkpoint's files. The list of them is written last, so it also marks a checkpoint as complete."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import xxhash
from etils import epath

from MaxText import storage
from MaxText.errors import Refusal, RunFailure
from MaxText.parallel import hosts

FORMAT = 2  # The newest. Only a checkpoint with a folder of frozen weights needs it; the others have format 1.
ASIDE = "set_aside"  # Holds the checkpoints that are neither resumed nor ever removed.
METADATA = "about.json"  # Written first.
CHECKSUMS = "checksums.json"  # Written last.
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
    return storage.is_file(str(checkpoint / METADATA)) or storage.is_file(str(checkpoint / CHECKSUMS))


def is_complete(checkpoint: epath.Path) -> bool:
    """Returns whether maxloom has written the checkpoint to its end. It may have been damaged since."""
    return storage.is_file(str(checkpoint / CHECKSUMS))


def is_foreign(checkpoint: epath.Path) -> bool:
    """Returns whether another program, such as MaxText, wrote the checkpoint. It then has no checksums."""
    return not is_ours(checkpoint) and (checkpoint / "items" / "_METADATA").exists()


def frozen_folder(checkpoint: epath.Path) -> epath.Path | None:
    """Returns the folder with the frozen weights of a verified checkpoint, or None if it holds all its weights."""
    name = json.loads(storage.read(checkpoint / METADATA) or "{}").get("frozen")
    if not name:
        return None
    return (checkpoint.parent.parent if checkpoint.parent.name == ASIDE else checkpoint.parent) / name


def write_checksums(checkpoint: epath.Path, group: HostGroup, version: int = 1) -> None:
    """Reads back every file, and lists it with its size and checksum. That completes the checkpoint."""
    sizes = group.from_first(lambda: {name: info.size for name, info in storage.files(checkpoint).items()})

    def describe(name: str) -> dict[str, Any]:
        storage.sync(checkpoint / name)
        return {"bytes": sizes[name], "xxh3_128": _checksum(checkpoint / name, sizes[name])}

    own_names = group.own_files(sizes)
    own_entries = dict(zip(own_names, storage.each(describe, own_names), strict=True))
    entries = {name: entry for part in group.gather(own_entries) for name, entry in part.items()}
    manifest = {"format": version, "files": entries}
    text = json.dumps(manifest | {"xxh3_128": _checksum_of_manifest(manifest)}, indent=1, sort_keys=True)
    group.from_first(storage.write, checkpoint / CHECKSUMS, text.encode())


def find_damage(checkpoint: epath.Path, group: HostGroup | None = None) -> str | None:
    """Returns what is wrong with the checkpoint, or None if it is intact.

    Storage that does not answer says nothing about the checkpoint, and raises `RunFailure`.
    """
    group = group or HostGroup()
    damage, files = group.from_first(_survey, checkpoint)
    if damage:
        return damage

    def is_altered(name: str) -> bool:
        size, version, checksum = files[name]
        return _remembered_checksum(checkpoint / name, storage.FileInfo(size, version)) != checksum

    own_names = group.own_files({name: size for name, (size, _, _) in files.items()})
    with hosts.together(group.channel) if group.channel else contextlib.nullcontext(), _answering(checkpoint):
        own_altered = list(itertools.compress(own_names, storage.each(is_altered, own_names)))
    altered = [name for names in group.gather(own_altered) for name in names]
    if altered:
        return f"{altered[0]} does not match its checksum"
    return _damage_of_frozen_weights(checkpoint, group)


def _damage_of_frozen_weights(checkpoint: epath.Path, group: HostGroup) -> str | None:
    def find() -> tuple[str, bool]:
        with _answering(checkpoint):
            folder = frozen_folder(checkpoint)
            return (str(folder), is_ours(folder)) if folder else ("", False)

    folder, is_there = group.from_first(find)
    if not folder:
        return None
    if not is_there:
        return f"its frozen weights, {folder}, are missing. Copy that folder from the run's checkpoints folder too"
    damage = find_damage(epath.Path(folder), group)
    return damage and f"in its frozen weights, {folder}, {damage}"


@contextlib.contextmanager
def _answering(checkpoint: epath.Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = storage.reason(error)
        raise RunFailure(f"{checkpoint} cannot be read: {reason}. Nothing was changed; check the storage.") from None


def _survey(checkpoint: epath.Path) -> tuple[str | None, dict[str, tuple[int, Any, str]]]:
    """Returns any damage that the listing shows; and else each file's size, version and expected checksum."""
    with _answering(checkpoint):
        present = storage.files(checkpoint)
        if CHECKSUMS not in present:
            return f"it has no {CHECKSUMS}, as if it were half-written", {}
        content = storage.read(checkpoint / CHECKSUMS)
    try:
        manifest = dict(json.loads(content))
    except (ValueError, TypeError):
        return f"{CHECKSUMS} is damaged", {}
    stored_checksum = manifest.pop("xxh3_128", None)
    if stored_checksum != _checksum_of_manifest(manifest):
        return f"{CHECKSUMS} is damaged", {}
    if manifest["format"] > FORMAT:
        raise Refusal(f"{checkpoint} has format {manifest['format']}, which a newer maxloom wrote. Upgrade maxloom.")

    for name, entry in manifest["files"].items():
        if name not in present:
            return f"{name} is missing", {}
        if present[name].size != entry["bytes"]:
            return f"{name} has {present[name].size} bytes instead of {entry['bytes']}", {}
    return None, {name: (*present[name], entry["xxh3_128"]) for name, entry in manifest["files"].items()}


def _checksum(path: epath.Path, size: int) -> str:
    digest = xxhash.xxh3_128()
    for start in range(0, size, _CHUNK_BYTES):
        digest.update(storage.read_stored_range(str(path), start, min(start + _CHUNK_BYTES, size)))
    return digest.hexdigest()


@functools.lru_cache(maxsize=1 << 14)
def _remembered_checksum(path: epath.Path, version: storage.FileInfo) -> str:
    """Reads each version of a file once, although finding a checkpoint and restoring it both verify it."""
    return _checksum(path, version.size)


def _checksum_of_manifest(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
