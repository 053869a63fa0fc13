"""Keeps a second process out of a run that is alive, and never a restart out of one that is dead."""

import contextlib
import errno
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from MaxText import console, storage
from MaxText.errors import Refusal, RunFailure

_BEAT_SECONDS = 10.0
_BEATS_UNTIL_DEAD = 4
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextlib.contextmanager
def hold(run: epath.Path, on_lost: Callable[[Exception], None]) -> Iterator[None]:
    """Holds the run's folder for this process, or raises `Refusal` if a live process has it.

    A disk is held by a kernel lock. A bucket, or a disk whose locks do not reach other machines, is held by a lease:
    `on_lost` is then called, from another thread, if a restart has taken this process for dead.
    """
    owner = f"process {os.getpid()} on {socket.gethostname()}"
    with contextlib.ExitStack() as stack:
        locked = False if storage.is_remote(run) else _lock_file(run, owner, stack)
        if not locked or not storage.has_shared_locks(run):
            stack.callback(_Lease(run, owner, on_lost).release)
        yield


def _in_use(run: epath.Path, owner: str) -> Refusal:
    return Refusal(f"{run} is in use by {owner or 'another process'}. Stop that one, or choose another run_name.")


def _lock_file(run: epath.Path, owner: str, stack: contextlib.ExitStack) -> bool:
    """Takes the kernel's lock until `stack` closes or this process dies. Returns False if the disk has no locks."""
    path = run / "lock"

    def sign(descriptor: int) -> None:
        os.ftruncate(descriptor, 0)
        os.write(descriptor, owner.encode())

    try:
        # The library's fallback is a file whose presence is the lock. It would outlive a machine that dies.
        stack.enter_context(filelock.FileLock(path, blocking=False, fallback_to_soft=False, on_acquired=sign))
        return True
    except filelock.Timeout:
        pass  # Refused below: with a timeout as its cause, it would pass for a fault that a restart may mend.
    except OSError as error:
        if error.errno in _NO_LOCKS_HERE:
            return False
        raise
    raise _in_use(run, storage.read(path)[:200].decode(errors="replace"))


class _Lease:
    """A file that its holder keeps rewriting. A newcomer watches it for changes, so no two clocks are compared."""

    def __init__(self, run: epath.Path, owner: str, on_lost: Callable[[Exception], None]) -> None:
        self._run = run
        self._path = run / "lease.json"
        self._on_lost = on_lost
        self._mine = {"format": 1, "owner": owner, "token": uuid.uuid4().hex}
        self._wait_for_earlier_holder()
        self._beat()
        time.sleep(_BEAT_SECONDS / 5)  # Of two newcomers, the later writer wins.
        if rival := self._rival():
            raise _in_use(run, rival)
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew_until_released, name="lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(Exception):  # A lease that stays behind only delays the next start.
            if not self._rival():
                storage.remove_file(self._path)

    def _wait_for_earlier_holder(self) -> None:
        """Returns once the lease is gone or has missed enough heartbeats. Raises `Refusal` if it is renewed."""
        first_seen = self._read()
        if not first_seen:
            return
        patience = _BEAT_SECONDS * _BEATS_UNTIL_DEAD
        console.say(f"{first_seen['owner']} had this run; waiting up to {patience:.0f} s to see whether it is alive")
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            lease = self._read()
            if not lease:
                return
            if lease != first_seen:
                raise _in_use(self._run, lease["owner"])
            time.sleep(_BEAT_SECONDS / 10)

    def _renew_until_released(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            try:
                if rival := self._rival():
                    self._on_lost(RunFailure(f"{rival} has taken over {self._run}, so this one stops without saving."))
                    return
                self._beat()
            except Exception as error:  # Storage clients share no base class; the next beat tries again.
                console.warn(f"{self._path} could not be renewed: {storage.reason(error)}")

    def _beat(self) -> None:
        storage.write(self._path, json.dumps(self._mine | {"beat": time.time()}).encode())

    def _read(self) -> dict[str, str]:
        """Returns the lease, or an empty dict if there is none. A live holder soon replaces a damaged one."""
        try:
            lease = dict(json.loads(storage.read(self._path)))
        except (ValueError, TypeError):
            return {}
        return lease if lease.keys() >= {"owner", "token"} else {}

    def _rival(self) -> str | None:
        """Returns the lease's owner, if that is another process."""
        lease = self._read()
        return lease["owner"] if lease and lease["token"] != self._mine["token"] else None
