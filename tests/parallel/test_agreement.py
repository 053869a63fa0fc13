"""Hosts that were not given the same run."""

import socket
from unittest import mock

import pytest

from MaxText import private, storage
from MaxText.errors import Refusal
from MaxText.parallel import gpu_shares, hosts, launchers, runtime
from MaxText.parallel.gpu_shares import View
from MaxText.parallel.launchers import detect
from tests import kit

FILES = [f"/dev/nvidia{index}" for index in range(8)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("learning_rate", [0.01, 0.02], "learning_rate: 0.01 and 0.02"),
        ("grain_train_files", ["whole.jsonl", "stale.jsonl"], "the content of grain_train_files"),
        ("base_output_directory", ["here", "there"], "do not all see the same"),
        ("grain_train_files", ["whole.jsonl", "copy.jsonl"], ""),
    ],
)
def test_all_hosts_refuse_what_differs_between_them(tmp_path, key, values, message):
    for name, documents in (("whole", 40), ("copy", 40), ("stale", 39)):
        kit.write_corpus(tmp_path / f"{name}.jsonl", documents)
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free.getsockname()[1]}", "JAX_PROCESS_COUNT": "2"}
    keys = kit.run_keys(tmp_path, grain_train_files="whole.jsonl", per_device_batch_size=4, steps=1)
    processes = [
        kit.start(
            "train",
            *kit.arguments(keys | {key: value}),
            env=launcher | {"JOB_COMPLETION_INDEX": str(rank)},
            cwd=tmp_path,
        )
        for rank, value in enumerate(values)
    ]
    for process in processes:
        assert message in kit.finish(process, 2 if message else 0)
    assert bool(list(tmp_path.glob("**/checkpoints"))) != bool(message)


@pytest.mark.parametrize(
    "tasks",
    [
        [({}, FILES)],
        [({}, FILES)] * 8,
        [({"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}, FILES)] * 2,
        [({"CUDA_VISIBLE_DEVICES": str(index)}, FILES) for index in range(8)],
        [({"CUDA_VISIBLE_DEVICES": "0"}, [file]) for file in FILES],
        [({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, half) for half in (FILES[:4], FILES[4:]) for _ in range(2)],
    ],
    ids=["a task a node", "a task a GPU", "a task a socket", "bound", "bound by a cgroup", "two tasks a cgroup"],
)
def test_every_usual_layout_uses_each_gpu_once(tasks):
    views = [View(machine, gpu_shares.visible(*task)) for task in tasks for machine in ("first", "second")]
    used = [(view.machine, view.gpus[i]) for view, own in zip(views, gpu_shares.deal(views), strict=True) for i in own]
    assert sorted(used) == [(machine, file) for machine in ("first", "second") for file in FILES]


def test_tasks_that_cannot_share_the_gpus_are_refused():
    with pytest.raises(Refusal, match="3 processes on node cannot share its 8 GPU"):
        gpu_shares.deal([View("node", FILES)] * 3)


def test_schedulers_do_not_let_jax_choose_one_gpu_and_open_mpi_5_is_found():
    assert detect("gpu", {"SLURM_STEP_NUM_TASKS": "2"}, 0).arguments["local_device_ids"] == []
    ranks = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3"}
    arguments = detect("gpu", ranks | {"PMIX_NAMESPACE": "prterun-gpu-node-7-4100@1"}, 0).arguments
    assert (arguments["coordinator_address"], arguments["process_id"]) == ("gpu-node-7:61444", 3)
    assert arguments["cluster_detection_method"] == "deactivate"
    with pytest.raises(Refusal, match="Pass JAX_COORDINATOR_ADDRESS"):
        detect("gpu", {"PMI_SIZE": "2", "PMI_RANK": "0"}, 0)


@pytest.mark.parametrize("skips", [False, True])
def test_joining_is_skipped_if_asked(skips, monkeypatch):
    launcher = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:9", "JAX_PROCESS_COUNT": "2", "JOB_COMPLETION_INDEX": "0"}
    for name, value in launcher.items():
        monkeypatch.setenv(name, value)
    with mock.patch("jax.distributed.initialize") as initialize:
        launchers.join(kit.config(skip_jax_distributed_system=skips).runtime, tpu_chips=0, may_exit=False)
    assert initialize.called != skips


def test_a_pod_must_not_skip_joining():
    with (
        mock.patch.object(runtime.jax, "process_count", return_value=4),
        pytest.raises(Refusal, match="4 hosts of a pod"),
    ):
        runtime.start(kit.config(skip_jax_distributed_system=True).runtime)
    assert private.coordinator_client() is None


@pytest.mark.parametrize("is_shared", [True, False])
def test_gpu_hosts_use_a_compilation_cache_only_if_they_share_it(is_shared):
    with (
        mock.patch.object(hosts, "gather", lambda value: [value, value]),
        mock.patch.object(hosts, "shares", return_value=is_shared) as shares,
        runtime.as_guest(),
    ):
        runtime.avoid_an_unshared_cache(kit.config().runtime)
        assert kit.jax.config.values["jax_enable_compilation_cache"] == is_shared
    shares.assert_called_once_with(storage.locate(kit.JAX_CACHE))
