"""Each host's wait for data and its lag, and a warning of a host that steadily holds the others up.

The hosts meet once in each step, to vote. Whoever comes last waits least there, so no two clocks are compared.
"""

import statistics
import time

from MaxText import console
from MaxText.parallel import hosts

_CHANNEL = "lags"
_LEAST_WINDOW = 5  # Steps.
_HOSTS_PER_STEP = 4  # More hosts get longer windows, so that the metrics of a step stay few.
_STEADY_WINDOWS = 3
_LAG_SHARE = 1 / 3  # Of a step. The device runs ahead of its host, which hides a smaller lag.
_LEAST_LAG_SECONDS = 0.02


class Stragglers:
    """Averages over windows of steps. All hosts must call `note_vote` equally often, and the first gets the results."""

    def __init__(self) -> None:
        self._window = max(_LEAST_WINDOW, hosts.place()[1] // _HOSTS_PER_STEP)
        self._input_waits: list[float] = []
        self._vote_waits: list[float] = []
        self._window_began = time.perf_counter()
        self._step_seconds: float | None = None  # In a window that is posted, and not yet read.
        self._windows_behind: dict[int, int] = {}
        self._metrics: dict[str, float] = {}

    def note_vote(self, input_wait: float, vote_wait: float) -> None:
        """Takes the seconds that this host has waited for a batch, and then for the others' votes on it."""
        if self._step_seconds is not None:  # Every host has posted before it came to this vote.
            if hosts.is_first():
                self._compare(hosts.posted(_CHANNEL), self._step_seconds)
            self._step_seconds = None
        self._input_waits.append(input_wait)
        self._vote_waits.append(vote_wait)
        if len(self._vote_waits) == self._window:
            hosts.post(
                _CHANNEL, [hosts.name(), statistics.fmean(self._input_waits), statistics.fmean(self._vote_waits)]
            )
            now = time.perf_counter()
            self._step_seconds = (now - self._window_began) / self._window
            self._window_began = now
            self._input_waits.clear()
            self._vote_waits.clear()

    def take_metrics(self) -> dict[str, float]:
        """Returns the metrics of the last window, once."""
        if not self._metrics:
            return {}
        metrics, self._metrics = self._metrics, {}
        return metrics

    def _compare(self, posted: list[tuple[str, float, float]], step_seconds: float) -> None:
        longest_wait = max(vote_wait for _, _, vote_wait in posted)
        lags = [longest_wait - vote_wait for _, _, vote_wait in posted]
        too_late = statistics.median_low(lags) + max(_LAG_SHARE * step_seconds, _LEAST_LAG_SECONDS)
        metrics = {}
        for index, (name, input_wait, _) in enumerate(posted):
            metrics[f"perf/input_wait_seconds/host_{index:03d}"] = input_wait
            metrics[f"perf/lag_seconds/host_{index:03d}"] = lags[index]
            self._windows_behind[index] = self._windows_behind.get(index, 0) + 1 if lags[index] > too_late else 0
            if self._windows_behind[index] == _STEADY_WINDOWS:
                console.warn(
                    f"host {index} ({name}) is a straggler: for {_STEADY_WINDOWS * self._window} steps of "
                    f"{step_seconds:.3g} s it has lagged {lags[index]:.3g} s behind, with {input_wait:.3g} s of wait "
                    "for data. Check its storage and its other processes, or replace it."
                )
        self._metrics = metrics
