"""The layout of a run's folder."""

import contextlib
import dataclasses
from typing import Any

import yaml
from etils import epath

from MaxText import storage
from MaxText.checkpoint import integrity, trees
from MaxText.checkpoint.store import metadata_of
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.pyconfig.files import parse_yaml
from MaxText.pyconfig.phases import VARYING_KEYS
from MaxText.pyconfig.sections.run import RunKeys


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """`<base_output_directory>/<run_name>`, on a disk or in a bucket."""

    path: epath.Path

    @classmethod
    def named(cls, keys: RunKeys) -> "RunFolder":
        if not keys.run_name:
            raise Refusal("run_name is empty. Add run_name=NAME; it names the folder that the run is kept in.")
        return cls(storage.locate(keys.base_output_directory) / keys.run_name)

    @classmethod
    def holding(cls, path: str) -> "RunFolder | None":
        """Returns the run that a path is, or is a checkpoint of. None if there is no such run."""
        if storage.is_remote(path) and not path.startswith("gs://"):  # Such as a model on a hub.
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

    @property
    def origin(self) -> epath.Path:
        return self.path / "origin.json"

    def saved_keys(self) -> dict[str, Any]:
        return parse_yaml(self.config.read_text(), str(self.config))

    def keys_at(self, path: str) -> dict[str, Any]:
        """Returns the keys as they were for the checkpoint that a path names. `saved_keys` has those of step 0."""
        own = self.metadata_at(path).get("keys", {})
        return self.saved_keys() | {key: own[key] for key in VARYING_KEYS & own.keys()}

    def metadata_at(self, path: str) -> dict[str, Any]:
        """Returns what a checkpoint says of the run; for the whole run, the newest. Nothing is verified yet."""
        folder = storage.locate(path)
        candidates = [folder.parent if folder.name == "items" else folder]
        if folder in (self.path, self.checkpoints):
            candidates = [self.checkpoints / str(step) for step in reversed(trees.saved_steps(self.checkpoints))]
        for checkpoint in filter(integrity.is_complete, candidates):
            with contextlib.suppress(ValueError):  # The damage is reported when the checkpoint is read.
                return metadata_of(checkpoint)
        return {}

    def write_config(self, config: Config) -> None:
        text = yaml.safe_dump(config.flat(), sort_keys=False, default_flow_style=None)
        storage.write(self.config, text.encode())
