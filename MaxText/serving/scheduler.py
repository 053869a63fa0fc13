"""Continuous batching: one thread owns the engine, and admits a waiting sequence whenever a slot is free."""

import collections
import threading
import traceback
from collections.abc import Callable, Sequence

from MaxText import console
from MaxText.inference.engine import Engine, Generation


class Scheduler:
    def __init__(self, make_engine: Callable[[], Engine], max_waiting: int) -> None:
        self._make_engine, self._engine, self._max_waiting = make_engine, make_engine(), max_waiting
        self._waiting: collections.deque[Generation] = collections.deque()
        self._owed: dict[Generation, Callable[[], None]] = {}
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="scheduler", daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        return len(self._engine.running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, jobs: Sequence[tuple[Generation, Callable[[], None]]]) -> bool:
        """Takes all, or none if the queue lacks room. Each callback runs once, when its generation has a `finish`."""
        with self._changed:
            if len(self._waiting) + len(jobs) > self._max_waiting:
                return False
            self._waiting.extend(generation for generation, _ in jobs)
            self._owed.update(jobs)
            self._changed.notify()
        return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._owed or self._closed)
                if self._closed:
                    return
                joining = self._waiting.popleft() if self._waiting and self._engine.has_room else None
            try:
                if joining and not joining.finish:
                    self._engine.admit(joining)
                self._engine.step()
            except Exception:  # Such as a full device. The caches may be used up, so those in flight are lost.
                console.warn(f"generation failed, and the engine starts afresh:\n{traceback.format_exc()}")
                for lost in filter(None, [joining, *self._engine.running]):
                    lost.finish = "error"
                self._engine = self._make_engine()
            with self._changed:
                self._waiting = collections.deque(waiting for waiting in self._waiting if not waiting.finish)
                callbacks = [self._owed.pop(generation) for generation in list(self._owed) if generation.finish]
            for callback in callbacks:
                callback()
