"""Check each kernel and mesh axis on this machine's devices, time the candidates, and print the keys to use.

  maxloom selftest
  maxloom selftest model_name=llama3.1-8b max_target_length=8192

Attention is timed at the length and the heads that the keys give. On a pod, run it on every host. It starts no check
after four and a half minutes, and exits with 1 if any result is wrong.
"""

import time

import jax

from MaxText import console
from MaxText.errors import Refusal, RunFailure
from MaxText.kernels import race
from MaxText.parallel import hosts, runtime
from MaxText.planning.selftest import Check, kernel_checks, mesh_checks
from MaxText.pyconfig import Request, load

MAIN_KEYS = ("model_name", "max_target_length", "dtype")
_SECONDS = 270


def run(request: Request) -> None:
    started = time.monotonic()
    config = load(request)
    if config.planning.compile_topology:
        raise Refusal("selftest runs on the devices that are here. Leave compile_topology out.")
    devices = runtime.start(config.runtime)
    console.say(f"devices: {len(devices)} x {devices[0].device_kind}, under JAX {jax.__version__}")
    checks = [*kernel_checks(config, jax.local_devices()[0]), *mesh_checks(config, devices)]
    wrong = []
    not_run = []
    timed: dict[str, dict[str, float]] = {}  # By contest, the seconds of each right candidate's keys.
    for check in sorted(checks, key=lambda check: check.is_optional):  # What runs by default comes first.
        if any(hosts.gather(time.monotonic() - started > _SECONDS)):
            not_run.append(check.name)
            continue
        verdict, seconds = _try(check)
        verdicts = hosts.gather(verdict)
        if "WRONG" in verdicts:
            wrong.append(f"{check.name} on host {verdicts.index('WRONG')}" if len(verdicts) > 1 else check.name)
        elif check.contest and seconds:
            timed.setdefault(check.contest, {})[check.keys] = seconds
    if len(devices) == 1:
        console.say("note: with one device, there is no mesh axis to check.")
    if not_run:
        console.warn(f"the time ran out before these were checked: {'; '.join(not_run)}.")
    console.say("Keys to use:\n" + " ".join(sorted(map(race.fastest, timed.values()))))
    if wrong:
        raise RunFailure(f"These give wrong results here, or fail. Do not train with them: {'; '.join(wrong)}.")


def _try(check: Check) -> tuple[str, float | None]:
    """Runs the check and prints its line. Returns ok, skipped or WRONG, and its time if it has one."""
    try:
        error, seconds, remark = check.run()
    except Exception as failure:  # A kernel can fail in any way, and the other checks are still wanted.
        verdict = "skipped" if check.is_optional else "WRONG"
        console.say(f"{verdict:8}{check.name:42}{' '.join(str(failure).split()):.200}")
        return verdict, None
    verdict = "ok" if error <= check.tolerance else "WRONG"
    duration = f"{1000 * seconds:10.2f} ms  " if seconds else ""
    console.say(f"{verdict:8}{check.name:42}error {error:.1e}{duration}{remark}")
    return verdict, seconds
