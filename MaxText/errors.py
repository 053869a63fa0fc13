"""Failures that reach the user as a short message and an exit code."""

import contextlib
import errno
import re
from collections.abc import Callable, Iterator

COMPILER_THREAD = "compiler"  # The name of the thread that a signal cannot stop, and so must not wait for.
RESTART_ADVICE = "Run the same command again; it resumes from the last checkpoint."
_PASSING_ERRNOS = {errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ENETDOWN, errno.ENETUNREACH}
_FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
# TensorStore tells the kind of a fault in its text alone, and the HTTP libraries' classes share no base.
_PASSING_TEXT = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|Service Unavailable)\b|retry attempts failed")
_FULL_TEXT = re.compile(r"No space left on device|Disk quota exceeded")
_PASSING_CLASS = re.compile(r"Timeout|ClientConnect|ClientPayloadError|ServerDisconnected|RemoteProtocolError")


class MaxloomError(Exception):
    """An error whose text names the cause and the fix, so that a command shows no traceback."""

    exit_code = 1


class Refusal(MaxloomError, ValueError):
    """Bad input, found before any work was done. A restart cannot help."""

    exit_code = 2


class RunFailure(MaxloomError, RuntimeError):
    """A fault in the middle of a run, or of storage or the network. A restart may help."""


class Divergence(RunFailure):
    """The numbers have gone bad, so the state at hand must not become the one that a restart resumes."""


class RepeatedDivergence(Refusal):
    """A run has diverged twice at the same step, so it would again."""


class Setback(Exception):
    """Some steps have gone wrong, and the run is to go back to before them. It never reaches the user."""

    def __init__(self, message: str, first_step: int, last_step: int) -> None:
        super().__init__(message)
        self.first_step = first_step
        self.last_step = last_step


class LostPeer(RunFailure):
    """Another host has died. Nothing that needs all hosts can be done any more, not even an orderly exit."""


class Interrupted(SystemExit):
    """A signal has ended the command. It is no `Exception`, so that no handler for errors swallows it."""

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number
        super().__init__(self.exit_code)


def passing_cause(error: BaseException | None) -> BaseException | None:
    """Returns the error, or one that led to it, if that is a fault of storage or the network which may soon be over."""
    return _first_cause(error, _is_passing)


@contextlib.contextmanager
def with_true_exit_code(kind: type[Exception] = Exception) -> Iterator[None]:
    """Turns an error of this kind into a `RunFailure` if a passing fault or a full disk is its cause.

    Code that cannot read or write a file refuses it, whatever the reason. This is the one place that tells the
    reasons apart, so that a scheduler restarts the job where that may help.
    """
    try:
        yield
    except RunFailure:
        raise
    except kind as error:
        full_disk = _first_cause(error, _is_full_disk)
        cause = full_disk or passing_cause(error)
        if cause is None:
            raise
        text = str(error if isinstance(error, Refusal) else cause).strip().partition("\n")[0][:400]
        advice = "Storage or the network did not answer. Run the same command again."
        if full_disk:
            text = text.partition(". ")[0].rstrip(".") + "."  # A refusal goes on to blame the path.
            advice = "The disk is full. Free some space, and run the same command again."
        raise RunFailure(f"{text or type(cause).__name__}\n{advice}") from cause


def _first_cause(error: BaseException | None, matches: Callable[[BaseException], bool]) -> BaseException | None:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if not isinstance(error, MaxloomError) and matches(error):
            return error
        error = error.__cause__ or error.__context__
    return None


def _is_full_disk(error: BaseException) -> bool:
    return getattr(error, "errno", None) in _FULL_ERRNOS or bool(_FULL_TEXT.search(str(error)[:1000]))


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return not isinstance(error, BrokenPipeError) and "Offline" not in type(error).__name__
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None) or getattr(error, "code", None)
    if isinstance(response, dict):  # botocore's.
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if (isinstance(status, int) and status in _PASSING_STATUSES) or getattr(error, "errno", None) in _PASSING_ERRNOS:
        return True
    return bool(_PASSING_CLASS.search(type(error).__name__) or _PASSING_TEXT.search(str(error)[:1000]))
