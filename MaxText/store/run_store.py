"""The layout of a run's folder."""

import contextlib
import dataclasses
from typing import Any

import yaml
from etils import epath

from MaxText import console, storage
from MaxText.errors import Refusal, with_true_exit_code
from MaxText.pyconfig import Config, Request, Trait, keys_with, load
from MaxText.pyconfig.config import is_key
from MaxText.pyconfig.files import parse_yaml
from MaxText.pyconfig.sections.run import RunKeys
from MaxText.store import integrity, migrate, trees
from MaxText.store.checkpoints import check_path, metadata_of

# Keys from all over the file, so that one which was cut short lacks some.
_IN_EVERY_CONFIG = {"run_name", "vocab_size", "num_experts", "use_dpo", "tokenizer_path", "serve_port", "batches_file"}
_OF_LENGTH = {"steps", "max_train_tokens", "learning_rate_schedule_steps"}


@dataclasses.dataclass(frozen=True)
class RunStore:
    """`<base_output_directory>/<run_name>`, on a disk or in a bucket."""

    path: epath.Path

    @classmethod
    def named(cls, keys: RunKeys) -> "RunStore":
        if not keys.run_name:
            raise Refusal("run_name is empty. Add run_name=NAME; it names the folder that the run is kept in.")
        return cls(storage.locate(keys.base_output_directory) / keys.run_name)

    @classmethod
    def holding(cls, path: str) -> "RunStore | None":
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
        """Returns the keys of the latest start, as they hold for step 0."""
        keys = self.readable_keys()
        is_whole = keys.keys() >= _IN_EVERY_CONFIG
        if is_whole and all(map(is_key, keys)):
            return migrate.completed(keys)
        # A name that is no key is a plug-in's, or else has been changed, and then the true one is missing.
        own = self.metadata_at(str(self.path)).get("keys", {})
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

    def keys_at(self, path: str) -> dict[str, Any]:
        """Returns the keys of the checkpoint that a path names. A later phase or resume may have had others."""
        return self.metadata_at(path).get("keys") or self.saved_keys()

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


def as_resumed(request: Request) -> Request:
    """Returns the request, with the keys that its run keeps from its first start if it has checkpoints."""
    config = load(request)
    if not config.run.run_name:
        return request
    run = RunStore.named(config.run)
    if config.checkpoint.enable_checkpointing:
        check_path(run.checkpoints)
    with with_true_exit_code():
        if not trees.has_steps(run.checkpoints) or not run.metadata_at(str(run.path)).get("keys"):
            return request
        stored = run.saved_keys()
    return dataclasses.replace(request, kept=migrate.kept_on_resume(stored) | _left_out(config, stored))


def _left_out(config: Config, stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the stored keys that shape the updates, and that a restart does not name.

    Their defaults would make it another run. A guarded key is refused instead, and `auto_config` chooses anew.
    """
    if config.planning.auto_config:
        return {}
    names = {"init_weights_seed", "enable_dropout", *config.flat("optimizer"), *_OF_LENGTH}
    if config.preference.use_dpo:
        names.update(config.flat("preference"))
    if config.given & _OF_LENGTH:  # Any one of them replaces the others.
        names -= _OF_LENGTH
    names -= config.given | keys_with(Trait.GUARDED) | {"learning_rate_ramp"}  # The checkpoint itself has its ramp.
    return {key: stored[key] for key in names & stored.keys()}
