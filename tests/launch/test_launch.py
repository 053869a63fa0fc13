import os
import re
import shutil
import subprocess
import tomllib
from unittest import mock

import pytest
import yaml

from MaxText import cli
from MaxText.errors import Refusal
from MaxText.launch import slurm
from MaxText.launch.submission import Submission
from MaxText.parallel.topology import Topology
from MaxText.pyconfig import Request, load
from MaxText.run.config import config_for_training
from tests import kit
from tests.planning.compilers import SMALL, marked, needs_tpu_compiler

AWKWARD = 'it\'s "$(HOME)" $$ `id`; {x}\n- y: ü #'
JOB = {
    "run_name": "My Run",
    "base_output_directory": "gs://bucket",
    "launch_image": "registry.example/maxloom",
    "dataset_type": "synthetic",
    "prompt": AWKWARD,
    "launch_compile": False,
}
EXTRAS = {
    "launch_env": [f"NOTE={AWKWARD}"],
    "launch_secrets": ["HF_TOKEN=hub/token"],
    "launch_volumes": ["corpus:/data"],
    "launch_grace_seconds": 77,
    "launch_reservation": "ours",
    "enable_emergency_checkpoint": True,
    "local_checkpoint_directory": "/local",
    "local_checkpoint_period": 10,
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


def pod_of(jobset):
    return yaml.safe_load(jobset)["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]


def test_s3_paths_travel_as_they_are_and_secrets_do_not(capsys, monkeypatch):
    monkeypatch.setattr("MaxText.storage.s3._probe", lambda *_: pytest.fail("Only the job may be able to reach it."))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    launch("llama2-7b-v5e-256", base_output_directory="s3://looms/runs")
    out, err = capsys.readouterr()
    assert "base_output_directory=s3://looms/runs" in pod_of(out)["containers"][0]["command"]
    assert "AWS_SECRET_ACCESS_KEY in launch_secrets" in err and "hush" not in out + err
    for keys in ({"launch_env": ["AWS_SECRET_ACCESS_KEY=hush"]}, {"base_output_directory": "s3://me:hush@looms"}):
        launch("llama2-7b-v5e-256", 2, **keys)
        assert "hush" not in "".join(capsys.readouterr())


def test_the_pod_gets_secrets_variables_volumes_and_a_grace_period(capsys):
    launch("llama2-7b-v5e-256", **EXTRAS)
    pod = pod_of(capsys.readouterr().out)
    [container] = pod["containers"]
    secret = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    assert container["env"] == [{"name": "NOTE", "value": AWKWARD.replace("$", "$$")}, secret]
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/data", "/local", "/dev/shm"]
    assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "corpus"} and "hostPath" in pod["volumes"][1]
    assert (
        pod["terminationGracePeriodSeconds"] == 77
        and pod["nodeSelector"]["cloud.google.com/reservation-name"] == "ours"
    )
    assert "checkpoint_period_seconds=1800.0" in container["command"]


def test_a_key_at_its_default_still_beats_what_the_weights_imply(tmp_path, capsys):
    weights = kit.train(tmp_path, dropout_rate=0.1, steps=1).folder
    keys = JOB | {
        "compile_topology": "v5e-4",
        "load_parameters_path": weights,
        "dropout_rate": 0,
        "sharding_tolerance": 9,
    }
    capsys.readouterr()
    assert cli.main(["launch", *kit.arguments(keys)]) == 0
    command = pod_of(capsys.readouterr().out)["containers"][0]["command"]
    assert config_for_training(Request.parse(command[2:]), resumes=False).model.dropout_rate == 0


def test_xpk_restarts_after_a_failure_and_gpudirect_gets_its_variables():
    keys = kit.config(launch_cluster="c", launch_volumes=["corpus"], launch_options=["--priority=high"]).launch
    arguments = Submission("x", ["true"], Topology("h200", 8, 2), keys).xpk_arguments()
    assert {"--restart-on-exit-codes=1", "--storage=corpus", "--priority=high"} <= set(arguments)
    assert arguments[-1] == "--command=source /usr/local/gib/scripts/set_nccl_env.sh; true"


def test_xpk_gets_a_ram_disk_on_tpus_and_refuses_one_that_it_would_drop():
    keys = kit.config(launch_cluster="c").launch
    assert "--ramdisk-directory=local" in Submission("x", ["true"], Topology("v5e", 16), keys, "/local").xpk_arguments()
    with pytest.raises(Refusal, match="RAM disk only on TPUs"):
        Submission("x", ["true"], Topology("h200", 8, 2), keys, "/local")


def test_a_jobset_has_shared_memory_and_a_queue_and_may_write_to_a_volume(capsys):
    launch("llama2-7b-h100-8", base_output_directory="/data/runs", launch_volumes=["corpus:/data"])
    manifest = capsys.readouterr().out
    assert yaml.safe_load(manifest)["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "multislice-queue"}
    pod = pod_of(manifest)
    [name] = [mount["name"] for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
    assert {"name": name, "emptyDir": {"medium": "Memory"}} in pod["volumes"]


def test_the_image_has_every_extra_that_a_key_may_need():
    extras = tomllib.loads((kit.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    installed = re.search(r"\$\{DEVICE\},(.*)\]", (kit.ROOT / "Dockerfile").read_text())[1].split(",")
    assert {"eval", "gcs", "hf", "quantize", "wandb"} <= set(installed) <= extras.keys()


@pytest.mark.parametrize(
    ("code", "squeue", "scontrol", "is_requeued"),
    [
        (143, ["RUNNING"], [""], True),
        (1, ["down", "", "RUNNING"], ["down", "down", ""], True),
        (1, ["down"] * 20, [""], True),
        (143, ["down", "COMPLETING"], [""], False),
        (2, ["RUNNING"], [""], False),
        (0, ["RUNNING"], [""], False),
    ],
)
def test_a_requeue_outlasts_a_controller_that_drops_calls(tmp_path, code, squeue, scontrol, is_requeued):
    for name, answers in {"squeue": squeue, "scontrol": scontrol}.items():
        (tmp_path / name).write_text("".join(f"{answer}\n" for answer in answers))
    stand_ins = f"""
    answer() {{ line=$(head -1 $1); sed -i 1d $1; [[ $line != down ]] && echo $line; }}
    squeue() {{ answer squeue; }}
    scontrol() {{ answer scontrol && touch "$1"; }}
    srun() {{ return {code}; }}
    sleep() {{ :; }}
    """
    script = slurm.script("x", ["true"], None, kit.config().launch, "")
    assert subprocess.run(["bash", "-c", stand_ins + script], cwd=tmp_path, capture_output=True).returncode == code
    assert (tmp_path / "requeue").exists() == is_requeued


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({}, "That needs a compiler"),
        ({"auto_config": True}, "auto_config=true"),
        ({"compile_topology": "", "launch_backend": "slurm", "launch_image": ""}, "That needs compile_topology"),
    ],
)
def test_a_job_that_cannot_be_compiled_is_not_submitted_unchecked(tmp_path, capsys, keys, reason):
    with (
        mock.patch.object(Topology, "missing_compiler", "a compiler."),
        mock.patch.object(shutil, "which", return_value=str(tmp_path / "sbatch")),
    ):
        launch("llama2-7b-h100-8", 2, launch_compile=True, **keys)
    output, errors = capsys.readouterr()
    assert not output and reason in errors and "add launch_compile=false" in errors


@pytest.mark.parametrize("key", ["decoder_block", "opt_type"])
def test_a_misspelled_name_is_refused_although_no_job_is_built(key, capsys):
    launch(RECIPES[0], exit_code=2, auto_config=True, **{key: "lama"})
    assert f"{key}='lama': should be one of" in capsys.readouterr().err


def test_text_stays_text_in_slurms_script(tmp_path, capsys):
    (tmp_path / "token").write_text("hf_secret\n")
    keys = JOB | {"launch_backend": "slurm", "launch_dry_run": True, "launch_env": [f"NOTE={AWKWARD}"]}
    keys |= {"launch_secrets": [f"HF_TOKEN={tmp_path}/token"], "launch_image": "", "launch_reservation": "ours"}
    assert cli.main(["launch", "recipes/llama3.1-70b-h100-64", *kit.arguments(keys)]) == 0
    script = capsys.readouterr().out
    wanted = {"--nodes=8", "--gpus-per-node=8", "--requeue", "--signal=TERM@300", "--reservation=ours"}
    assert wanted <= set(script.split()) and "hf_secret" not in script

    stand_ins = 'srun() { printf "%s\\0" "$NOTE" "$HF_TOKEN" "$@"; }; squeue() { :; }\n'
    words = subprocess.run(["bash", "-c", stand_ins + script], capture_output=True, text=True).stdout.split("\0")
    assert words[:2] == [AWKWARD, "hf_secret"] and f"prompt={AWKWARD}" in words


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
        ({"base_output_directory": "/runs"}, "lost with the container"),
        ({"base_output_directory": "/data2", "launch_volumes": ["corpus:/data"]}, "lost with the container"),
        ({"base_output_directory": "/data/../runs", "launch_volumes": ["corpus:/data"]}, "lost with the container"),
        ({"base_output_directory": "/runs", "launch_cluster": "c"}, "lost with the container"),
        ({"hf_access_token": "hf_secret"}, "from a Secret"),
        ({"launch_dry_run": True}, "launch_cluster"),
        ({"launch_secrets": ["HF_TOKEN=hf_secret"]}, "as SECRET/KEY"),
        ({"launch_volumes": ["/data"]}, "CLAIM:FOLDER"),
        ({"launch_backend": "slurm"}, "launch_image is for xpk and jobset"),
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
    assert "operator: NotIn" in output and re.search(r"values:\s+(\[|- )1\b", output)
    launch(recipe, **EXTRAS)
    job = yaml.safe_load(capfd.readouterr().out)["spec"]["replicatedJobs"][0]["template"]
    (tmp_path / "job.yaml").write_text(
        yaml.safe_dump({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "x"}} | job)
    )
    checked = subprocess.run(["kubernetes-validate", "--strict", tmp_path / "job.yaml"], capture_output=True, text=True)
    assert checked.returncode == 0 and "passed for resource job" in checked.stdout, checked.stdout


def test_a_range_of_nodes_has_only_the_counts_that_fit_and_keeps_the_batch(capsys):
    keys = [
        "run_name=x",
        "dataset_type=synthetic",
        "launch_backend=slurm",
        "launch_dry_run=true",
        "launch_compile=false",
    ]
    keys += [
        "model_name=llama3.1-8b",
        "base_num_decoder_layers=256",
        "dcn_data_parallelism=1",
        "dcn_fsdp_parallelism=-1",
    ]
    keys += ["compile_topology=h100-64", "per_device_batch_size=1"]
    assert cli.main(["launch", *keys, "launch_min_nodes=3"]) == 0
    script = capsys.readouterr().out
    # 56 billion parameters take 900 GB with their gradients and moments. Only a power of two of GPUs shards them,
    # and five to seven nodes have at most 16 as a factor.
    assert "#SBATCH --nodes=4-8\n" in script and "for nodes in 8 4; do" in script and "planned_devices=64" in script
    assert cli.main(["launch", *keys, "launch_min_nodes=7"]) == 2
    assert "fits on no fewer than 8 nodes" in capsys.readouterr().err
