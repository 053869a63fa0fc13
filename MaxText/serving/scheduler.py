"""Continuous batching: one thread owns the engine, and admits a waiting sequence whenever a slot is free."""

import collections
import threading
import traceback
from collections.abc import Callable, Sequence

from MaxText import console
from MaxText.inference.engine import Engine, Generation


class Scheduler:
    """A queue of generations, and the thread that runs them."""

    def __init__(self, make_engine: Callable[[], Engine], max_waiting: int) -> None:
        self._make_engine = make_engine
        self._engine = make_engine()
        self._max_waiting = max_waiting
        self._changed = threading.Condition()  # Guards the next three.
        # One queue for each request. They take turns, so that a large one does not hold up the others.
        self._waiting: collections.deque[list[Generation]] = collections.deque()
        self._on_finish: dict[Generation, Callable[[], None]] = {}  # For each generation that waits or runs.
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="scheduler", daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        return len(self._engine.running)

    @property
    def waiting(self) -> int:
        with self._changed:
            return sum(map(len, self._waiting))

    def submit(self, jobs: Sequence[tuple[Generation, Callable[[], None]]]) -> bool:
        """Queues all the generations, or none if there is no room, and returns whether it has.

        Each generation's callback runs once, in the scheduler's thread, when the generation has a `finish_reason`.
        """
        with self._changed:
            if self.waiting + len(jobs) > self._max_waiting:
                return False
            self._waiting.append([generation for generation, _ in jobs])
            self._on_finish.update(jobs)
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
                self._changed.wait_for(lambda: self._on_finish or self._closed)
                if self._closed:
                    return
                joining = None
                if self._waiting and self._engine.has_room:
                    joining = self._waiting[0].pop(0)
                    self._waiting.rotate(-1)
            self._step(joining)
            self._report_finished()

    def _step(self, joining: Generation | None) -> None:
        try:
            if joining and not joining.finish_reason:
                self._engine.admit(joining)
            self._engine.step()
        except Exception:  # Such as a full device. The caches may be used up, so the generations in flight are lost.
            console.warn(f"generation failed, and the engine starts afresh:\n{traceback.format_exc()}")
            for lost in filter(None, [joining, *self._engine.running]):
                lost.finish_reason = "error"
            self._engine = self._make_engine()

    def _report_finished(self) -> None:
        with self._changed:
            left = ([each for each in queue if not each.finish_reason] for queue in self._waiting)
            self._waiting = collections.deque(filter(None, left))
            finished = [generation for generation in self._on_finish if generation.finish_reason]
            callbacks = [self._on_finish.pop(generation) for generation in finished]
        for callback in callbacks:
            callback()
