"""Failures that reach the user as a short message and an exit code."""


class MaxloomError(Exception):
    """Its text names the cause and the fix, so no traceback is shown."""

    exit_code = 1


class Refusal(MaxloomError, ValueError):
    """Bad input, found before any work was done."""

    exit_code = 2


class RunFailure(MaxloomError, RuntimeError):
    """A fault in the middle of a run."""
