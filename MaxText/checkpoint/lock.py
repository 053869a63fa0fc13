"""Keeps a second process out of a run that is alive, and never a restart out of one that is dead."""

import contextlib
import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from etils import epath

from MaxText import console, storage
from MaxText.errors import Refusal, RunFailure

_BEAT_SECONDS = 10.0
_BEATS_UNTIL_DEAD = 4
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_held: set[str] = set()  # The kernel's lock tells processes apart, but not threads.


@contextlib.contextmanager
def hold(run: epath.Path, on_lost: Callable[[Exception], None]) -> Iterator[None]:
    """`on_lost` is called, from another thread, if a restart has taken this process for dead."""
    owner = f"process {os.getpid()} on {socket.gethostname()}"
    with contextlib.ExitStack() as stack:
        if storage.is_remote(run) or not _lock_file(run, owner, stack):
            stack.callback(_Lease(run, owner, on_lost).release)
        yield


def _taken(run: epath.Path, owner: str) -> Refusal:
    return Refusal(f"{run} is in use by {owner or 'another process'}. Stop that one, or choose another run_name.")


def _lock_file(run: epath.Path, owner: str, stack: contextlib.ExitStack) -> bool:
    """The kernel frees the lock when this process dies, and no child inherits it. False where there are no locks."""
    storage.make_folder(run)
    if (path := os.path.realpath(run / "lock")) in _held:
        raise _taken(run, owner)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    stack.callback(os.close, descriptor)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise _taken(run, os.read(descriptor, 200).decode(errors="replace")) from None
    except OSError as error:
        if error.errno in _NO_LOCKS_HERE:
            return False
        raise
    _held.add(path)
    stack.callback(_held.discard, path)
    os.ftruncate(descriptor, 0)
    os.write(descriptor, owner.encode())
    return True


class _Lease:
    """A file that its holder keeps rewriting. A newcomer watches it for changes, so no two clocks are compared."""

    def __init__(self, run: epath.Path, owner: str, on_lost: Callable[[Exception], None]) -> None:
        self._run, self._path, self._on_lost = run, run / "lease.json", on_lost
        self._mine = {"format": 1, "owner": owner, "token": uuid.uuid4().hex}
        if seen := self._read():
            patience = _BEAT_SECONDS * _BEATS_UNTIL_DEAD
            console.say(f"{seen['owner']} had this run; waiting up to {patience:.0f} s to see whether it is alive")
            deadline = time.monotonic() + patience
            while time.monotonic() < deadline and (now := self._read()):
                if now != seen:
                    raise _taken(run, now["owner"])
                time.sleep(_BEAT_SECONDS / 10)
        self._beat()
        time.sleep(_BEAT_SECONDS / 5)  # Of two newcomers, the later writer wins.
        if rival := self._rival():
            raise _taken(run, rival)
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(Exception):  # A lease that stays behind only delays the next start.
            if not self._rival():
                self._path.unlink()

    def _keep(self) -> None:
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
        try:
            return json.loads(storage.read(self._path))
        except ValueError:
            return {}

    def _rival(self) -> str | None:
        lease = self._read()
        return lease["owner"] if lease and lease["token"] != self._mine["token"] else None
