"""A run's folder: where everything lies in it, its keys, and its records."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self, TypeVar

import xxhash
import yaml
from etils import epath
from pydantic import BaseModel, ConfigDict, ValidationError

from MaxText import console, storage
from MaxText.errors import MaxloomError, Refusal
from MaxText.pyconfig import Config
from MaxText.pyconfig.config import is_key
from MaxText.pyconfig.files import parse_yaml
from MaxText.pyconfig.sections.run import RunKeys
from MaxText.store import integrity, migrate, trees
from MaxText.store.checkpoints import metadata_of
from MaxText.telemetry.files import EVENTS, read_records

# Keys from all over the file, so that one which was cut short lacks some.
_IN_EVERY_CONFIG = {"run_name", "vocab_size", "num_experts", "use_dpo", "tokenizer_path", "serve_port", "batches_file"}
RESULTS = "results.csv"  # A sweep's table, in the folder above its runs.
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


AnyRecord = TypeVar("AnyRecord", bound=Record)


@dataclasses.dataclass(frozen=True)
class RunStore:
    """`<base_output_directory>/<run_name>`, on a disk or in a bucket."""

    path: epath.Path

    @classmethod
    def named(cls, keys: RunKeys) -> "RunStore":
        return cls(storage.as_named(cls.path_of(keys)))

    @staticmethod
    def path_of(keys: RunKeys) -> epath.Path:
        """Returns the run's folder without asking S3, which only the job may be able to reach."""
        if not keys.run_name:
            raise Refusal("run_name is empty. Add run_name=NAME; it names the folder that the run is kept in.")
        base = keys.base_output_directory
        return (epath.Path(base) if storage.is_s3(base) else storage.locate(base)) / keys.run_name

    @classmethod
    def resumed(cls, keys: RunKeys) -> "RunStore | None":
        """Returns the run that these keys would resume. None if they name none, or it has no checkpoint yet."""
        if not keys.run_name:
            return None
        run = cls.named(keys)
        return run if run.has_checkpoints() else None

    @classmethod
    def holding(cls, path: str) -> "RunStore | None":
        """Returns the run that a path is, or is a checkpoint of. None if there is no such run."""
        if storage.is_remote(path) and not storage.is_bucket(path):  # Such as a model on a hub.
            return None
        folder = storage.locate(path)
        for candidate in (folder, folder.parent, folder.parent.parent, folder.parent.parent.parent):
            run = cls(candidate)
            belongs = folder == run.path or folder.is_relative_to(run.checkpoints)
            if belongs and run.config.exists():
                return run
        return None

    @property
    def checkpoints(self) -> epath.Path:
        return self.path / "checkpoints"

    @property
    def config(self) -> epath.Path:
        return self.path / "config.yml"

    @property
    def tokenizer(self) -> epath.Path:
        return self.path / "tokenizer"

    def has_checkpoints(self) -> bool:
        return trees.has_steps(self.checkpoints)

    def read(self, kind: type[AnyRecord]) -> AnyRecord | None:
        """Returns the run's record of this kind, or None if it has none."""
        return kind.read(self.path)

    def write(self, record: Record) -> None:
        record.write(self.path)

    def saved_keys(self) -> dict[str, Any]:
        """Returns the keys of the latest start, as they hold for step 0."""
        keys = self.readable_keys()
        is_whole = keys.keys() >= _IN_EVERY_CONFIG
        if is_whole and all(map(is_key, keys)):
            return migrate.completed(keys)
        # A name that is no key is a plug-in's, or else has been changed, and then the true one is missing.
        own = self.newest_metadata().get("keys", {})
        is_changed = any(not is_key(key) and key not in own for key in keys) and own.keys() - keys.keys()
        if is_whole and not is_changed:
            return migrate.completed(keys)
        if own:
            console.warn_once(f"{self.config} is damaged, so the keys of the newest checkpoint are used.")
            return own
        raise Refusal(f"{self.config} is damaged. Restore it, or write it anew by running the command that made it.")

    def readable_keys(self) -> dict[str, Any]:
        """Returns whatever keys config.yml has, which may be few or none if it is damaged."""
        with contextlib.suppress(Refusal):
            if isinstance(keys := parse_yaml(storage.read(self.config), str(self.config)), dict):
                return keys
        return {}

    def newest_metadata(self) -> dict[str, Any]:
        """Returns what the newest checkpoint says of the run. It is empty if there is none."""
        return self.metadata_at(str(self.path))

    def metadata_at(self, path: str) -> dict[str, Any]:
        """Returns what a checkpoint says of the run; for the whole run, the newest. Nothing is verified yet."""
        folder = storage.locate(path)
        candidates = [folder.parent if folder.name == "items" else folder]
        if folder in (self.path, self.checkpoints):
            numbered = [child for child in storage.children(self.checkpoints) if child.name.isdecimal()]
            candidates = sorted(numbered, key=lambda child: -int(child.name))
        for checkpoint in filter(integrity.is_complete, candidates):
            with contextlib.suppress(ValueError):  # The damage is reported when the checkpoint is read.
                return metadata_of(checkpoint)
        return {}

    def write_config(self, config: Config) -> None:
        text = yaml.safe_dump(config.flat(), sort_keys=False, default_flow_style=None)
        storage.write(self.config, text.encode())

    def check_is_no_sweep(self) -> None:
        """Refuses to begin a run in a sweep's folder, since the sweep could then not go on."""
        table = self.path / RESULTS
        if storage.is_file(str(table)) and not self.config.exists() and b"seed,run,status," in storage.read(table):
            raise Refusal(f"{self.path} holds a sweep, and a run needs a folder of its own. Choose another run_name.")

    def check_none_was_saved(self, before: float = math.inf) -> None:
        """Refuses to start a run anew whose checkpoints are gone, since that would overwrite what is left of it.

        Only those `before` a step count, since a rollback sets the later ones aside.
        """
        saves = [event for event in read_records(self.path / EVENTS) if event["event"] == "checkpoint_saved"]
        steps = [event["step"] for event in saves if event["folder"].endswith(f"checkpoints/{event['step']}")]
        steps = [step for step in steps if step < before]
        if steps:
            raise Refusal(
                f"This run has saved step {steps[-1]}, but {self.checkpoints} has no checkpoint now.\n"
                f"Restore one. To start again, choose a new run_name, or remove {self.path}."
            )

    @contextlib.contextmanager
    def refusing_bad_storage(self) -> Iterator[None]:
        try:
            yield
        except MaxloomError:
            raise
        except Exception as error:  # Storage clients share no base class.
            reason = storage.reason(error)
            raise Refusal(f"{self.path} cannot be written: {reason}. Check base_output_directory.") from None
