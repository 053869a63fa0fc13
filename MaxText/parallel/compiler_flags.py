"""Hands `compiler_flags` to the compiler that they are meant for.

A compiler reads its flags from the environment when it starts, and ends the process over one that it does not know. So
they are tried in another process first.
"""

import os
import subprocess
import sys
from collections.abc import Sequence

from MaxText import console
from MaxText.errors import Refusal

_TPU_PREFIXES = ("--xla_tpu_", "--xla_sc_", "--xla_jf_", "--megascale_")
_START_XLA = "import jax; jax.devices()"
_START_LIBTPU = "from jax.experimental import topologies; topologies.get_topology_desc('v5e:2x2', 'tpu')"


def variable(platform: str) -> str:
    """Returns the name of the environment variable that holds a platform's flags."""
    return "LIBTPU_INIT_ARGS" if platform == "tpu" else "XLA_FLAGS"


def in_environment(platform: str) -> dict[str, str]:
    """Returns the value of each flag that the compiler has been given, by its name without dashes."""
    flags = (flag.removeprefix("--").partition("=") for flag in os.environ.get(variable(platform), "").split())
    return {name: value for name, _, value in flags}


def add(flags: Sequence[str], platform: str) -> None:
    """Adds the flags to the environment. One that is there already keeps its value."""
    present = in_environment(platform)
    added = [flag for flag in flags if flag.removeprefix("--").partition("=")[0] not in present]
    if added:
        os.environ[variable(platform)] = " ".join([*os.environ.get(variable(platform), "").split(), *added])


def add_checked(flags: Sequence[str], platform: str) -> None:
    """Adds the flags that this platform's compiler takes. On a TPU host use `add`: a trial would claim the chips."""
    if platform != "tpu" and any(flag.startswith(_TPU_PREFIXES) for flag in flags):
        # Many of the TPU's flags have no telling prefix, so only those that name another platform stay.
        own = [flag for flag in flags if flag.startswith(("--xla_gpu_", "--xla_cpu_"))]
        console.warn_once(f"{len(flags) - len(own)} of the compiler_flags are for TPUs, and have no effect here.")
        flags = own
    if flags:
        _try_out(flags, platform)
    add(flags, platform)


def _try_out(flags: Sequence[str], platform: str) -> None:
    program = _START_LIBTPU if platform == "tpu" else _START_XLA
    environment = os.environ | {variable(platform): " ".join(flags), "JAX_PLATFORMS": "cpu"}
    trial = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    if trial.returncode == 0:
        return
    lines = trial.stderr.strip().splitlines()
    about_flags = [line for line in lines if "flag" in line.lower()]
    reason = (about_flags or lines[-1:] or ["it gave no reason"])[0].rpartition("] ")[2]
    raise Refusal(f"The compiler does not take these compiler_flags: {reason:.300}\nCorrect them, or leave them out.")
