"""Failures that reach the user as a short message and an exit code."""

COMPILER_THREAD = "compiler"  # The name of the thread that a signal cannot stop, and so must not wait for.


class MaxloomError(Exception):
    """An error whose text names the cause and the fix, so that a command shows no traceback."""

    exit_code = 1


class Refusal(MaxloomError, ValueError):
    """Bad input, found before any work was done."""

    exit_code = 2


class RunFailure(MaxloomError, RuntimeError):
    """A fault in the middle of a run."""


class Divergence(RunFailure):
    """The numbers have gone bad, so the state at hand must not become the one that a restart resumes."""


class Interrupted(SystemExit):
    """A signal has ended the command. It is no `Exception`, so that no handler for errors swallows it."""

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number
        super().__init__(self.exit_code)
