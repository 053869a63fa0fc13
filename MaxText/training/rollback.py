"""Goes back to a checkpoint from before a divergence, and passes over the batches around it.

There is one rule: a checkpoint that was trained on a batch which is now to be skipped is set aside. So a rollback only
has to note its batches, a kill at any moment loses nothing, and `skip_batches` needs no other path.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash
from pydantic import BaseModel

from MaxText import console, storage
from MaxText.errors import Divergence, Setback
from MaxText.parallel import hosts
from MaxText.pyconfig import Config
from MaxText.store import trees
from MaxText.store.checkpoints import CheckpointFolder, Saved, metadata_of
from MaxText.store.manager import Checkpoints
from MaxText.store.run_store import Record, RunStore
from MaxText.telemetry.files import METRICS
from MaxText.training.skips import Skips

_STEPS_BEFORE = 2  # A bad update shows only in the loss of a later step.


class _Skipped(BaseModel):
    """The batches that one rollback has passed over."""

    first_step: int
    last_step: int
    reason: str


class _RolledBack(Record):
    """A run's rollbacks, and a digest of the keys that it had at the last one."""

    FILE = "rollbacks.json"
    IF_REMOVED = "the run counts its rollbacks from 0"

    settings: str
    rollbacks: list[_Skipped]


class Rollbacks:
    """What one attempt knows of the run's rollbacks. All hosts make the same calls, and the first keeps the files."""

    def __init__(self, folder: RunStore, config: Config) -> None:
        self._folder = folder
        self._config = config
        keys = config.flat("optimizer", "model", "batch", "data")
        self._settings = xxhash.xxh3_64_hexdigest(json.dumps(keys, sort_keys=True).encode())
        so_far, in_checkpoint = hosts.from_first(self._read)
        self._so_far = [_Skipped(**fields) for fields in so_far]
        recorded = [(each.first_step, each.last_step) for each in self._so_far]
        self.skips = Skips.of([*config.recovery.skip_batches, *recorded, *in_checkpoint])

    @property
    def are_left(self) -> bool:
        return self._config.checkpoint.enable_checkpointing and len(self._so_far) < self._config.recovery.max_rollbacks

    def check_are_reached(self, steps: int) -> None:
        """Warns of a range that lies after the run's end."""
        for first, last in self.skips.ranges:
            if first >= steps:
                console.warn_once(f"skip_batches has [{first}, {last}], but the run ends after {steps} steps.")

    def candidates(self, checkpoints: Checkpoints | None) -> list[Saved]:
        """Sets aside the checkpoints that are not usable. Returns what the run can resume from, best first."""
        if checkpoints is None:
            return []
        if self.skips.ranges:
            hosts.from_first(self._set_aside)
        found = checkpoints.candidates()
        return [local for local in found[:-1] if self._is_usable(local.step, local.metadata)] + found[-1:]

    @contextlib.contextmanager
    def recording(self, checkpoints: Checkpoints | None) -> Iterator[None]:
        """Records the batches of a `Setback`, which the next attempt then skips."""
        try:
            yield
        except Setback as setback:
            if checkpoints:
                checkpoints.wait()
            self._add(setback)
            raise

    def _is_usable(self, step: int, metadata: Mapping[str, Any]) -> bool:
        """Returns whether the checkpoint of this step was trained without the batches that are to be skipped."""
        return _skipped_in(metadata).until(step) == self.skips.until(step)

    def _add(self, setback: Setback) -> None:
        saved = hosts.from_first(trees.saved_steps, self._folder.checkpoints)
        first = max(setback.first_step - _STEPS_BEFORE, 0)
        if saved and saved[0] >= first and self._config.checkpoint.max_num_checkpoints_to_keep:
            # Earlier checkpoints may have been removed, and training from step 0 again would cost the whole run.
            if saved[0] >= setback.first_step:
                advice = "Lower learning_rate, or check the data at those steps."
                raise Divergence(f"{setback}\nNo checkpoint from before that is kept, so it cannot roll back. {advice}")
            first = saved[0] + 1

        rollbacks = [*self._so_far, _Skipped(first_step=first, last_step=setback.last_step, reason=str(setback))]
        hosts.from_first(self._folder.write, _RolledBack(settings=self._settings, rollbacks=rollbacks))
        if hosts.is_first():
            console.warn(
                f"{setback} Rollback {len(rollbacks)} of {self._config.recovery.max_rollbacks} goes back, and skips "
                f"the batches of steps {first} to {setback.last_step}."
            )

    def _read(self) -> tuple[list[dict[str, Any]], tuple[tuple[int, int], ...]]:
        """Returns the rollbacks so far, and the steps that the newest checkpoint has skipped."""
        if not self._config.checkpoint.enable_checkpointing:
            return [], ()
        record = self._folder.read(_RolledBack)
        saved = trees.saved_steps(self._folder.checkpoints)
        if record is None or (not saved and record.settings != self._settings):  # That was another run of this name.
            so_far = []
        else:
            so_far = [each.model_dump() for each in record.rollbacks]
        if not saved:
            return so_far, ()
        return so_far, _skipped_in(self._folder.newest_metadata()).until(saved[-1]).ranges

    def _set_aside(self) -> None:
        checkpoints = CheckpointFolder(self._folder.checkpoints, self._config.checkpoint)
        has_kept_metrics = False
        for step in reversed(trees.saved_steps(checkpoints.folder)):
            checkpoint = checkpoints.folder / str(step)
            metadata = {}
            with contextlib.suppress(ValueError):
                metadata = metadata_of(checkpoint)
            if "run_id" not in metadata:  # It is damaged or not ours, which the resume deals with.
                continue
            if self._is_usable(step, metadata):
                return
            if not has_kept_metrics:
                copy = checkpoints.free_path_aside(f"{step}-metrics") / METRICS
                storage.write(copy, storage.read(self._folder.path / METRICS))
                has_kept_metrics = True
            aside = checkpoints.free_path_aside(f"{step}-rolled-back")
            storage.move(checkpoint, aside)
            console.say(f"{checkpoint} was trained on batches that are now skipped. It was set aside as {aside}.")


def _skipped_in(metadata: Mapping[str, Any]) -> Skips:
    return Skips.of(metadata.get("keys", {}).get("skip_batches", ()))
