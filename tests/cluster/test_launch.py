import os
import shutil
import subprocess

import pytest
import yaml

from MaxText import cli
from MaxText.cluster.submission import Submission
from MaxText.parallel.topology import Topology
from MaxText.pyconfig import Request, load
from tests import kit
from tests.cluster.compilers import SMALL, marked, needs_tpu_compiler

AWKWARD = 'it\'s "$(HOME)" $$ `id`; {x}\n- y: ü #'
JOB = {
    "run_name": "My Run",
    "base_output_directory": "gs://bucket",
    "launch_image": "registry.example/maxloom",
    "dataset_type": "synthetic",
    "prompt": AWKWARD,
    "launch_compile": False,
}
RECIPES = sorted(path.stem for path in (kit.ROOT / "configs" / "recipes").glob("*.yml"))


def launch(recipe, exit_code=0, **keys):
    assert cli.main(["launch", f"recipes/{recipe}", *kit.arguments(JOB | keys)]) == exit_code


@pytest.fixture(autouse=True)
def private_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # A recipe's compiler flags must not outlive the test.


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_manifests_command_gives_the_config_back(recipe, capsys):
    launch(recipe, compile_topology_num_slices=2, launch_max_restarts=7)
    jobset = yaml.safe_load(capsys.readouterr().out)
    container = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"][0]
    sent = load(Request.parse([word.replace("$$", "$") for word in container["command"][2:]])).flat()
    wanted = load(Request(f"recipes/{recipe}", JOB)).flat()
    assert {key for key in wanted if sent[key] != wanted[key]} == {"compile_topology", "launch_image", "launch_compile"}
    assert (jobset["spec"]["failurePolicy"]["maxRestarts"], container["image"]) == (7, JOB["launch_image"])


def test_text_stays_text_in_xpks_shell_command():
    keys = kit.config(launch_cluster="c", launch_project="p", launch_zone="z").launch
    arguments = Submission("x", ["printf", "%s", AWKWARD], Topology("v5e", 16), keys).xpk_arguments()
    assert {"--cluster=c", "--project=p", "--zone=z", "--tpu-type=v5litepod-16"} <= set(arguments)
    command = arguments[-1].removeprefix("--command=")
    assert subprocess.run(["bash", "-c", command], capture_output=True, text=True).stdout == AWKWARD
    assert not set(command) & set('\n"(`{#')


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ici_tensor_parallelism": 3}, "does not fit"),
        ({"base_output_directory": "runs"}, "lost with the container"),
        ({"hf_access_token": "hf_secret"}, "from a Secret"),
        ({"launch_dry_run": True}, "launch_cluster"),
    ],
)
def test_a_bad_job_is_not_submitted(keys, message, capsys):
    launch("llama2-7b-h100-8", 2, **keys)
    captured = capsys.readouterr()
    assert message in captured.err
    assert not captured.out and "hf_secret" not in captured.err


@marked(needs_tpu_compiler)
def test_a_job_is_compiled_before_it_is_submitted(capsys):
    def exit_code(**keys):
        small = kit.TINY | SMALL | {"compile_topology": "v5e-4", "opt_type": "sgd", "launch_compile": True}
        return cli.main(["launch", *kit.arguments(JOB | small | keys)])

    assert exit_code(per_device_batch_size=1) == 0
    captured = capsys.readouterr()
    assert "The job compiles for v5e-4" in captured.err
    assert yaml.safe_load(captured.out)["kind"] == "JobSet"

    assert exit_code(per_device_batch_size=512, base_mlp_dim=65536, remat_policy="minimal") == 2
    captured = capsys.readouterr()
    assert "The step does not fit: each device needs" in captured.err
    assert "at least" not in captured.err  # It is the compiler's figure.
    assert not captured.out


@pytest.mark.peer
@pytest.mark.skipif(
    not (shutil.which("xpk") and shutil.which("kubernetes-validate")), reason="needs xpk and kubernetes-validate"
)
@pytest.mark.parametrize("recipe", ["llama2-7b-v5e-256", "llama3.1-70b-tpu7x-128", "llama3.1-70b-h100-64"])
def test_xpk_and_the_kubernetes_schema_accept(recipe, tmp_path, capfd):
    launch(recipe, launch_cluster="c", launch_project="p", launch_zone="us-central1-a", launch_dry_run=True)
    assert "kind: JobSet" in (output := capfd.readouterr().out)
    assert "maxloom train" in output
    launch(recipe)
    job = yaml.safe_load(capfd.readouterr().out)["spec"]["replicatedJobs"][0]["template"]
    (tmp_path / "job.yaml").write_text(
        yaml.safe_dump({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "x"}} | job)
    )
    checked = subprocess.run(["kubernetes-validate", "--strict", tmp_path / "job.yaml"], capture_output=True, text=True)
    assert checked.returncode == 0 and "passed for resource job" in checked.stdout, checked.stdout
