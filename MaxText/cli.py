"""`maxloom NAME [CONFIG] key=value...`: finds the command, and turns errors into messages and exit codes."""

import ast
import contextlib
import difflib
import importlib
import io
import os
import re
import signal
import sys
import textwrap
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from MaxText import __version__, console
from MaxText.errors import (
    COMPILER_THREAD,
    Interrupted,
    LostPeer,
    MaxloomError,
    Refusal,
    RunFailure,
    with_true_exit_code,
)
from MaxText.pyconfig import Request, load, requested_plugins
from MaxText.pyconfig.files import BASE
from MaxText.pyconfig.reference import descriptions

_COMMANDS = {path.stem: path for path in sorted((Path(__file__).parent / "commands").glob("[!_]*.py"))}
_HELP_FLAGS = {"-h", "--help"}
_HELP_WIDTH = 100
_MEANING_COLUMN = 36


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, by default this process's own, and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A sample must not end a command in an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with with_true_exit_code(), _explaining_lack_of_memory():
            _dispatch(sys.argv[1:] if arguments is None else arguments)
    except MaxloomError as error:
        console.fail(str(error))
        if isinstance(error, LostPeer):  # At its exit, JAX would wait for that peer, and then abort.
            os._exit(error.exit_code)
        return error.exit_code
    except BrokenPipeError:
        console.say("")  # This finds the pipe closed, and drops what is still buffered for it.
        return RunFailure.exit_code
    except Interrupted as interruption:
        return _without_waiting(interruption.exit_code)
    except KeyboardInterrupt:
        return _without_waiting(128 + signal.SIGINT)
    return 0


@contextlib.contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0][:300]
        is_lack = isinstance(error, MemoryError) or re.search(r"(?i)out of memory|cannot allocate memory", reason)
        if isinstance(error, MaxloomError) or not is_lack:
            raise
        advice = "Lower the batch, the length or shuffle_buffer_size, or give the process more. Checkpoints are intact."
        raise RunFailure(f"There is too little memory{': ' if reason else '.'}{reason}\n{advice}") from None


def _without_waiting(exit_code: int) -> int:
    """Ends the process at once if a compile is under way. It cannot be stopped, and JAX would wait for it at exit."""
    if any(thread.name == COMPILER_THREAD for thread in threading.enumerate()):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_code)
    return exit_code


def _dispatch(arguments: Sequence[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name == "--version":
        print(f"maxloom {__version__}")
    elif name in _HELP_FLAGS:
        print("usage: maxloom NAME [CONFIG] key=value...\n")
        for command in _COMMANDS:
            print(f"  {command:32}{_help(command).splitlines()[0]}")
    elif name not in _COMMANDS:
        nearest = difflib.get_close_matches(name, _COMMANDS, n=1)
        raise Refusal(f"There is no command {name}. Try {nearest[0] if nearest else '--help'}.")
    elif _HELP_FLAGS.intersection(rest):
        print(f"usage: maxloom {name} [CONFIG] key=value...\n\n{_help(name)}\n")
        print(f"Main keys, with their defaults:\n{_main_keys(name)}\n\nAll keys are explained in {BASE}.")
    else:
        with _exiting_on_sigterm(), _with_plugins(Request.parse(rest)) as request:
            load(request)  # A typo is refused before the command imports JAX, which takes seconds.
            importlib.import_module(f"MaxText.commands.{name}").run(request)


def _with_plugins(request: Request) -> contextlib.AbstractContextManager[Request]:
    if not requested_plugins(request):
        return contextlib.nullcontext(request)
    from MaxText import plugins  # It imports JAX, which some commands do without.

    return plugins.loaded(request)


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Handles SIGTERM, which a container's first process would ignore. Training has its own handler, which saves."""

    def leave(number: int, _: object) -> None:
        raise Interrupted(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, leave)  # None if it was not set from Python.
            stack.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
        yield


def _help(name: str) -> str:
    return ast.get_docstring(_parsed(name)) or ""


def _main_keys(name: str) -> str:
    """Returns the command's `MAIN_KEYS`, each with its default and its meaning from base.yml."""
    assignments = [node for node in _parsed(name).body if isinstance(node, ast.Assign)]
    keys = next(ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "MAIN_KEYS")
    described = descriptions()
    indent = " " * _MEANING_COLUMN
    lines = []
    for key in keys:
        default, meaning = described[key]
        setting = f"  {key}={default}  "
        if len(setting) > _MEANING_COLUMN:
            lines.append(setting.rstrip())
            setting = ""
        lines += textwrap.wrap(
            meaning, _HELP_WIDTH, initial_indent=setting.ljust(_MEANING_COLUMN), subsequent_indent=indent
        )
    return "\n".join(lines)


def _parsed(name: str) -> ast.Module:
    """Returns the command's source. Importing it would import JAX, which is slow."""
    return ast.parse(_COMMANDS[name].read_text(encoding="utf-8"))
