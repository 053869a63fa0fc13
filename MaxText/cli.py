"""`maxloom NAME [CONFIG] key=value...`: finds the command, and turns errors into messages and exit codes."""

import ast
import contextlib
import difflib
import importlib
import io
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from MaxText import __version__
from MaxText.errors import Interrupted, MaxloomError, Refusal
from MaxText.pyconfig import Request
from MaxText.pyconfig.files import BASE

_COMMANDS = {path.stem: path for path in sorted((Path(__file__).parent / "commands").glob("[!_]*.py"))}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # A sample must not end a command in an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if name == "--version":
            print(f"maxloom {__version__}")
        elif name in ("-h", "--help"):
            print("usage: maxloom NAME [CONFIG] key=value...\n")
            print("\n".join(f"  {command:32}{_help(command).splitlines()[0]}" for command in _COMMANDS))
        elif name not in _COMMANDS:
            nearest = difflib.get_close_matches(name, _COMMANDS, n=1)
            raise Refusal(f"There is no command {name}. Try {nearest[0] if nearest else '--help'}.")
        elif {"-h", "--help"} & set(rest):
            print(f"usage: maxloom {name} [CONFIG] key=value...\n\n{_help(name)}\n\nAll keys are explained in {BASE}.")
        else:
            request = Request.parse(rest)
            with _exiting_on_sigterm():
                importlib.import_module(f"MaxText.commands.{name}").run(request)
    except MaxloomError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except Interrupted as interruption:
        return interruption.exit_code
    except KeyboardInterrupt:
        return 130
    return 0


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """A container's first process ignores SIGTERM unless it has a handler. Training puts in its own, which saves."""

    def leave(number: int, _: object) -> None:
        raise Interrupted(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, leave) or signal.SIG_DFL)
        yield


def _help(name: str) -> str:
    """The command's docstring, read without importing JAX."""
    return ast.get_docstring(ast.parse(_COMMANDS[name].read_text(encoding="utf-8"))) or ""
