"""Runs the compiler on a program, and turns what goes wrong there into messages."""

import contextlib
import contextvars
import functools
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax

from MaxText import activity, private
from MaxText.errors import COMPILER_THREAD, MaxloomError, Refusal
from MaxText.kernels.devices import compiler_options
from MaxText.parallel import described_gpu
from MaxText.parallel.hardware import GIB

_side_job: contextvars.ContextVar[Callable[[], object] | None] = contextvars.ContextVar("side_job", default=None)
_UNITS = {"K": 2**10, "M": 2**20, "G": GIB, "T": 2**40}


class OutOfMemory(Refusal):
    """A program needs more than the memory of a device."""

    def __init__(self, needed: float, limit: float | None = None, at_least: bool = False) -> None:
        self.needed = needed  # Bytes on each device.
        amount = f"{'at least ' if at_least else ''}{needed / GIB:,.2f} GiB"
        super().__init__(
            f"The step does not fit: each device needs {amount}{f', and has {limit / GIB:,.2f}' if limit else ''}.\n"
            "Lower per_device_batch_size or max_target_length, use more devices, or let `maxloom plan` find a layout."
        )


class CompilerError(Refusal):
    """The compiler has rejected a program for another reason than its size."""


@contextlib.contextmanager
def in_background(work: Callable[[], object]) -> Iterator[None]:
    """Calls `work` once: as soon as the compiler runs, which leaves Python idle, or else at the end."""
    once = functools.cache(work)
    token = _side_job.set(once)
    try:
        yield
    finally:
        _side_job.reset(token)
    once()


def compile_program(
    trace: Callable[[], Any], device: Any, options: dict[str, Any] | None = None, use_cache: bool = True
) -> Any:
    """Compiles what `trace` returns for devices like this one, which may be only described."""
    with described_gpu.lowering_for(device), activity.doing(activity.COMPILING):
        # Other errors in tracing come from Python code, which may be a user's, and keep their tracebacks.
        with _explained(device, NotImplementedError):
            traced = trace()
        with _explained(device, Exception):
            lowered = traced.lower()

    def run() -> Any:
        with contextlib.nullcontext() if use_cache else private.without_compilation_cache():
            return lowered.compile(compiler_options(device) | (options or {}))

    with _explained(device, jax.errors.JaxRuntimeError), activity.doing(activity.COMPILING):
        return _interruptibly(run)


@contextlib.contextmanager
def _explained(device: Any, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except MaxloomError:
        raise
    except kind as error:
        text = str(error).strip()
        used = re.search(r"RESOURCE_EXHAUSTED.*?([\d.]+) ?([KMGT])", text, re.DOTALL)
        # The first memory that is named is the one that has run out. VMEM and SMEM are a kernel's own fast ones.
        memory = re.search(r"(?i)(?<![a-z])(hbm|[vs]mem)(?![a-z])", text)
        is_kernel_memory = memory is not None and memory[1].lower() != "hbm"
        if used and not is_kernel_memory:
            raise OutOfMemory(float(used[1]) * _UNITS[used[2]]) from None
        reason = " ".join(text.split())[:400] or type(error).__name__
        advice = "Try attention=blockwise, another mesh, or fewer compiler_flags. dump_hlo=true keeps the program."
        if is_kernel_memory:
            advice = "Lower the sa_block_* keys, or add --xla_tpu_scoped_vmem_limit_kib=N to compiler_flags."
        raise CompilerError(f"The compiler for {device.device_kind} rejects this job: {reason}\n{advice}") from None


def _interruptibly(work: Callable[[], Any]) -> Any:
    """Runs native code in another thread, since Python handles no signal in a thread that is inside such code."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name=COMPILER_THREAD, daemon=True)
    thread.start()
    if side_job := _side_job.get():
        side_job()
    while thread.is_alive():
        thread.join(0.1)  # A signal that another thread has received wakes no wait.
    return result.result()
