"""Check and compile a job, then submit it through XPK, or print it as a JobSet for kubectl.

  maxloom launch recipes/llama2-7b-v5e-256 run_name=x base_output_directory=gs://BUCKET launch_image=IMAGE \\
    grain_train_files='gs://BUCKET/*.jsonl' tokenizer_path=gs://BUCKET/tokenizer.model launch_cluster=CLUSTER

Without launch_cluster, the JobSet is printed. launch_compile=false skips the compile.
"""

import contextlib
import json
import shutil
import subprocess
import sys
from typing import Any

import yaml

from MaxText import console
from MaxText.cluster import program
from MaxText.cluster.submission import Submission
from MaxText.errors import Refusal, RunFailure
from MaxText.parallel.hardware import GIB
from MaxText.parallel.topology import Topology
from MaxText.pyconfig import Config, Request, Trait, keys_with, load
from MaxText.pyconfig.files import ROOT
from MaxText.run import phases, train_evaluation
from MaxText.run.folder import RunFolder
from MaxText.run.planning import preview
from MaxText.run.planning.target import config_for_planning, find_target, jobs_without_data

MAIN_KEYS = (
    "run_name",
    "base_output_directory",
    "compile_topology",
    "launch_image",
    "launch_cluster",
    "launch_compile",
)
_XPK_KEYS = {"launch_project", "launch_zone", "launch_dry_run"}


def run(request: Request) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # Standard output is the manifest alone.
        config = load(request)
        _check(config)
        topology = Topology.from_keys(config.planning)
        submission = Submission(config.run.run_name, _command(config), topology, config.launch)
        xpk = shutil.which("xpk")
        if config.launch.launch_cluster and not xpk:
            raise Refusal("launch_cluster is set, but xpk is not on the PATH. Install it apart: pipx install xpk")
        _try_out(config_for_planning(request), topology)
    if not (xpk and config.launch.launch_cluster):
        print(yaml.safe_dump(submission.jobset(), sort_keys=False, width=sys.maxsize), end="")
    elif code := subprocess.run([xpk, *submission.xpk_arguments()], check=False).returncode:
        raise RunFailure(f"xpk ended with exit code {code}; its own message is above.")


def _check(config: Config) -> None:
    RunFolder.named(config.run)
    train_evaluation.check_keys(config)
    changed = config.changed()
    output = config.run.base_output_directory
    for key, example in (("compile_topology", "v5e-256"), ("launch_image", "the image built from the Dockerfile")):
        if key not in changed:
            raise Refusal(f"launch needs {key}, such as {example}.")
    if not changed.keys() & keys_with(Trait.NAMES_DATA):
        raise Refusal("No data is named. Set grain_train_files, or dataset_type=synthetic to time the job.")
    if "://" not in output and not output.startswith("/"):
        raise Refusal(f"base_output_directory={output} would be lost with the container. Use a gs:// folder.")
    if "://" not in output:
        console.warn(f"a restart resumes only if {output} is a volume that every host shares.")
    if config.data.hf_access_token:
        raise Refusal(
            "hf_access_token would be readable in the manifest. Give the pods HF_TOKEN from a Secret instead."
        )
    for_xpk = sorted(changed.keys() & _XPK_KEYS)
    if for_xpk and not config.launch.launch_cluster:
        raise Refusal(f"{for_xpk[0]} is for XPK. Set launch_cluster too, or leave it out to print the JobSet.")


def _try_out(config: Config, topology: Topology) -> None:
    """Builds the job for the topology, and compiles it where that is wanted and possible."""
    wanted = config.launch.launch_compile
    if config.planning.auto_config:
        if wanted:
            console.warn("the job is not compiled first, since auto_config=true chooses its layout when it starts.")
        return
    devices = topology.stand_ins() if topology.missing_compiler else find_target(config).devices
    jobs = jobs_without_data(config, devices)
    phases.check_all_are_reached(config, jobs[0].steps)
    if wanted and not topology.missing_compiler:
        _, compiled = preview.compile_ahead(jobs)
        console.say(f"The job compiles for {topology}. Peak memory: {program.peak_bytes(compiled) / GIB:.2f} GiB")
        return
    phases.describe(jobs)
    if wanted:
        console.warn(f"the job is not compiled first. That needs {topology.missing_compiler}")


def _command(config: Config) -> list[str]:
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
    return ["maxloom", "train", *(f"{key}={_as_argument(value)}" for key, value in sent.items())]


def _as_argument(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ": "), ensure_ascii=False)
