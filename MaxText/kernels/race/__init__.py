"""Checks kernels against a float32 reference on the device at hand, times them, and takes the fastest right one."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from etils import epath

from MaxText import console, storage
from MaxText.errors import Refusal, RunFailure
from MaxText.kernels.race.trial import Trial
from MaxText.parallel import hosts

# A candidate must be this much faster than one before it in the order, so that noise does not change the choice.
_CLEAR_GAIN = 1.1
_SECONDS_TO_HANG = 600


@dataclasses.dataclass(frozen=True)
class Contest:
    """The candidates for one key."""

    key: str
    names: Sequence[str]  # In the order that settles near ties.
    trials: Mapping[Trial, int]  # Each with how often the model has it.
    reserve: str = ""  # A slow candidate, which runs only if none of the others is right.


class Result(NamedTuple):
    """What has become of one candidate. One with a fault is left out."""

    error: float = 0.0
    seconds: float = 0.0
    fault: str = ""


def winner(contest: Contest, marks: epath.Path | None = None) -> str:
    """Prints a line for each candidate, and returns the one to use. All hosts call it, and all get the same answer.

    While a candidate runs, a file in the folder `marks` names it. So a later start knows if it has ended the process.
    """
    results = {name: _on_all_hosts(contest, name, marks) for name in contest.names}
    if contest.reserve and all(result.fault for result in results.values()):
        results[contest.reserve] = _on_all_hosts(contest, contest.reserve, marks)
    chosen = fastest({name: result.seconds for name, result in results.items() if not result.fault})
    for name, (error, seconds, fault) in results.items():
        outcome = f"left out: {fault}" if fault else f"{1000 * seconds:9.2f} ms   error {error:.1e}"
        console.say(f"{'*' if name == chosen else ' '} {f'{contest.key}={name}':28}{outcome}")
    if not chosen:
        raise Refusal(
            f"No candidate for {contest.key} is right on this device. Run `maxloom selftest` to check the device.\n"
            f"To train with a kernel that has not been checked, name it with {contest.key}=NAME."
        )
    return chosen


def fastest(seconds: Mapping[str, float]) -> str:
    """Returns the first that no other clearly beats, or nothing if there is none."""
    return next((name for name, own in seconds.items() if own <= _CLEAR_GAIN * min(seconds.values())), "")


def attempt(contest: Contest, name: str) -> Result:
    """Runs one candidate on this host. The seconds are those of a forward and a backward pass of every trial."""
    errors = []
    seconds = 0.0
    for trial, count in contest.trials.items():
        try:
            error, own_seconds = trial.measure(name)
        except Exception as failure:  # A kernel can fail in any way.
            cause = " ".join(str(failure).split())[:200] or type(failure).__name__
            _check_the_device(f"{contest.key}={name}", cause)
            return Result(fault=f"it does not compile or run here: {cause}")
        if not error <= trial.tolerance:  # That includes NaN.
            return Result(error, fault=f"it is wrong, with an error of {error:.1e} where {trial.tolerance} is allowed")
        errors.append(error)
        seconds += count * own_seconds
    return Result(max(errors), seconds)


def _on_all_hosts(contest: Contest, name: str, marks: epath.Path | None) -> Result:
    """A candidate is left out if it fails on any host, and is as fast as on the slowest."""
    label = f"{contest.key}={name}"
    if marks and (mark := hosts.from_first(_earlier_mark, marks, label)):
        return Result(fault=f"it ended the process on an earlier attempt. To try it again, remove {mark}")
    with _marked(marks / f"{label}.{hosts.place()[0]}" if marks else None), _ending_a_hang(label):
        own = attempt(contest, name)
    results = [Result(*result) for result in hosts.gather(own)]
    for host, result in enumerate(results):
        if result.fault:
            return result._replace(fault=f"on host {host}, {result.fault}") if len(results) > 1 else result
    return Result(max(result.error for result in results), max(result.seconds for result in results))


def _earlier_mark(marks: epath.Path, label: str) -> str:
    return next((str(file) for file in storage.children(marks) if file.name.rpartition(".")[0] == label), "")


@contextlib.contextmanager
def _marked(mark: epath.Path | None) -> Iterator[None]:
    """The mark stays if the process dies or the device is lost. A signal that Python sees is not the kernel's fault."""
    if mark is None:
        yield
        return
    storage.write(mark, b"The kernel in this file's name was running. While the file is here, it is left out.\n")
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        mark.unlink()
        raise
    mark.unlink()


@contextlib.contextmanager
def _ending_a_hang(label: str) -> Iterator[None]:
    """A kernel that waits for ever cannot be interrupted, so the process ends, and its mark stays."""

    def end() -> None:
        console.fail(f"{label} has not finished its check after {_SECONDS_TO_HANG} s. Run the same command again.")
        os._exit(RunFailure.exit_code)

    timer = threading.Timer(_SECONDS_TO_HANG, end)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _check_the_device(label: str, cause: str) -> None:
    """After a bad address in one kernel, CUDA refuses all further work in that process."""
    try:
        jax.block_until_ready(jnp.ones(8).sum())
    except jax.errors.JaxRuntimeError:
        raise RunFailure(f"{label} has left the device unusable: {cause}\nRun the same command again.") from None
