"""Frozen weights are stored once for a run."""

import shutil

import numpy as np
import pytest
from etils import epath

from MaxText import pytrees
from MaxText.errors import Refusal
from MaxText.store import checkpoints, trees
from tests import kit, mishaps

EMBEDDING = "params/params/token_embedder/embedding"


@pytest.mark.parametrize(
    "keys",
    [{"enable_lora": True}, pytest.param({"trainable_parameters_mask": ["query"]}, marks=pytest.mark.slow)],
    ids=["lora", "mask"],
)
def test_frozen_weights_are_stored_once_and_the_run_resumes_from_them(run, unbroken, capsys, keys):
    keys = keys | {"load_parameters_path": str(unbroken.path), "max_num_checkpoints_to_keep": 3}
    run.train(**keys)
    [shared] = (run.path / "checkpoints").glob("frozen-*")
    base = mishaps.arrays(unbroken.checkpoint(5))
    assert np.array_equal(mishaps.arrays(shared)[EMBEDDING], base[EMBEDDING])
    assert mishaps.arrays(shared).keys().isdisjoint(mishaps.arrays(run.checkpoint(5)))
    items = trees.find_items(str(run.path))
    assert np.array_equal(pytrees.flat(trees.restore(items, trees.stored_shapes(items)))[EMBEDDING], base[EMBEDDING])

    resumed = run.copy(run.folder / "resumed", without=[4, 5]).train(**keys)
    assert resumed.metric() == run.metric()
    assert [path.name for path in (resumed.path / "checkpoints").glob("frozen-*")] == [shared.name]

    alone = shutil.copytree(run.checkpoint(5), run.folder / "copies" / "5")
    with pytest.raises(Refusal, match=f"{shared.name}, are missing. Copy that folder"):
        trees.find_items(str(alone))
    shutil.copytree(shared, alone.parent / shared.name)
    assert trees.find_items(str(alone)) == epath.Path(alone / "items")

    mishaps.flip(mishaps.largest_file(shared))
    assert run.train(2, **keys).saved() == [2, 4, 5]
    assert f"in its frozen weights, {shared}" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_other_values_get_another_folder(dtype):
    def folder_of(*values):
        return checkpoints.split_frozen({"step": 1, "kernel": kit.jax.numpy.array(values, dtype)}, ["kernel"])[1].name

    assert folder_of(1, 2) == folder_of(1, 2) != folder_of(1, 2.02)


@pytest.mark.peer
@pytest.mark.exhaustive
def test_two_hosts_store_them_once_in_a_bucket(tmp_path, bucket):
    keys = kit.run_keys(bucket.url, enable_lora=True, checkpoint_period=2, per_device_batch_size=4)

    def train(copy):
        for process in kit.start_hosts(2, "train", *kit.arguments(keys), env=bucket.variables):
            kit.finish(process)
        bucket.download("run", tmp_path / copy)
        assert len(list((tmp_path / copy / "checkpoints").glob("frozen-*"))) == 1
        return kit.metric(tmp_path / copy)

    unbroken = train("first")
    for name in [*bucket.files.find("looms/run/checkpoints/4"), *bucket.files.find("looms/run/checkpoints/5")]:
        bucket.files.rm_file(name)
    assert train("second") == unbroken
