"""Makes all hosts stop before the same step, whichever of them got a signal or met a fault."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

from MaxText.errors import Interrupted, Refusal, RunFailure
from MaxText.parallel import hosts

Item = TypeVar("Item")


class Stop:
    def __init__(self) -> None:
        self._voter = ThreadPoolExecutor(1, "votes")
        self._signal, self._signalled_at = 0, 0.0
        self._failure: Exception | None = None
        self.evicted = False
        self.agreed = False  # Becomes true on all hosts before the same batch.

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """Replaces any other handler, that of `jax.distributed` included."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)
            yield

    def fail(self, error: Exception) -> None:
        """Any thread may call it. The run is saved, and then ends with the first such error."""
        self._failure = self._failure or error

    def evict(self, error: Exception) -> None:
        """As `fail`, when the run's folder is no longer ours to write to."""
        self._failure, self.evicted = error, True

    def may_save(self) -> bool:
        return not any(hosts.gather(self.evicted))

    def until_asked(self, batches: Iterator[Item]) -> Iterator[Item]:
        """Ends when any host has a reason to stop, such as an error from `batches`."""
        return self._alone(batches) if jax.process_count() == 1 else self._by_vote(batches)

    def conclude(self) -> None:
        """Raises the reason, on every host. A signal that came too late to stop a step is none."""
        number = max(hosts.gather(self._signal)) if self.agreed else 0
        if number and not any(hosts.gather(bool(self._failure))):
            raise Interrupted(number)
        with hosts.together():
            if isinstance(self._failure, Refusal):  # Work has been done by now, which the exit code tells.
                raise RunFailure(str(self._failure))
            if self._failure:
                raise self._failure

    def _note(self, number: int, _: object) -> None:
        # A launcher may pass one signal on twice; a later Ctrl-C comes from a person who will not wait.
        if not self._signal:
            self._signal, self._signalled_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > 1:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _fetch(self, batches: Iterator[Item]) -> Item | None:
        if self._signal or self._failure:
            return None
        try:
            return next(batches, None)
        except Exception as error:
            if not self._signal:  # Ctrl-C also ends the loader's processes.
                self.fail(error)
            return None

    def _alone(self, batches: Iterator[Item]) -> Iterator[Item]:
        while (item := self._fetch(batches)) is not None:
            yield item
        self.agreed = bool(self._signal or self._failure)

    def _by_vote(self, batches: Iterator[Item]) -> Iterator[Item]:
        """The vote on a batch is taken in the background during the step before it, so it holds up no step.

        It goes through the coordinator, so that no collective runs beside the step's own.
        """

        def fetch_and_vote() -> tuple[Item | None, Future[bool]]:
            item = self._fetch(batches)
            return item, self._voter.submit(hosts.any_of, bool(self._signal or self._failure), "votes")

        item, vote = fetch_and_vote()
        while not vote.result() and item is not None:
            current, (item, vote) = item, fetch_and_vote()
            yield current
        self.agreed = vote.result()
