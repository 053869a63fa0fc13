"""Small messages between the processes of a job, through JAX's coordinator and without a device.

On one channel, every process must make the same calls in the same order. Each thread needs a channel of its own.
"""

import collections
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax

from MaxText import private
from MaxText.errors import MaxloomError, Refusal, RunFailure

_PATIENCE_MS = 7 * 24 * 3600 * 1000  # A peer may be tokenizing a corpus. The coordinator notices one that has died.
_PATIENCE_AFTER_FAILURE_MS = 600 * 1000
_rounds: collections.Counter[str] = collections.Counter()


def is_first() -> bool:
    return jax.process_index() == 0


def place() -> tuple[int, int]:
    """Returns this process's index, and their number. Does not start JAX in a process that is alone."""
    return (jax.process_index(), jax.process_count()) if private.coordinator_client() else (0, 1)


def gather(value: Any, channel: str = "main") -> list[Any]:
    """Returns every process's JSON value, on every process. It is also a barrier, and raises a peer's failure."""
    messages = _exchange({"value": value}, channel, _PATIENCE_MS)
    for index, message in enumerate(messages):
        if "failure" in message:
            kind = Refusal if message["exit_code"] == Refusal.exit_code else RunFailure
            raise _known_to_all(kind(f"host {index}: {message['failure']}"))
    return [message["value"] for message in messages]


def any_of(flag: bool, channel: str) -> bool:
    """Tells whether any host raises the flag. While none does, nothing is stored, so every step can ask."""
    client = private.coordinator_client()
    _rounds[channel] += 1
    now = f"maxloom/{channel}/{_rounds[channel]}/"
    if flag:
        client.key_value_set(f"{now}{place()[0]}", "1")
    client.wait_at_barrier(f"maxloom/{channel}", _PATIENCE_MS)  # One name, since the coordinator keeps every name.
    return bool(client.key_value_dir_get(now))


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
        yield
    except Exception as error:
        if not hasattr(error, "known_to_all"):
            text = str(error) if isinstance(error, MaxloomError | OSError) else repr(error)
            message = {"failure": text, "exit_code": getattr(error, "exit_code", 1)}
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # The peers may be gone; the cause matters more.
                _exchange(message, channel, _PATIENCE_AFTER_FAILURE_MS)  # Answers whichever gather they reach next.
            _known_to_all(error)
        raise


def _known_to_all(error: Any) -> Exception:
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
    client.key_value_set(f"{now}/{index}", text)
    client.wait_at_barrier(now, patience_ms)
    client.key_value_delete(f"{before}/{index}")  # Whoever has reached this barrier has read the last round.
    texts = {int(key.rpartition("/")[2]): text for key, text in client.key_value_dir_get(f"{now}/")}
    return [json.loads(texts[host]) for host in range(count)]
