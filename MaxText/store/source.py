"""What lies at a path that names weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from etils import epath

from MaxText import console, storage, tokenizer
from MaxText.errors import MaxloomError, Refusal, RunFailure
from MaxText.interop import hf_files
from MaxText.parallel import hosts
from MaxText.pyconfig import Config
from MaxText.store import integrity, trees
from MaxText.store.checkpoints import metadata_of
from MaxText.store.run_store import RunStore
from MaxText.tokenizer import Tokenizer

Result = TypeVar("Result")
_MOST_READS = 4


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A Hugging Face model or adapter, a run or one of its checkpoints, or a checkpoint of ours without its run.

    At most one of the three is set. None is for an empty path, or for another program's checkpoint.
    """

    path: str
    hf: hf_files.Source | None = None
    run: RunStore | None = None
    lone_checkpoint: epath.Path | None = None

    @classmethod
    def at(cls, path: str, token: str = "") -> "ModelSource":
        if not path:
            return cls(path)
        if hf := hf_files.find(path, token):
            return cls(path, hf=hf)
        if run := RunStore.holding(path):
            return cls(path, run=run)
        return cls(path, lone_checkpoint=_newest_checkpoint(path))

    @classmethod
    def of(cls, config: Config) -> "ModelSource":
        """Returns the weights that the keys name."""
        keys = config.checkpoint
        return cls.at(keys.load_parameters_path or keys.load_full_state_path, config.data.hf_access_token)

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """What a checkpoint of ours says of its run."""
        if self.run:
            return self.run.metadata_at(self.path)
        if self.lone_checkpoint is None:
            return {}
        try:
            return metadata_of(self.lone_checkpoint)
        except ValueError:
            raise Refusal(f"{self.lone_checkpoint / integrity.METADATA} is damaged. Copy it again.") from None

    @functools.cached_property
    def keys(self) -> dict[str, Any]:
        """The keys that a checkpoint of ours was saved with. Empty for any other source."""
        if own := self.metadata.get("keys") or self.metadata.get("keys_of_parameters"):
            return own
        return self.run.saved_keys() if self.run else {}

    @property
    def home(self) -> RunStore | None:
        """The folder with the tokenizer and the origin. A checkpoint has its own copies, under a run's names."""
        return RunStore(self.lone_checkpoint) if self.lone_checkpoint else self.run

    @property
    def has_kept_tokenizer(self) -> bool:
        return self.home is not None and self.home.tokenizer.exists()

    def kept_tokenizer(self) -> Tokenizer | None:
        return tokenizer.load_saved(self.home.tokenizer) if self.home else None


def despite_pruning(path: str, read: Callable[[], Result]) -> Result:
    """Returns `read()`. A run that is still training may remove the checkpoint meanwhile; then the newest is read."""
    run = RunStore.holding(path)
    if run is None or storage.locate(path) not in (run.path, run.checkpoints):
        return read()
    for _ in range(_MOST_READS):
        steps = set(hosts.from_first(trees.saved_steps, run.checkpoints))
        try:
            return read()
        except (MaxloomError, OSError):
            if steps <= set(hosts.from_first(trees.saved_steps, run.checkpoints)):
                raise
        console.say(f"note: {path} has removed a checkpoint meanwhile, so its newest one is read.")
    raise RunFailure(f"{path} removes its checkpoints faster than they can be read. Raise max_num_checkpoints_to_keep.")


def _newest_checkpoint(path: str) -> epath.Path | None:
    if storage.is_remote(path) and not path.startswith("gs://"):
        return None
    folder = storage.locate(path)
    candidates = [folder.parent if folder.name == "items" else folder]
    for parent in (folder / "checkpoints", folder):
        candidates += [parent / str(step) for step in reversed(trees.saved_steps(parent))]
    return next(filter(integrity.is_complete, candidates), None)
