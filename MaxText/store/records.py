"""The one reader and writer of the small JSON files that a run keeps beside its checkpoints."""

import json
from typing import Any, ClassVar, Self

import xxhash
from etils import epath
from pydantic import BaseModel, ConfigDict, ValidationError

from MaxText import storage
from MaxText.errors import Refusal

_CHECKSUM = "xxh3_64"
_FORMAT_WITHOUT_CHECKSUM = 1


class Record(BaseModel):
    """A JSON file in a run's folder. A subclass names the file, and its fields are the file's keys.

    The file also has its format's version and a checksum, so that any damage is refused by its true cause.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True, defer_build=True)

    FILE: ClassVar[str]
    FORMAT: ClassVar[int] = 2
    IF_REMOVED: ClassVar[str]  # Completes "Restore it, or remove it, and ...".

    @classmethod
    def read(cls, folder: epath.Path) -> Self | None:
        """Returns the record that a run's folder has, or None if there is no such file."""
        path = folder / cls.FILE
        if not storage.is_file(str(path)):
            return None
        try:
            stored = dict(json.loads(storage.read(path)))
        except (ValueError, TypeError):
            raise cls._damaged(path, "it is not a JSON object") from None

        checksum = stored.pop(_CHECKSUM, None)
        version = stored.get("format")
        if not isinstance(version, int):
            raise cls._damaged(path, "it does not state its format")
        if version > cls.FORMAT:
            raise Refusal(f"{path} has format {version}, which a newer maxloom wrote. Upgrade maxloom.")
        has_checksum = checksum is not None or version != _FORMAT_WITHOUT_CHECKSUM
        if has_checksum and checksum != _checksum(stored):
            raise cls._damaged(path, "it does not match its checksum")

        del stored["format"]
        try:
            return cls.model_validate(cls.upgraded(stored, version))
        except ValidationError as error:
            fault = error.errors()[0]
            raise cls._damaged(path, f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].lower()}") from None

    @classmethod
    def upgraded(cls, stored: dict[str, Any], version: int) -> dict[str, Any]:
        """Returns the keys of a file in today's shape. Override it when a new `FORMAT` changes that shape."""
        return stored

    def write(self, folder: epath.Path) -> None:
        """Replaces the file. A reader sees the old content or the new, even after a crash."""
        content = {"format": self.FORMAT} | self.model_dump(mode="json", by_alias=True)
        storage.write(folder / self.FILE, json.dumps(content | {_CHECKSUM: _checksum(content)}, indent=1).encode())

    @classmethod
    def _damaged(cls, path: epath.Path, cause: str) -> Refusal:
        return Refusal(f"{path} is damaged: {cause}.\nRestore it, or remove it, and {cls.IF_REMOVED}.")


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
