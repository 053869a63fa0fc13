"""Each host tells the first where it stands, once a second, and the first tells all where the job stands.

A thread of its own does the talking, so it goes on while the main thread is inside a collective. A call to a frozen
coordinator never returns, so whoever judges the job must only read `Heartbeats.job`.
"""

import itertools
import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from MaxText import private
from MaxText.parallel import hosts

BEAT_SECONDS = 1.0
_LATE_SECONDS = 3 * BEAT_SECONDS
_MOST_NAMED = 4
_jobs = itertools.count()  # A process may train several runs, one after the other.


class Standing(NamedTuple):
    """Where one host stands."""

    name: str
    advances: int  # Changes whenever the host makes progress.
    position: int  # Rises with each step that the host dispatches or reads.
    allowance: float  # The seconds for which it may now show no progress.
    place: str  # Completes "Host 3 is ...".
    has_ended: bool = False


class JobStanding(NamedTuple):
    """Where all hosts stand together."""

    beat: int = 0  # Of the first host. It stays the same once that is dead.
    advances: int = 0
    allowance: float = 0.0
    behind: str = ""  # Sentences on the hosts that the others wait for.
    silence: float = 0.0  # The longest time for which a host has not been heard.
    has_ended: bool = False  # The first host has finished, so nobody reports any more.


class AwakeClock:
    """Counts the seconds in which this process was running. A suspend counts as one long tick."""

    def __init__(self, longest_tick: float) -> None:
        self._longest_tick = longest_tick
        self._last_tick = time.monotonic()
        self._seconds = 0.0

    def tick(self) -> float:
        """Returns the count. Call it more often than `longest_tick`."""
        now = time.monotonic()
        self._seconds += min(now - self._last_tick, self._longest_tick)
        self._last_tick = now
        return self._seconds


class Heartbeats:
    """Sends what `standing` returns, and keeps the latest word on the job in `job`."""

    def __init__(self, standing: Callable[[], Standing]) -> None:
        self.job = JobStanding()
        self._standing = standing
        self._index, self._count = hosts.place()
        self._prefix = f"maxloom/heartbeats/{next(_jobs)}"
        self._clock = AwakeClock(2 * BEAT_SECONDS)
        self._heard = [(-1, 0.0)] * self._count  # Each host's last beat, and when that was new.
        self._closed = threading.Event()
        self._says_goodbye = False
        self._thread = threading.Thread(target=self._beat_until_closed, name="heartbeats", daemon=True)
        self._thread.start()

    def close(self, is_orderly: bool) -> None:
        """A host that does not end in order just falls silent, which ends the others."""
        self._says_goodbye = is_orderly
        self._closed.set()
        self._thread.join(2 * BEAT_SECONDS)

    def _beat_until_closed(self) -> None:
        for beat in itertools.count(1):
            self._beat(beat, self._standing())
            if self._closed.wait(BEAT_SECONDS):
                break
        if self._says_goodbye:
            self._beat(beat + 1, self._standing()._replace(has_ended=True))

    def _beat(self, beat: int, own: Standing) -> None:
        client = private.coordinator_client()
        try:
            client.key_value_set(f"{self._prefix}/hosts/{self._index}", json.dumps([beat, own]), allow_overwrite=True)
            if self._index == 0:
                self.job = self._summary(beat, client.key_value_dir_get(f"{self._prefix}/hosts/"))
                client.key_value_set(f"{self._prefix}/job", json.dumps(self.job), allow_overwrite=True)
            else:
                self.job = JobStanding(*json.loads(client.key_value_try_get(f"{self._prefix}/job")))
        except RuntimeError:  # Nothing is posted yet, or the coordinator is gone. The lack of news shows both.
            pass

    def _summary(self, beat: int, posted: Sequence[tuple[str, str]]) -> JobStanding:
        now = self._clock.tick()
        standings = [Standing("unknown", 0, 0, 0.0, "starting")] * self._count
        for key, text in posted:
            index = int(key.rpartition("/")[2])
            own_beat, fields = json.loads(text)
            standings[index] = Standing(*fields)
            if own_beat != self._heard[index][0] or standings[index].has_ended:
                self._heard[index] = (own_beat, now)
        silences = [now - heard_at for _, heard_at in self._heard]
        return JobStanding(
            beat=beat,
            advances=sum(standing.advances for standing in standings),
            allowance=max(standing.allowance for standing in standings),
            behind=who_is_behind(standings, silences),
            silence=max(silences),
            has_ended=standings[0].has_ended,
        )


def who_is_behind(standings: Sequence[Standing], silences: Sequence[float]) -> str:
    """Names the hosts that are silent, or else those that have come least far, and says where they stand."""
    everyone = range(len(standings))
    behind = [index for index in everyone if silences[index] >= _LATE_SECONDS]
    if not behind:
        least = min(standing.position for standing in standings)
        behind = [index for index in everyone if standings[index].position == least]
    if len(behind) == len(standings):
        return f"No host is behind the others, so a device or the network may hang. Host 0 is {standings[0].place}."

    lines = []
    for index in behind[:_MOST_NAMED]:
        host = f"Host {index} ({standings[index].name})"
        if silences[index] >= _LATE_SECONDS:
            lines.append(f"{host} has not answered for {silences[index]:.0f} s. It was {standings[index].place}.")
        else:
            lines.append(f"{host} is behind the others. It is {standings[index].place}.")
    if len(behind) > _MOST_NAMED:
        lines.append(f"So are {len(behind) - _MOST_NAMED} more hosts.")
    return "\n".join(lines)
