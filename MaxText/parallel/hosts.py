"""Small messages between the processes of a job, through JAX's coordinator and without a device.

On one channel, every process must make the same calls in the same order. Each thread needs a channel of its own.
"""

import collections
import contextlib
import json
import os
import re
import socket
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
from etils import epath

from MaxText import private, storage
from MaxText.errors import RESTART_ADVICE, LostPeer, MaxloomError, Refusal, RunFailure, with_true_exit_code

_PATIENCE_MS = 7 * 24 * 3600 * 1000  # A peer may be tokenizing a corpus. Heartbeats show one that has died.
_PATIENCE_AFTER_FAILURE_MS = 600 * 1000
_SECONDS_TO_APPEAR = 10  # For a new file, on the other hosts of a shared file system.
_LOST_PEER = re.compile(
    r"Gloo|NCCL.*remote|[Cc]oordination|heartbeat|UNAVAILABLE|Socket closed|Connection (reset|closed)"
)
_rounds: collections.Counter[str] = collections.Counter()


def is_first() -> bool:
    return jax.process_index() == 0


def place() -> tuple[int, int]:
    """Returns this process's index, and their number. Does not start JAX in a process that is alone."""
    return (jax.process_index(), jax.process_count()) if private.coordinator_client() else (0, 1)


def name() -> str:
    """Returns this host's name, as its scheduler knows it."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def gather(value: Any, channel: str = "main") -> list[Any]:
    """Returns every process's JSON value, on every process. It is also a barrier, and raises a peer's failure."""
    messages = _exchange({"value": value}, channel, _PATIENCE_MS)
    for index, message in enumerate(messages):
        if "failure" in message:
            kind = Refusal if message["exit_code"] == Refusal.exit_code else RunFailure
            raise known_to_all(kind(f"host {index}: {message['failure']}"))
    return [message["value"] for message in messages]


def raised(flags: Collection[str], channel: str) -> set[str]:
    """Returns the flags that any host raises. While none does, nothing is stored, so every step can ask."""
    client = private.coordinator_client()
    _rounds[channel] += 1
    now = f"maxloom/{channel}/{_rounds[channel]}/"
    with noticing_lost_peers():
        if flags:
            client.key_value_set(f"{now}{place()[0]}", " ".join(flags))
        client.wait_at_barrier(f"maxloom/{channel}", _PATIENCE_MS)  # One name, since the coordinator keeps every name.
        return {flag for _, text in client.key_value_dir_get(now) for flag in text.split()}


def post(channel: str, value: Any) -> None:
    """Replaces this host's JSON value on a channel. It waits for no other host."""
    with noticing_lost_peers():
        key = f"maxloom/{channel}/{place()[0]}"
        private.coordinator_client().key_value_set(key, json.dumps(value), allow_overwrite=True)


def posted(channel: str) -> list[Any]:
    """Returns each host's latest value on a channel, once all have posted one."""
    with noticing_lost_peers():
        texts = dict(private.coordinator_client().key_value_dir_get(f"maxloom/{channel}/"))
    return [json.loads(texts[f"maxloom/{channel}/{host}"]) for host in range(place()[1])]


@contextlib.contextmanager
def noticing_lost_peers() -> Iterator[None]:
    """Turns what a collective or the coordinator says of a dead host into `LostPeer`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, MaxloomError) or not private.coordinator_client() or not _LOST_PEER.search(str(error)):
            raise
        cause = " ".join(str(error).split())[:200]
        advice = f"Its own log has the cause. {RESTART_ADVICE}"
        raise known_to_all(LostPeer(f"Another host has died or cannot be reached ({cause}).\n{advice}")) from None


def shares(folder: epath.Path) -> bool:
    """Returns whether all hosts see the same files in a folder, which the first may write to."""
    if place()[1] == 1:
        return True

    def leave_mark() -> str:
        file = f".shared-{uuid.uuid4().hex}"  # A new name, so that no host remembers it as missing.
        storage.write(folder / file, b"1")
        return file

    mark = folder / from_first(leave_mark)
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    with together():
        while not (is_seen := bool(storage.read(mark))) and time.monotonic() < deadline:
            time.sleep(0.2)
    is_shared = all(gather(is_seen))
    from_first(mark.unlink)
    return is_shared


def from_first(function: Callable[..., Any], *arguments: Any, channel: str = "main") -> Any:
    """Calls the function on the first host alone. Every host gets its JSON result, or its error."""
    with _telling_peers(channel):
        result = function(*arguments) if place()[0] == 0 else None
    return gather(result, channel)[0]


@contextlib.contextmanager
def together(channel: str = "main") -> Iterator[None]:
    """If the block fails on one host, it fails on all, instead of leaving them to wait."""
    with _telling_peers(channel):
        yield
    gather(None, channel)


@contextlib.contextmanager
def _telling_peers(channel: str) -> Iterator[None]:
    try:
        with with_true_exit_code(), noticing_lost_peers():
            yield
    except Exception as error:
        if not hasattr(error, "known_to_all"):
            text = str(error) if isinstance(error, MaxloomError | OSError) else repr(error)
            message = {"failure": text, "exit_code": getattr(error, "exit_code", 1)}
            with contextlib.suppress(
                jax.errors.JaxRuntimeError, LostPeer
            ):  # The peers may be gone; the cause matters more.
                _exchange(message, channel, _PATIENCE_AFTER_FAILURE_MS)  # Answers whichever gather they reach next.
            known_to_all(error)
        raise


def known_to_all(error: Any) -> Exception:
    """Marks an error that every host raises at the same point, so that none has to be told of it."""
    error.known_to_all = True
    return error


def _exchange(message: dict[str, Any], channel: str, patience_ms: int) -> list[dict[str, Any]]:
    text = json.dumps(message)
    index, count = place()
    if count == 1:
        return [json.loads(text)]
    client = private.coordinator_client()
    _rounds[channel] += 1
    now = f"maxloom/{channel}/{_rounds[channel]}"
    before = f"maxloom/{channel}/{_rounds[channel] - 1}"
    with noticing_lost_peers():
        client.key_value_set(f"{now}/{index}", text)
        client.wait_at_barrier(now, patience_ms)
        client.key_value_delete(f"{before}/{index}")  # Whoever has reached this barrier has read the last round.
        texts = {int(key.rpartition("/")[2]): text for key, text in client.key_value_dir_get(f"{now}/")}
    return [json.loads(texts[host]) for host in range(count)]
