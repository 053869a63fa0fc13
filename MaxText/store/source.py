"""What lies at a path that names weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from etils import epath

from MaxText import console, storage, tokenizer
from MaxText.errors import MaxloomError, Refusal, RunFailure
from MaxText.interop import hf_config, hf_files, hf_weights
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.parallel import hosts
from MaxText.pyconfig import Config
from MaxText.store import integrity, orbax_weights, trees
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
    def at(cls, path: str, config: Config) -> "ModelSource":
        """Returns what lies at a path. A command looks at each path once."""
        return config.once(_resolve, path, config.data.hf_access_token)

    @classmethod
    def of(cls, config: Config) -> "ModelSource":
        """Returns the weights that the keys name."""
        return cls.at(config.checkpoint.weights_path, config)

    @property
    def is_whole_run(self) -> bool:
        """Whether the path names a run, and so stands for whichever checkpoint is its newest."""
        return self.run is not None and storage.locate(self.path) in (self.run.path, self.run.checkpoints)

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

    @functools.cached_property
    def kept_tokenizer(self) -> Tokenizer | None:
        return tokenizer.load_saved(self.home.tokenizer) if self.home else None

    @property
    def next_step(self) -> int:
        """The step that follows the checkpoint, by the name of its folder. 0 if the path names none."""
        if not self.path:
            return 0
        folder = storage.locate(self.path)
        checkpoints = (
            storage.children(self.run.checkpoints) if self.run and self.is_whole_run else [folder, folder.parent]
        )
        return max((int(each.name) + 1 for each in checkpoints if each.name.isdecimal()), default=0)

    @property
    def vocab_size(self) -> int | None:
        """The size of the weights' vocabulary. None for another program's checkpoint, whose padding is unknown."""
        if self.hf:
            return hf_config.read(self.hf.config).keys["vocab_size"]
        return self.keys.get("vocab_size")

    def read_weights(self, model: Transformer, use_ema: bool = False) -> Tree:
        """Reads the weights, or their moving average, onto the model's devices."""
        if self.hf:
            return hf_weights.load_params(self.hf, model)
        return despite_pruning(self, lambda: orbax_weights.load_params(self.path, model, use_ema))


def _resolve(path: str, token: str) -> ModelSource:
    if not path:
        return ModelSource(path)
    if hf := hf_files.find(path, token):
        return ModelSource(path, hf=hf)
    if run := RunStore.holding(path):
        return ModelSource(path, run=run)
    return ModelSource(path, lone_checkpoint=_newest_checkpoint(path))


def despite_pruning(source: ModelSource, read: Callable[[], Result]) -> Result:
    """Returns `read()`. A run that is still training may remove the checkpoint meanwhile; then the newest is read."""
    run = source.run
    path = source.path
    if run is None or not source.is_whole_run:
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
    if storage.is_remote(path) and not storage.is_bucket(path):
        return None
    folder = storage.locate(path)
    candidates = [folder.parent if folder.name == "items" else folder]
    for parent in (folder / "checkpoints", folder):
        candidates += [parent / str(step) for step in reversed(trees.saved_steps(parent))]
    return next(filter(integrity.is_complete, candidates), None)
