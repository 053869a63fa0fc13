"""Check and compile a job, then submit it through XPK or Slurm, or print it as a JobSet for kubectl.

  maxloom launch recipes/llama2-7b-v5e-256 run_name=x base_output_directory=gs://BUCKET launch_image=IMAGE \\
    grain_train_files='gs://BUCKET/*.jsonl' tokenizer_path=gs://BUCKET/tokenizer.model launch_cluster=CLUSTER
  maxloom launch recipes/llama2-7b-h100-8 run_name=x grain_train_files='/data/*.jsonl' tokenizer_path=/data/my.model \\
    launch_backend=slurm 'launch_options=[--partition=gpu,--time=24:00:00]'

With neither launch_cluster nor launch_backend, the JobSet is printed. launch_compile=false skips the compile.
With the keys of sweep, each trial is a job: of one Slurm array, or a JobSet or XPK workload of its own.
With ladder_flops, one job runs forecast.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import yaml

from MaxText import console, storage
from MaxText.errors import Refusal, RunFailure
from MaxText.experiments.forecast import requests_of_sizes
from MaxText.experiments.sweep import requests_of_variants
from MaxText.launch import slurm
from MaxText.launch.submission import Submission, job_name
from MaxText.model.families import family_of
from MaxText.parallel import runtime
from MaxText.parallel.hardware import GIB
from MaxText.parallel.topology import Topology
from MaxText.planning import elastic, hlo, preview
from MaxText.planning.target import find_target, start_alone
from MaxText.pyconfig import Config, Request, Trait, keys_with, load
from MaxText.pyconfig.files import ROOT
from MaxText.run.config import config_for_planning
from MaxText.storage import s3
from MaxText.store.run_store import RunStore
from MaxText.training import phases, sharing
from MaxText.training.optimizers import optimizer_of

MAIN_KEYS = (
    "run_name",
    "base_output_directory",
    "compile_topology",
    "launch_backend",
    "launch_image",
    "launch_cluster",
    "launch_options",
    "launch_env",
    "launch_secrets",
    "launch_compile",
)
_AWS_SECRETS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_HOW_CREDENTIALS_TRAVEL = {
    "xpk": "name a file on one of launch_volumes, with launch_env=[AWS_SHARED_CREDENTIALS_FILE=FILE]",
    "jobset": "name AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in launch_secrets",
    "slurm": "rely on this shell's AWS variables and on ~/.aws on the nodes, or name them in launch_secrets",
}
# The keys that only some back ends have a use for.
_BACKENDS_OF = {
    "launch_cluster": ("xpk",),
    "launch_project": ("xpk",),
    "launch_zone": ("xpk",),
    "launch_dry_run": ("xpk", "slurm"),
    "launch_options": ("xpk", "slurm"),
    "launch_image": ("xpk", "jobset"),
    "launch_volumes": ("xpk", "jobset"),
    "launch_secrets": ("jobset", "slurm"),
    "launch_reservation": ("jobset", "slurm"),
    "launch_min_nodes": ("slurm",),
    "launch_queue": ("jobset",),
}


def run(request: Request) -> None:
    config = load(request)
    # Standard output is the manifest alone. The job must not inherit the variables that the checks set.
    with contextlib.redirect_stdout(sys.stderr), runtime.as_guest():
        topology = Topology.from_keys(config.planning) if config.planning.compile_topology else None
        runs = _runs(request, config, topology)
        for own in map(load, runs):
            _check(own)
            family_of(own.model)  # A misspelled name is refused even if the job is not compiled here.
            optimizer_of(own.optimizer)
        if config.launch.backend == "slurm":
            counts = [set(_node_counts(own, topology)) for own in runs]
            submit = _for_slurm(config, topology, sorted(set.intersection(*counts), reverse=True))
        else:
            submit = _for_gke(config, topology)
        if topology:
            with sharing.programs() if _command_name(config) != "train" else contextlib.nullcontext():
                for own_request in runs:
                    _try_out(config_for_planning(own_request), topology)
        elif config.launch.launch_compile:
            _refuse_unchecked(config, "That needs compile_topology.")
    submit()


def _runs(request: Request, config: Config, topology: Topology | None) -> list[Request]:
    """Returns a request for each kind of run that the job trains."""
    if not config.experiments.ladder_flops:
        return requests_of_variants(request) if config.experiments.is_sweep else [request]
    if _asks_for_a_range(config) or config.launch.launch_min_nodes:
        raise Refusal("A ladder's batches follow the devices, so it cannot take a range of nodes. Ask for one number.")
    start_alone(config, topology)  # Counting a size's parameters takes a device.
    return requests_of_sizes(request, len(topology.stand_ins()) if topology else 1)


def _for_gke(config: Config, topology: Topology | None) -> Callable[[], None]:
    """Checks the job, and returns a function that hands it over."""
    if not topology:
        raise Refusal("launch needs compile_topology, such as v5e-256.")
    if not config.launch.launch_image:
        raise Refusal("launch needs launch_image, such as the image built from the Dockerfile.")
    name = config.run.run_name
    commands = {name: ["maxloom", *_command(config)]}
    if trials := _trials(config):
        commands = {f"{name}-{trial}": [*commands[name], f"sweep_trial={trial}"] for trial in range(trials)}
    ramdisk = config.checkpoint.local_checkpoint_directory
    submissions = [Submission(own, command, topology, config.launch, ramdisk) for own, command in commands.items()]
    output = config.run.base_output_directory
    if not submissions[0].outlives_pod(output):
        raise Refusal(
            f"base_output_directory={output} would be lost with the container, and every checkpoint in it.\n"
            "Use a gs:// or s3:// folder, or an absolute path on one of launch_volumes."
        )
    if config.launch.backend == "jobset":
        manifest = yaml.safe_dump_all(map(Submission.jobset, submissions), sort_keys=False, width=sys.maxsize)
        return lambda: print(manifest, end="")
    if not config.launch.launch_cluster:
        raise Refusal("launch_backend=xpk needs launch_cluster.")
    xpk = _program("xpk", "Install it apart: pipx install xpk")

    def submit() -> None:
        for submission in submissions:
            _call([xpk, *submission.xpk_arguments()])

    return submit


def _for_slurm(config: Config, topology: Topology | None, node_counts: Sequence[int]) -> Callable[[], None]:
    """As `_for_gke`. The job runs this Python in this folder, which the nodes must share."""
    folder = RunStore.path_of(config.run)
    if topology and node_counts and not config.recovery.planned_devices:
        config = config.override(planned_devices=len(topology.stand_ins()))
    if _asks_for_a_range(config) and not config.recovery.planned_devices:
        console.warn("On a range of nodes, the first start decides the global batch. Set planned_devices to fix it.")
    command = [sys.executable, "-m", "MaxText", *_command(config)]
    log_folder = "" if storage.is_remote(folder) else str(folder)
    name = job_name(config.run.run_name)
    script = slurm.script(name, command, topology, config.launch, log_folder, node_counts, _trials(config))
    if config.launch.launch_dry_run:
        return lambda: print(script, end="")
    sbatch = _program("sbatch", "Run this on a login node, or print the script with launch_dry_run=true.")

    def submit() -> None:
        try:
            storage.write(folder / "slurm.sh", script.encode())
        except OSError as error:
            raise Refusal(
                f"{folder} cannot be written: {storage.reason(error)}. Check base_output_directory."
            ) from None
        _call([sbatch], script)

    return submit


def _asks_for_a_range(config: Config) -> bool:
    return any(re.fullmatch(slurm.NODE_RANGE, option) for option in config.launch.launch_options)


def _node_counts(request: Request, topology: Topology | None) -> list[int]:
    """Returns the numbers of nodes, from all down to `launch_min_nodes`, on which the job fits by estimate."""
    least = load(request).launch.launch_min_nodes
    if not least:
        return []
    if not topology or topology.is_tpu:
        raise Refusal(
            "launch_min_nodes needs a compile_topology of GPUs. Or put --nodes=LEAST-MOST into launch_options."
        )
    config = config_for_planning(request)
    most = topology.hosts_per_slice * topology.slices
    if least >= most:
        raise Refusal(f"launch_min_nodes={least}, but compile_topology={topology} has {most} node(s). Lower it.")
    if config.planning.auto_config:
        raise Refusal("launch_min_nodes cannot check the layouts that auto_config chooses. Use plan's overrides.")
    counts = [most, *elastic.fewer_hosts(config, topology, least)]
    if len(counts) == 1:
        raise Refusal(f"The job fits on no fewer than {most} nodes. Leave launch_min_nodes out, or lower it.")
    console.say(f"By estimate, the job fits on {', '.join(map(str, counts))} nodes.")
    return counts


def _program(name: str, advice: str) -> str:
    if path := shutil.which(name):
        return path
    raise Refusal(f"{name} is not on the PATH. {advice}")


def _call(command: list[str], standard_input: str | None = None) -> None:
    # The arguments have these keys already, and a job that inherited the variables too would refuse them.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("M_")}
    if code := subprocess.run(command, input=standard_input, text=True, env=variables, check=False).returncode:
        raise RunFailure(f"{os.path.basename(command[0])} ended with exit code {code}; its own message is above.")


def _check(config: Config) -> None:
    RunStore.path_of(config.run)
    _check_s3(config)
    config.report_keys_idle_in_training()
    changed = config.changed()
    if not changed.keys() & keys_with(Trait.NAMES_DATA):
        raise Refusal("No data is named. Set grain_train_files, or dataset_type=synthetic to time the job.")
    if config.data.hf_access_token:
        raise Refusal(
            "hf_access_token would be readable in the manifest. Give the job HF_TOKEN from a Secret, by launch_secrets."
        )
    backend = config.launch.backend
    for key, backends in _BACKENDS_OF.items():
        if key in changed and backend not in backends:
            fix = "set launch_cluster" if backends[0] == "xpk" else f"set launch_backend={backends[0]}"
            raise Refusal(f"{key} is for {' and '.join(backends)}, but this is for {backend}. Leave it out, or {fix}.")


def _check_s3(config: Config) -> None:
    """Keeps secrets out of the manifest, and says how they reach a job that has none yet."""
    keys = config.launch
    advice = _HOW_CREDENTIALS_TRAVEL[keys.backend]
    for name in (entry.partition("=")[0] for entry in keys.launch_env):
        if name in _AWS_SECRETS:
            raise Refusal(f"{name} in launch_env would be readable in the manifest. Instead, {advice}.")
    uses = [str(value) for value in config.flat().values() if s3.SCHEME in str(value)]
    for value in uses:
        s3.check_name(value)
    sources = ("AWS_ACCESS_KEY_ID=", "AWS_SHARED_CREDENTIALS_FILE=", "AWS_PROFILE=", "AWS_ROLE_ARN=")
    if uses and not any(entry.startswith(sources) for entry in (*keys.launch_env, *keys.launch_secrets)):
        console.say(f"note: the job needs credentials for S3, and launch copies none. Give it a role, or {advice}.")


def _try_out(config: Config, topology: Topology) -> None:
    """Builds the job for the topology, and compiles it if that is wanted."""
    wanted = config.launch.launch_compile
    if config.planning.auto_config:
        if wanted:
            _refuse_unchecked(config, "With auto_config=true, it chooses its layout when it starts.")
        return
    devices = topology.stand_ins() if topology.missing_compiler else find_target(config).devices
    jobs = elastic.build_jobs(config, devices)
    phases.check_all_are_reached(config, jobs[0].steps)
    if wanted and not topology.missing_compiler:
        _, compiled = preview.compile_ahead(jobs)
        console.say(f"The job compiles for {topology}. Peak memory: {hlo.peak_bytes(compiled) / GIB:.2f} GiB")
        return
    phases.describe(jobs)
    if wanted:
        _refuse_unchecked(config, f"That needs {topology.missing_compiler}")


def _refuse_unchecked(config: Config, reason: str) -> None:
    """A job that does not fit would say so only after its wait in the queue. A dry run submits nothing."""
    message = f"The job cannot be compiled first. {reason}\nTo submit it unchecked, add launch_compile=false."
    if not config.launch.launch_dry_run:
        raise Refusal(message)
    console.warn(message)


def _command(config: Config) -> list[str]:
    return [_command_name(config), *_arguments(config)]


def _command_name(config: Config) -> str:
    if config.experiments.ladder_flops:
        return "forecast"
    return "sweep" if config.experiments.is_sweep else "train"


def _trials(config: Config) -> int:
    """Returns the number of a sweep's jobs, or 0 for one job."""
    keys = config.experiments
    return keys.trial_count if _command_name(config) == "sweep" and keys.sweep_trial == -1 else 0


def _arguments(config: Config) -> list[str]:
    """Returns every setting as an argument, since the image has none of the user's YAML files."""
    name = config.run.model_name
    model_name = name if (ROOT / "configs" / "models" / f"{name}.yml").exists() else "default"
    usual = load(Request(overrides={"model_name": model_name}))
    usual_keys = usual.flat()
    # A key that is set to its default is sent too: it wins over `auto`, and over what loaded weights imply.
    sent = {
        key: value
        for key, value in config.flat().items()
        if (value != usual_keys[key] or key in config.given - usual.given) and key not in keys_with(Trait.LAUNCH_ONLY)
    }
    sent["model_name"] = model_name
    if path := sent.get("tokenizer_path"):
        sent["tokenizer_path"] = path.removeprefix(f"{ROOT}/")
    return [f"{key}={_as_argument(value)}" for key, value in sent.items()]


def _as_argument(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ": "), ensure_ascii=False)
