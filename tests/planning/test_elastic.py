"""A run goes on with the devices that there are, and keeps its global batch."""

import itertools
import json

import jax
import numpy as np
import pytest

from MaxText.data.batch import BatchPlan
from MaxText.errors import Refusal
from MaxText.parallel.mesh import describe_mesh
from MaxText.planning import elastic, tuning
from MaxText.store import migrate
from tests import kit, mishaps


def test_any_batch_is_shared_by_any_number_of_devices():
    for rows, shards, per_shard in itertools.product([1, 7, 8, 64, 1000], [1, 3, 8, 56], [0.5, 1, 4]):
        plan = BatchPlan(rows, 1, rows, 16).shared_by(shards, per_shard * shards)
        assert plan.rows == plan.evaluation == rows and 0 <= plan.padding < plan.micro <= max(per_shard, 1) * shards
        assert plan.micro % shards == (plan.evaluation + plan.evaluation_padding) % shards == 0
    assert BatchPlan(32, 2, 32, 16).shared_by(2, 16) == BatchPlan(16, 4, 32, 16)


@pytest.mark.parametrize(
    ("devices", "keys", "mesh", "batch"),
    [
        (8, {}, "fsdp=8", (1, 8, 0)),
        (2, {}, "fsdp=2", (2, 4, 0)),
        (3, {}, "data=3", (3, 3, 1)),
        (6, {}, "data=3 x fsdp=2", (1, 12, 4)),
        (6, {"ici_fsdp_parallelism": 2, "ici_tensor_parallelism": 2}, "data=3 x tensor=2", (1, 9, 1)),
        (1, {"ici_tensor_parallelism": 2}, "one device", (4, 2, 0)),
        (6, {"ici_pipeline_parallelism": 2}, "stage=2 x data=3", (1, 12, 4)),
    ],
)
def test_the_nearest_mesh_is_chosen(devices, keys, mesh, batch):
    [job] = elastic.build_jobs(kit.config(per_device_batch_size=2, **keys), jax.devices()[:devices], planned=4)
    assert describe_mesh(job.model.execution.layout.mesh) == mesh
    assert (job.plan.accumulation, job.plan.micro, job.plan.padding) == batch


def test_fewer_devices_may_fall_back_to_full_remat():
    config = kit.config(per_device_batch_size=2, remat_policy="custom", context="device")
    for planned, policies in ((2, ["custom"]), (4, ["custom", "full"])):
        [job] = elastic.build_jobs(config, jax.devices()[:2], planned)
        assert [job.tuned(each).model.execution.memory.remat_policy for each in tuning.candidates(job, {})] == policies


def test_a_fault_that_no_mesh_mends_is_refused():
    with pytest.raises(Refusal, match=r"planned for 4 devices, and no mesh fits it to 3.\nThe step does not fit"):
        elastic.build_jobs(kit.config(base_emb_dim=2**16, base_mlp_dim=2**22), jax.devices()[:3], planned=4)


def test_a_checkpoint_of_an_earlier_release_tells_its_devices():
    about = json.loads((kit.ROOT / "tests/training/released/dense/checkpoints/3/about.json").read_text())
    assert migrate.planned_devices(about) == 1
    assert migrate.planned_devices(about | {"global_batch": 4 * about["global_batch"]}) == 4


def test_a_resume_on_three_devices_has_the_losses_of_the_run_on_one(unbroken, tmp_path, capsys):
    run = unbroken.copy(tmp_path, without=[4, 5]).train(devices=3, per_device_batch_size=8)
    assert "keeps its global batch of 8 sequences, as 1 x 9, of which 1 are padding" in capsys.readouterr().out
    np.testing.assert_allclose(run.metric(), unbroken.metric(), rtol=1e-5)
    assert run.metric("data/tokens") == unbroken.metric("data/tokens")


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"token_cache": False, "phases": [{"start_step": 5, "per_device_batch_size": 3, "max_target_length": 32}]},
        pytest.param(
            {"enable_rampup_batch_size": True, "per_device_batch_size_start": 1, "per_device_batch_size_increment": 1}
            | {"global_rampup_samples": 16, "ici_tensor_parallelism": 2, "num_epoch": 1, "steps": 20},
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            {"decoder_block": "mixtral", "num_experts": 4, "num_experts_per_tok": 2, "ici_expert_parallelism": 2},
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_run_shrinks_and_grows_with_its_phases_and_evaluations(run, tmp_path, keys):
    evaluation = {"eval_interval": 3, "eval_steps": 1, "grain_eval_files": str(run.corpus)}
    evaluation["eval_sets"] = [{"name": "set", "files": str(run.corpus)}]
    keys = {"per_device_batch_size": 2, "steps": 9} | evaluation | keys
    straight = mishaps.Run(tmp_path / "straight", run.corpus).train(devices=4, **keys)
    for devices, last_step in ((4, 2), (3, 5)):
        with mishaps.after_step(last_step, lambda: kit.os.kill(kit.os.getpid(), 15)):
            run.train(143, devices, **keys)
    run.train(devices=8, **keys)
    for name in ("learning/loss", "learning/total_weights", "eval/avg_loss", "eval/set/loss"):
        assert straight.metric(name)
        np.testing.assert_allclose(run.metric(name), straight.metric(name), rtol=1e-4)


def test_a_batch_that_may_change_follows_the_devices(unbroken, tmp_path):
    config = kit.config(**unbroken.keys())
    folder = elastic.RunStore(unbroken.path)
    assert elastic.planned_devices(config, 2, folder) == 1
    assert elastic.planned_devices(config.replace(per_device_batch_size=4), 2, folder) == 2
    assert elastic.planned_devices(config.replace(allow_resume_changes=["global_batch_size"]), 2, folder) == 2
