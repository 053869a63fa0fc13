"""A job as a script for `sbatch`. It saves on Slurm's warning signal, and requeues itself where a restart may help."""

import re
import shlex
from collections.abc import Sequence

from MaxText.errors import Refusal
from MaxText.parallel.health import FAILED_NODES_FILE
from MaxText.parallel.topology import Topology
from MaxText.pyconfig.sections.cluster import LaunchKeys

NODE_RANGE = r"--nodes=\d+-\d+"
# After the first task has ended. Killing the others at once would hide its exit code, and a frozen one never ends.
_SECONDS_FOR_STRAGGLERS = 10
_FEWER_NODES = """\
# The job takes the most nodes that its mesh can use.
for nodes in {counts}; do
  ((nodes <= SLURM_JOB_NUM_NODES)) && break
done
"""
_BODY = """\
trap : TERM  # The tasks get the signal too, and save.
{failed_file}=$(mktemp)
export {failed_file}
srun {options} {command}
code=$?
failed_nodes=$(<"${failed_file}")
rm -f "${failed_file}"

job={job}

# A busy controller drops calls, so each is repeated.
persist() {{
  for pause in 1 2 4 8 16 32 0; do
    "$@" && return
    sleep "$pause"
  done
  return 1
}}
state_of_job() {{
  squeue --noheader --format=%T --jobs="$job" | grep .
}}

# 0 is a finished run, and 2 a refusal. A job that is no longer running was cancelled, or Slurm requeues it anyway.
# Without an answer it counts as running, since Slurm kills a cancelled job while these calls are repeated.
if ((code != 0 && code != 2 && ${{SLURM_RESTART_COUNT:-0}} < {restarts})); then
  state=$(persist state_of_job) || state=RUNNING
  if [[ $state == RUNNING ]]; then
    persist scontrol requeue "$job" || echo "error: the job could not be requeued. Submit it again." >&2
    if [[ $failed_nodes ]]; then  # Only a job that waits may change its nodes.
      excluded=$(squeue --noheader --format=%x --jobs="$job")
      persist scontrol update JobId="$job" ExcNodeList="${{excluded:+$excluded,}}$failed_nodes"
    fi
  fi
fi
exit "$code"
"""


def script(
    name: str,
    command: list[str],
    topology: Topology | None,
    keys: LaunchKeys,
    log_folder: str,
    node_counts: Sequence[int] = (),
    trials: int = 0,
) -> str:
    """Returns the script. Without a `topology`, `launch_options` must ask for the nodes and the tasks.

    `node_counts` has the numbers of nodes that the job can run on, largest first, if it may take fewer than all.
    With `trials`, it is an array, and each of its jobs trains one trial of a sweep.
    """
    options = [f"--job-name={name}", "--requeue", "--open-mode=append", f"--signal=TERM@{keys.launch_grace_seconds}"]
    if trials:
        options.append(f"--array=0-{trials - 1}")
    if log_folder:
        options.append(f"--output={log_folder.replace('%', '%%')}/slurm-{'%A_%a' if trials else '%j'}.log")
    if topology:
        if topology.is_tpu:
            raise Refusal(f"Slurm jobs run on GPUs or CPUs, but compile_topology={topology}. Use xpk or jobset.")
        nodes = topology.hosts_per_slice * topology.slices
        wanted = f"{node_counts[-1]}-{nodes}" if node_counts else nodes
        options += [f"--nodes={wanted}", "--ntasks-per-node=1", f"--gpus-per-node={topology.chips_per_host}"]
        options += ["--exclusive", "--mem=0"]  # All of each node's cores and memory.
    if keys.launch_reservation:
        options.append(f"--reservation={keys.launch_reservation}")

    options += keys.launch_options
    srun_options = [f"--wait={_SECONDS_FOR_STRAGGLERS}"]
    if any(re.fullmatch(NODE_RANGE, option) for option in options):
        # With a number of tasks for each node, sbatch gives the job only the fewest nodes of the range.
        srun_options += [shlex.quote(option) for option in options if option.startswith("--ntasks-per-node=")]
        options = [option for option in options if not option.startswith("--ntasks-per-node=")]

    lines = ["#!/bin/bash", *map(_directive, options), ""]
    for variable, _, value in (entry.partition("=") for entry in keys.launch_env):
        lines.append(f"export {variable}={shlex.quote(value)}")
    for variable, _, file in (entry.partition("=") for entry in keys.launch_secrets):
        lines += [f"{variable}=$(cat -- {shlex.quote(file)}) || exit 2", f"export {variable}"]
    if node_counts:
        lines.append(_FEWER_NODES.format(counts=" ".join(map(str, node_counts))))
        srun_options.append('--nodes="$nodes"')
    job = "$SLURM_JOB_ID"
    if trials:
        lines.append("export M_SWEEP_TRIAL=$SLURM_ARRAY_TASK_ID")
        job = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"  # One job's plain id stands for the whole array too.
    body = _BODY.format(
        job=job,
        options=" ".join(srun_options),
        command=shlex.join(command),
        restarts=keys.launch_max_restarts,
        failed_file=FAILED_NODES_FILE,
    )
    return "\n".join([*lines, body])


def _directive(option: str) -> str:
    """No shell reads these lines, but sbatch splits them at spaces."""
    if re.search(r'["\\\x00-\x1f]', option):
        raise Refusal(f"Slurm cannot take {option!r}: it has a quote, a backslash or a line break. Leave that out.")
    name, _, value = option.partition("=")
    return f'#SBATCH {name}="{value}"' if re.search(r"[\s'#]", value) else f"#SBATCH {option}"
