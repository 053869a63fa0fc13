"""Profiles a few steps, once or periodically."""

import contextlib
import ctypes
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
from etils import epath

from MaxText import activity, console, storage
from MaxText.errors import Refusal, RunFailure
from MaxText.parallel import hosts
from MaxText.pyconfig.sections.telemetry import TelemetryKeys

_CUDA_RUNTIMES = ("libcudart.so", "libcudart.so.13", "libcudart.so.12")


class Profiler:
    """Starts and stops a profile around the steps that the profiler keys name."""

    def __init__(self, keys: TelemetryKeys, run: epath.Path, on_failure: Callable[[Exception], None]) -> None:
        self._keys = keys
        self._folder = run / "tensorboard"
        self._on_failure = on_failure
        self._enabled = bool(keys.profiler) and (hosts.is_first() or keys.upload_all_profiler_results)
        self._cuda = _cuda_runtime() if keys.profiler == "nsys" else None
        self._first_step: int | None = None  # Where the first profile begins; set at the attempt's first step.
        self._running = contextlib.ExitStack()
        self._profile_is_owed = self._enabled

    def around(self, step: int, wait: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
        """Returns a context for the dispatch of a step. `wait` returns when the device is idle."""
        return self._around(step, wait) if self._enabled else contextlib.nullcontext()

    def close(self) -> None:
        """Ends a profile that is running, and warns if steps ran but none was profiled."""
        self._running.close()
        if self._profile_is_owed and self._first_step is not None:
            self._profile_is_owed = False
            skipped = self._keys.skip_first_n_steps_for_profiler
            console.warn(f"No profile was taken: the run ended within skip_first_n_steps_for_profiler={skipped}.")

    @contextlib.contextmanager
    def _around(self, step: int, wait: Callable[[], object]) -> Iterator[None]:
        keys = self._keys
        if self._first_step is None:  # Each attempt warms up anew, so the skipped steps count from its start.
            self._first_step = step + keys.skip_first_n_steps_for_profiler
        steps_into_profile = step - self._first_step
        if steps_into_profile > 0 and keys.profile_periodically_period > 0:
            steps_into_profile %= keys.profile_periodically_period
        if steps_into_profile == 0:
            if keys.profile_cleanly:
                wait()
            self._profile_is_owed = False
            self._running.enter_context(self._nsys() if self._cuda else self._xplane(step))
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
        if steps_into_profile == keys.profiler_steps - 1:
            if keys.profile_cleanly:
                wait()
            with activity.doing(activity.SAVING):
                self._running.close()

    @contextlib.contextmanager
    def _xplane(self, step: int) -> Iterator[None]:
        """Traces into a scratch folder and then copies, since JAX picks its own names and cannot write to a bucket."""
        target = self._folder / "plugins" / "profile" / f"step_{step}"
        with tempfile.TemporaryDirectory() as scratch:
            with jax.profiler.trace(scratch):
                yield
            try:
                for name in storage.files(epath.Path(scratch)):
                    file = epath.Path(scratch) / name
                    storage.write(target / f"host{jax.process_index()}_{file.name}", file.read_bytes())
            except Exception as error:  # Storage clients share no base class.
                self._on_failure(RunFailure(f"{target} could not be written: {storage.reason(error)}"))
                return
        console.say(f"profile: written to {target}")

    @contextlib.contextmanager
    def _nsys(self) -> Iterator[None]:
        """Marks the range that `nsys profile --capture-range=cudaProfilerApi` records."""
        cuda: Any = self._cuda
        if code := cuda.cudaProfilerStart():
            console.warn(f"cudaProfilerStart failed with CUDA error {code}, so nsys records nothing.")
        yield
        cuda.cudaProfilerStop()


def _cuda_runtime() -> Any:
    for name in _CUDA_RUNTIMES:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    raise Refusal("profiler=nsys needs NVIDIA's CUDA runtime, libcudart, which was not found. Use profiler=xplane.")
