import shutil

import pytest

from MaxText.errors import Refusal
from MaxText.parallel.launchers import detect
from tests import kit

GPU = {"JAX_COORDINATOR_IP": "head", "JAX_COORDINATOR_PORT": "6002", "NNODES": "4", "NODE_RANK": "3"}
CPU = {
    "JAX_COORDINATOR_ADDRESS": "head",
    "JAX_PROCESS_COUNT": "8",
    "JOB_INDEX": "1",
    "PROCESSES_IN_JOB": "4",
    "JOB_COMPLETION_INDEX": "2",
}


@pytest.mark.parametrize(("variables", "expected"), [(GPU, ["head:6002", 4, 3]), (CPU, ["head:1234", 8, 6])])
def test_maxtexts_variables_give_address_count_and_rank(variables, expected):
    arguments = detect("auto", variables, 0).arguments
    assert [arguments[name] for name in ("coordinator_address", "num_processes", "process_id")] == expected


def test_only_an_evident_launcher_counts():
    assert detect("cpu", {}, 0) is detect("auto", {"SLURM_NTASKS": "8", "JOBSET_NAME": "x"}, 0) is None
    assert detect("auto", {"SLURM_STEP_NUM_TASKS": "8"}, 0).name == "Slurm"
    assert detect("auto", {}, 4).name == "the TPU pod"
    with pytest.raises(Refusal, match="NODE_RANK is not set"):
        detect("gpu", {key: GPU[key] for key in GPU if key != "NODE_RANK"}, 0)


def test_joining_can_be_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_IP", "127.0.0.1")
    with pytest.raises(Refusal, match="JAX_COORDINATOR_PORT"):
        kit.train(tmp_path)
    assert kit.train(tmp_path, skip_jax_distributed_system=True, enable_checkpointing=False).steps == 6


@pytest.mark.slow
def test_an_absent_peer_gives_a_clear_time_out(tmp_path):
    first, second = kit.start_hosts(
        2, "train", *kit.arguments(kit.run_keys(tmp_path, jax_distributed_initialization_timeout=2))
    )
    second.kill()
    second.communicate()
    assert "after 2 s" in kit.finish(first, 1, seconds=60)


@pytest.mark.slow
def test_two_processes_work_as_one_and_resume_on_one_and_on_four(tmp_path):
    kit.write_corpus(tmp_path / "corpus.jsonl")
    files = dict.fromkeys(("grain_train_files", "grain_eval_files"), str(tmp_path / "corpus.jsonl"))
    keys = files | {"eval_interval": 3, "learning_rate_schedule_steps": 6, "dropout_rate": 0.1}

    def job(count, **more):
        arguments = kit.arguments(kit.run_keys(tmp_path, per_device_batch_size=2, **keys | more))
        for process in kit.start_hosts(count, "train", *arguments, devices=4 // count):
            kit.finish(process)

    kit.train(tmp_path, run_name="straight", **keys)
    job(2, run_name="two", steps=3)
    for name in ("one", "four"):
        shutil.copytree(tmp_path / "two", tmp_path / name)
    job(2, run_name="two")
    job(4, run_name="four")
    kit.train(tmp_path, run_name="one", **keys)
    for run in ("two", "one", "four"):
        for name in ("learning/loss", "learning/total_weights", "eval/avg_loss"):
            kit.assert_close(kit.metric(tmp_path / run, name), kit.metric(tmp_path / "straight", name))
