"""A job as a script for `sbatch`. It saves on Slurm's warning signal, and requeues itself where a restart may help."""

import re
import shlex

from MaxText.errors import Refusal
from MaxText.parallel.topology import Topology
from MaxText.pyconfig.sections.cluster import LaunchKeys

_SECONDS_FOR_STRAGGLERS = 60  # After the first task has ended. Killing the others at once would hide its exit code.
_BODY = """\
trap : TERM  # The tasks get the signal too, and save.
srun --wait={wait} {command}
code=$?

# A busy controller drops calls, so each is repeated.
persist() {{
  for pause in 1 2 4 8 16 32 0; do
    "$@" && return
    sleep "$pause"
  done
  return 1
}}
state_of_job() {{
  squeue --noheader --format=%T --jobs="$SLURM_JOB_ID" | grep .
}}

# 0 is a finished run, and 2 a refusal. A job that is no longer running was cancelled, or Slurm requeues it anyway.
# Without an answer it counts as running, since Slurm kills a cancelled job while these calls are repeated.
if ((code != 0 && code != 2 && ${{SLURM_RESTART_COUNT:-0}} < {restarts})); then
  state=$(persist state_of_job) || state=RUNNING
  if [[ $state == RUNNING ]]; then
    persist scontrol requeue "$SLURM_JOB_ID" || echo "error: the job could not be requeued. Submit it again." >&2
  fi
fi
exit "$code"
"""


def script(name: str, command: list[str], topology: Topology | None, keys: LaunchKeys, log_folder: str) -> str:
    """Returns the script. Without a `topology`, `launch_options` must ask for the nodes and the tasks."""
    options = [f"--job-name={name}", "--requeue", "--open-mode=append", f"--signal=TERM@{keys.launch_grace_seconds}"]
    if log_folder:
        options.append(f"--output={log_folder.replace('%', '%%')}/slurm-%j.log")
    if topology:
        if topology.is_tpu:
            raise Refusal(f"Slurm jobs run on GPUs or CPUs, but compile_topology={topology}. Use xpk or jobset.")
        nodes = topology.hosts_per_slice * topology.slices
        options += [f"--nodes={nodes}", "--ntasks-per-node=1", f"--gpus-per-node={topology.chips_per_host}"]
        options += ["--exclusive", "--mem=0"]  # All of each node's cores and memory.
    if keys.launch_reservation:
        options.append(f"--reservation={keys.launch_reservation}")

    lines = ["#!/bin/bash", *map(_directive, [*options, *keys.launch_options]), ""]
    for variable, _, value in (entry.partition("=") for entry in keys.launch_env):
        lines.append(f"export {variable}={shlex.quote(value)}")
    for variable, _, file in (entry.partition("=") for entry in keys.launch_secrets):
        lines += [f"{variable}=$(cat -- {shlex.quote(file)}) || exit 2", f"export {variable}"]
    body = _BODY.format(wait=_SECONDS_FOR_STRAGGLERS, command=shlex.join(command), restarts=keys.launch_max_restarts)
    return "\n".join([*lines, body])


def _directive(option: str) -> str:
    """No shell reads these lines, but sbatch splits them at spaces."""
    if re.search(r'["\\\x00-\x1f]', option):
        raise Refusal(f"Slurm cannot take {option!r}: it has a quote, a backslash or a line break. Leave that out.")
    name, _, value = option.partition("=")
    return f'#SBATCH {name}="{value}"' if re.search(r"[\s'#]", value) else f"#SBATCH {option}"
