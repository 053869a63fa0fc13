"""When a run saves, and what it resumes. Folder n is written after step n, and holds the state before step n + 1."""

import dataclasses
import functools
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
from etils import epath

from MaxText import console, storage
from MaxText.checkpoint.store import Contents, Saved, Store
from MaxText.errors import RunFailure
from MaxText.parallel import hosts
from MaxText.pyconfig.sections.checkpoint import CheckpointKeys

_LOCAL_KEPT = 2  # Hosts finish a save at different moments, and must still have a step in common.


@dataclasses.dataclass
class _Lane:
    """A store, and the thread that writes to it."""

    store: Store
    period: int
    kept: int
    thread: futures.ThreadPoolExecutor = dataclasses.field(
        default_factory=lambda: futures.ThreadPoolExecutor(1, "save")
    )
    pending: futures.Future[None] | None = None
    newest: int | None = None  # The last step that is complete.

    def wait(self) -> None:
        if self.pending:
            self.pending.result()


class Checkpoints:
    def __init__(
        self,
        folder: epath.Path,
        keys: CheckpointKeys,
        mesh: jax.sharding.Mesh,
        on_failure: Callable[[Exception], None],
        on_event: Callable[..., None],
    ) -> None:
        """Saves fail in the background, so they call `on_failure` instead of raising."""
        self._keys, self._on_failure, self._on_event = keys, on_failure, on_event
        self._main = _Lane(Store(folder, keys), keys.checkpoint_period, keys.max_num_checkpoints_to_keep)
        self._lanes = [self._main]
        if keys.enable_emergency_checkpoint:
            own = storage.locate(keys.local_checkpoint_directory) / folder.parent.name / f"host_{jax.process_index()}"
            self._lanes.append(_Lane(Store(own, keys, local=True), keys.local_checkpoint_period, _LOCAL_KEPT))
        # A host's local checkpoint has only the shards that the host held.
        self._layout = [list(mesh.axis_sizes), [device.process_index for device in mesh.devices.flat]]

    @property
    def newest(self) -> int | None:
        return self._main.newest

    def candidates(self) -> list[Saved]:
        """The newest sound checkpoint, if any, preceded by a later local one where every host has that."""
        store = self._main.store
        store.clear_leftovers()
        steps = store.steps()
        found = next(filter(None, map(store.open, reversed(steps))), None)
        if not found:
            if steps and hosts.is_first():
                console.warn(f"No checkpoint in {store.folder} is sound, so the run starts from its beginning.")
            return []
        self._main.newest = found.step
        return [*(local for lane in self._lanes[1:] if (local := self._newest_local(lane.store, found))), found]

    def is_due(self, step: int) -> bool:
        return any(step % lane.period == 0 for lane in self._lanes)

    def save(self, step: int, due: int, contents: Contents, after: futures.Future[Any]) -> None:
        """Saves what has been due since step `due`. Returns once the arrays are on the host; commits only `after`."""
        first = self.newest is None and not self._main.pending  # Local ones count only after the run's first.
        lane = self._main if first or step - step % self._main.period >= due else self._lanes[-1]
        self._start(lane, step, lane.store.folder / str(step), contents, after)

    def save_last(self, step: int, contents: Contents, after: futures.Future[Any]) -> None:
        """Returns when the step is saved, or has failed to be."""
        self.wait()
        if self.newest != step:
            self._start(self._main, step, self._main.store.folder / str(step), contents, after)
            self.wait()

    def save_aside(self, step: int, contents: Contents, after: futures.Future[Any]) -> epath.Path | None:
        """Keeps a doubtful state where no restart resumes it. None if that failed."""
        self.wait()
        target = epath.Path(hosts.from_first(lambda: str(self._main.store.place_aside(f"{step}-diverged"))))
        self._start(_Lane(self._main.store, 1, 0, self._main.thread), step, target, contents, after, wait=True)
        return target if target.exists() else None

    def wait(self) -> None:
        for lane in self._lanes:
            lane.wait()

    def close(self) -> None:
        for lane in self._lanes:
            lane.thread.shutdown()

    def _start(
        self,
        lane: _Lane,
        step: int,
        target: epath.Path,
        contents: Contents,
        after: futures.Future[Any],
        wait: bool = False,
    ) -> None:
        on_host = threading.Event()

        def release() -> None:
            on_host.set()
            futures.wait([after])

        lane.wait()
        if lane.store.local:
            contents = contents._replace(metadata=contents.metadata | {"layout": self._layout})
        lane.pending = lane.thread.submit(self._write, lane, step, target, contents, release)
        lane.pending.add_done_callback(lambda _: on_host.set())
        on_host.wait()
        if wait or not self._keys.async_checkpointing:
            lane.wait()

    def _write(
        self, lane: _Lane, step: int, target: epath.Path, contents: Contents, release: Callable[[], None]
    ) -> None:
        started, event = time.perf_counter(), functools.partial(self._on_event, step=step, folder=str(target))
        doing = f"{target} could not be written"
        try:
            lane.store.write(target, contents, release)
            lane.newest, doing = step, f"A checkpoint older than {target} could not be removed"
            event("checkpoint_saved", seconds=time.perf_counter() - started)
            if lane.kept:
                lane.store.keep_newest(lane.kept, step)
        except Exception as error:
            safe = "Nothing was saved before it." if self.newest is None else f"Checkpoint {self.newest} is intact."
            event("checkpoint_failed", reason=storage.reason(error))
            advice = "Free some space or repair the storage, and run the same command again."
            self._on_failure(RunFailure(f"{doing}: {storage.reason(error)}\n{safe} {advice}"))

    def _newest_local(self, store: Store, stored: Saved) -> Saved | None:
        with hosts.together():
            store.clear_leftovers()
            sound = filter(None, (store.open(step) for step in store.steps() if step > stored.step))
            later = [saved for saved in sound if saved.metadata["run_id"] == stored.metadata["run_id"]]
        own = {saved.step: saved for saved in later if saved.metadata["layout"] == self._layout}
        common = set(own).intersection(*hosts.gather(list(own)))
        if common:
            return own[max(common)]
        if later:
            why = "another host lacks it" if own else "the mesh has changed"
            console.warn(f"The local checkpoint {later[-1].items.parent} cannot be used, since {why}.")
        return None
