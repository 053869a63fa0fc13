"""When a run saves, and what it resumes. Folder n is written after step n, and holds the state before step n + 1."""

import dataclasses
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from typing import Any

import jax
from etils import epath

from MaxText import console, storage
from MaxText.errors import RunFailure
from MaxText.parallel import hosts
from MaxText.pyconfig.sections.checkpoint import CheckpointKeys
from MaxText.store import checkpoints
from MaxText.store.checkpoints import CheckpointFolder, Contents, Saved

_LOCAL_KEPT = 2  # Hosts finish a save at different moments, and must still have a step in common.
_STEPS_VOTED_AHEAD = 2


@dataclasses.dataclass(eq=False)
class _Tier:
    """A store, how often it is saved to, and the thread that writes to it."""

    store: CheckpointFolder
    period: int
    kept: int  # How many checkpoints to keep. 0: all.
    thread: futures.ThreadPoolExecutor = dataclasses.field(
        default_factory=lambda: futures.ThreadPoolExecutor(1, "save")
    )
    pending: futures.Future[None] | None = None  # The latest write.
    newest: int | None = None  # The last step that is completely saved.

    def wait(self) -> None:
        if self.pending:
            self.pending.result()


class Checkpoints:
    """A run's checkpoints: those in its folder, and with `enable_emergency_checkpoint` those on each host's disk.

    Saves run in the background, so a failed one calls `on_failure` instead of raising. Each takes a future `after`,
    and is not completed before that is done: a checkpoint then never runs ahead of the metrics that were written.

    `chosen` has the keys that the user wrote. A save that only a default asks for exists for a restart alone: step 0
    is then not worth one, and those by the clock replace each other.
    """

    def __init__(
        self,
        folder: epath.Path,
        keys: CheckpointKeys,
        mesh: jax.sharding.Mesh,
        on_failure: Callable[[Exception], None],
        on_event: Callable[..., None],
        eval_intervals: Sequence[int] = (),
        chosen: Collection[str] = (),
        frozen_paths: Collection[str] = (),
    ) -> None:
        self._keys = keys
        self._saves_step_0 = "checkpoint_period" in chosen
        self._keeps_timed_saves = "checkpoint_period_seconds" in chosen
        self._frozen_paths = frozen_paths
        self._eval_intervals = eval_intervals
        self._last_save_time = time.monotonic()
        self._last_save_step: int | None = None
        self._timed_step: int | None = None
        self._on_failure = on_failure
        self._on_event = on_event
        self._main = _Tier(CheckpointFolder(folder, keys), keys.checkpoint_period, keys.max_num_checkpoints_to_keep)
        self._local: _Tier | None = None
        if keys.enable_emergency_checkpoint:
            own = storage.locate(keys.local_checkpoint_directory) / folder.parent.name / f"host_{jax.process_index()}"
            self._local = _Tier(CheckpointFolder(own, keys, local=True), keys.local_checkpoint_period, _LOCAL_KEPT)
        self._tiers = [self._main, self._local] if self._local else [self._main]
        # A host's local checkpoint has only the shards that the host held, so it fits one layout only.
        self._layout = [list(mesh.axis_sizes), [device.process_index for device in mesh.devices.flat]]

    @property
    def newest(self) -> int | None:
        """The last step that is completely saved in the run's folder."""
        return self._main.newest

    def candidates(self) -> list[Saved]:
        """Returns what the run can resume from, best first.

        That is the newest intact checkpoint in the run's folder, preceded by a later local one if every host has that.
        """
        saved = self._main.store.open_newest()
        if saved is None:
            return []
        self._main.newest = saved.step
        local = self._newest_local(self._local.store, saved) if self._local else None
        return [local, saved] if local else [saved]

    def is_due(self, step: int) -> bool:
        """Returns whether any store is to be saved to after this step."""
        return self._is_due_in_folder(step) or (self._local is not None and step % self._local.period == 0)

    def time_is_up(self) -> bool:
        """Returns whether `checkpoint_period_seconds` have passed on this host since the last save began."""
        return 0 < self._keys.checkpoint_period_seconds <= time.monotonic() - self._last_save_time

    def make_due(self, step: int) -> None:
        """Has a step saved in the run's folder, since the time is up. Votes from before the last save do not count."""
        if self._last_save_step is None or step > self._last_save_step + _STEPS_VOTED_AHEAD:
            self._timed_step = step
            self._last_save_step = step

    def save(self, step: int, due: int, contents: Contents, after: futures.Future[Any]) -> None:
        """Starts the save that has been due since step `due`. Returns once the arrays are on the host."""
        # A local checkpoint is resumed only beside one in the run's folder, so the first goes there.
        is_first_save = self.newest is None and not self._main.pending
        is_due_in_folder = any(map(self._is_due_in_folder, range(due, step + 1)))
        if not self._keeps_timed_saves and is_due_in_folder and not any(map(self._is_periodic, range(due, step + 1))):
            contents = contents.as_temporary()
        tier = self._main if is_first_save or is_due_in_folder else self._local or self._main
        self._start(tier, step, tier.store.folder / str(step), contents, after)

    def save_last(self, step: int, contents: Contents, after: futures.Future[Any]) -> None:
        """Saves the step in the run's folder unless it is there. Returns when that has succeeded or failed."""
        self.wait()
        if self.newest != step:
            self._start(self._main, step, self._main.store.folder / str(step), contents, after)
            self.wait()

    def save_aside(self, step: int, contents: Contents, after: futures.Future[Any]) -> epath.Path | None:
        """Saves a diverged state where no restart resumes it. Returns the folder, or None if saving failed."""
        self.wait()
        store = self._main.store
        target = epath.Path(hosts.from_first(lambda: str(store.free_path_aside(f"{step}-diverged"))))
        # A tier of its own, so that this save counts as no newest step and removes no older one.
        tier = _Tier(store, period=1, kept=0, thread=self._main.thread)
        self._start(tier, step, target, contents, after)
        tier.wait()
        return target if target.exists() else None

    def wait(self) -> None:
        """Returns when no save is under way."""
        for tier in self._tiers:
            tier.wait()

    def close(self, wait: bool = True) -> None:
        """Without `wait`, it returns although a save is under way: one that a dead host has part in never ends."""
        for tier in self._tiers:
            tier.thread.shutdown(wait)

    def _is_due_in_folder(self, step: int) -> bool:
        return self._is_periodic(step) or step == self._timed_step

    def _is_periodic(self, step: int) -> bool:
        """An evaluation comes one step before a checkpoint of the same period, so that state is saved as well."""
        period = self._main.period
        is_evaluated = any((step + 1) % interval == 0 for interval in self._eval_intervals)
        is_multiple = step % period == 0 and (step > 0 or self._saves_step_0)
        return is_multiple or (is_evaluated and (step + 1) % period == 0)

    def _start(
        self, tier: _Tier, step: int, target: epath.Path, contents: Contents, after: futures.Future[Any]
    ) -> None:
        """Hands a save to the tier's thread, and returns once the arrays are on the host or the save has failed."""
        copied = threading.Event()

        def on_copied() -> None:
            copied.set()
            futures.wait([after])

        tier.wait()
        if tier is self._main:
            self._last_save_time = time.monotonic()
            self._last_save_step = step
        if tier.store.local:
            contents = contents._replace(metadata=contents.metadata | {"layout": self._layout})
        elif self._frozen_paths:
            tree, stored_once = checkpoints.split_frozen(contents.tree, self._frozen_paths)
            contents = contents._replace(tree=tree, frozen=stored_once)
        tier.pending = tier.thread.submit(self._write, tier, step, target, contents, on_copied)
        tier.pending.add_done_callback(lambda _: copied.set())
        copied.wait()
        if not self._keys.async_checkpointing:
            tier.wait()

    def _write(
        self, tier: _Tier, step: int, target: epath.Path, contents: Contents, on_copied: Callable[[], None]
    ) -> None:
        started = time.perf_counter()
        try:
            tier.store.write(target, contents, on_copied)
        except Exception as error:  # Storage clients share no base class.
            self._report_failure(f"{target} could not be written", error, step, target)
            return
        tier.newest = step
        try:
            self._on_event("checkpoint_saved", step=step, folder=str(target), seconds=time.perf_counter() - started)
            if tier in self._tiers:
                tier.store.prune(tier.kept, step)
        except Exception as error:
            self._report_failure(f"A checkpoint older than {target} could not be removed", error, step, target)

    def _report_failure(self, what: str, error: Exception, step: int, target: epath.Path) -> None:
        reason = storage.reason(error)
        self._on_event("checkpoint_failed", step=step, folder=str(target), reason=reason)
        safe = "Nothing was saved before it." if self.newest is None else f"Checkpoint {self.newest} is intact."
        advice = "Free some space or repair the storage, and run the same command again."
        self._on_failure(RunFailure(f"{what}: {reason}\n{safe} {advice}"))

    def _newest_local(self, store: CheckpointFolder, main: Saved) -> Saved | None:
        """Returns the newest local checkpoint of this run that is later than `main`, and that every host can use."""
        with hosts.together():
            store.clear_leftovers()
            opened = [store.open(step) for step in store.steps() if step > main.step]
            later = [saved for saved in opened if saved and saved.metadata["run_id"] == main.metadata["run_id"]]
        usable = {saved.step: saved for saved in later if saved.metadata["layout"] == self._layout}
        common_steps = set(usable).intersection(*hosts.gather(list(usable)))
        if common_steps:
            return usable[max(common_steps)]
        if later:
            why = "another host lacks it" if usable else "the mesh has changed"
            console.warn(f"The local checkpoint {later[-1].items.parent} cannot be used, since {why}.")
        return None
