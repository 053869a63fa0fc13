"""Makes all hosts stop before the same step, whichever of them got a signal or met a fault."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

from MaxText import console
from MaxText.errors import Interrupted, Refusal, RunFailure
from MaxText.parallel import hosts

Item = TypeVar("Item")
_REPEATED_SIGNAL_SECONDS = 1.0  # A launcher may pass one signal on twice within this time.


class Stop:
    """Collects this host's reasons to interrupt the run, and brings all hosts to agree on them."""

    def __init__(self) -> None:
        self.agreed = False  # A signal or a failure ends the run. It becomes true on all hosts before the same batch.
        self.evicted = False  # Another process has taken over the run's folder.
        self.save_is_due = False  # Some host has wanted a save. It becomes true on all hosts before the same batch.
        self.wants_save: Callable[[], bool] = lambda: False
        self._voter = ThreadPoolExecutor(1, "votes")
        self._closed_streams = console.closed_streams()
        self._signal = 0
        self._signalled_at = 0.0
        self._failure: Exception | None = None

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """Takes SIGINT and SIGTERM as reasons to stop, in place of any other handler, even `jax.distributed`'s."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    previous = signal.signal(number, self._note_signal)  # None if it was not set from Python.
                    stack.callback(signal.signal, number, previous or signal.SIG_DFL)
            yield

    def fail(self, error: Exception) -> None:
        """Has the run saved, and then ended with the first such error. Any thread of any host may call it."""
        self._failure = self._failure or error

    def fail_on_all_hosts(self, error: Exception) -> None:
        """As `fail`, for an error that every host has met at the same point, so that it needs no vote."""
        self.fail(error)
        self.agreed = True

    def evict(self, error: Exception) -> None:
        """As `fail`, when the run's folder is no longer ours to write to."""
        self._failure = error
        self.evicted = True

    def may_save(self) -> bool:
        """Whether the folder is still ours. All hosts must ask together."""
        return not any(hosts.gather(self.evicted))

    def until_asked(
        self,
        batches: Iterator[Item],
        requested: Callable[[], bool] = lambda: False,
        on_vote: Callable[[float, float], None] = lambda input_wait, vote_wait: None,
    ) -> Iterator[Item]:
        """Yields the batches until any host has a signal or a failure, such as an error from `batches`.

        It also ends once `requested()` holds on any host. That is a regular end, so it does not set `agreed`.
        On several hosts, `on_vote` is told how long this one has waited for each batch, and then for the others.
        """
        if jax.process_count() == 1:
            return self._alone(batches, requested)
        return self._by_vote(batches, requested, on_vote)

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

    @property
    def _has_reason(self) -> bool:
        if console.closed_streams() > self._closed_streams:
            self.fail(RunFailure("Nothing reads this run's output any more, so it stops. Send the output to a file."))
        return bool(self._signal or self._failure)

    def _note_signal(self, number: int, _: object) -> None:
        if not self._signal:
            self._signal = number
            self._signalled_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > _REPEATED_SIGNAL_SECONDS:
            signal.signal(number, signal.SIG_DFL)  # A second Ctrl-C comes from a person who will not wait.
            signal.raise_signal(number)

    def _fetch(self, batches: Iterator[Item]) -> Item | None:
        """Returns the next batch, or None if there is none."""
        try:
            return next(batches, None)
        except Exception as error:
            if not self._signal:  # Ctrl-C also ends the loader's processes.
                self.fail(error)
            return None

    def _alone(self, batches: Iterator[Item], requested: Callable[[], bool]) -> Iterator[Item]:
        while not (self._has_reason or requested()):
            item = self._fetch(batches)
            if item is None:
                break
            self.save_is_due = self.wants_save()
            yield item
        self.agreed = self._has_reason

    def _by_vote(
        self, batches: Iterator[Item], requested: Callable[[], bool], on_vote: Callable[[float, float], None]
    ) -> Iterator[Item]:
        """The vote on a batch is taken in the background during the step before it, so it holds up no step.

        It goes through the coordinator, so that no collective runs beside the step's own. A host that wants to stop
        still fetches the batch, since fetching may launch a collective that the other hosts take part in.
        """

        def take_vote(flags: list[str], input_wait: float) -> set[str]:
            arrived = time.perf_counter()
            raised = hosts.raised(flags, "votes")
            on_vote(input_wait, time.perf_counter() - arrived)
            return raised

        def fetch_and_vote() -> tuple[Item | None, Future[set[str]]]:
            asked = time.perf_counter()
            item = self._fetch(batches)
            flags = {"stop": self._has_reason or requested(), "save": self.wants_save()}
            raised = [flag for flag, is_raised in flags.items() if is_raised]
            return item, self._voter.submit(take_vote, raised, time.perf_counter() - asked)

        upcoming, vote = fetch_and_vote()
        while "stop" not in vote.result() and upcoming is not None:
            self.save_is_due = "save" in vote.result()
            current = upcoming
            upcoming, vote = fetch_and_vote()
            yield current
        self.agreed = "stop" in vote.result() and any(hosts.gather(self._has_reason))
