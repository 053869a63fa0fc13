"""Check a job, then submit it through XPK, or print it as a JobSet for kubectl.

  maxloom launch recipes/llama2-7b-v5e-256 run_name=x base_output_directory=gs://BUCKET launch_image=IMAGE \\
    grain_train_files='gs://BUCKET/*.jsonl' tokenizer_path=gs://BUCKET/tokenizer.model launch_cluster=CLUSTER

Without launch_cluster, the JobSet is printed.
"""

import contextlib
import json
import shutil
import subprocess
import sys
from typing import Any

import yaml

from MaxText import console
from MaxText.cluster.submission import Submission
from MaxText.errors import Refusal, RunFailure
from MaxText.parallel.topology import Topology
from MaxText.pyconfig import Config, Request, Trait, keys_with, load
from MaxText.pyconfig.files import ROOT
from MaxText.run.folder import RunFolder
from MaxText.run.planning.search import find_target, for_planning, job_without_data


def run(request: Request) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # Standard output is the manifest alone.
        config = load(request)
        _check(config)
        topology = Topology.from_keys(config.planning)
        devices = find_target(config).devices if topology.can_compile else topology.stand_ins()
        if not config.planning.auto_config:
            job_without_data(for_planning(request), devices).describe()
    submission = Submission(config.run.run_name, _command(config), topology, config.launch)
    if not config.launch.launch_cluster:
        print(yaml.safe_dump(submission.jobset(), sort_keys=False, width=sys.maxsize), end="")
        return
    if not (xpk := shutil.which("xpk")):
        raise Refusal("launch_cluster is set, but xpk is not on the PATH. Install it apart: pipx install xpk")
    if code := subprocess.run([xpk, *submission.xpk_arguments()], check=False).returncode:
        raise RunFailure(f"xpk ended with exit code {code}; its own message is above.")


def _check(config: Config) -> None:
    RunFolder.named(config.run)
    changed, output = config.changed(), config.run.base_output_directory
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
    if not config.launch.launch_cluster:
        for key in changed.keys() & {"launch_project", "launch_zone", "launch_dry_run"}:
            raise Refusal(f"{key} is for XPK. Set launch_cluster too, or leave it out to print the JobSet.")


def _command(config: Config) -> list[str]:
    """Every setting as an argument, since the image has none of the user's YAML files."""
    here = keys_with(Trait.LAUNCH_ONLY)
    keys = config.flat()
    preset = load(Request(overrides={"model_name": config.run.model_name})).flat() if _packaged(config) else None
    usual = preset or load(Request()).flat()
    sent = {key: value for key, value in keys.items() if value != usual[key] and key not in here}
    sent |= {"model_name": keys["model_name"] if preset else "default"}
    if path := sent.get("tokenizer_path"):
        sent["tokenizer_path"] = path.removeprefix(f"{ROOT}/")
    return ["maxloom", "train", *(f"{key}={_as_argument(value)}" for key, value in sent.items())]


def _packaged(config: Config) -> bool:
    return (ROOT / "configs" / "models" / f"{config.run.model_name}.yml").exists()


def _as_argument(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ": "), ensure_ascii=False)
