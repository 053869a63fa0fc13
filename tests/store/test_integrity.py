"""A damaged checkpoint is never read, and an intact one is never lost."""

import errno
import gc
import json
import re
import resource
import shutil
from pathlib import Path
from unittest import mock

import pytest
import xxhash
from etils import epath

from MaxText.errors import Refusal
from MaxText.store import integrity, trees
from MaxText.store.manager import Checkpoints
from tests import kit, mishaps


@pytest.mark.parametrize("ocdbt", [True, False])
def test_damage_to_any_one_file_ends_in_an_announced_fallback(run, capsys, ocdbt):
    run.train(checkpoint_period=4, checkpoint_storage_use_ocdbt=ocdbt)
    job = kit.job()
    newest = run.checkpoint(5)
    good = run.folder / "good"
    mesh = job.model.execution.layout.mesh
    checkpoints = Checkpoints(epath.Path(newest.parent), job.config.checkpoint, mesh, print, print)
    assert [saved.step for saved in checkpoints.candidates()] == [5]
    shutil.copytree(newest, good)
    names = sorted(path.relative_to(good) for path in good.rglob("*") if path.is_file())
    assert len(names) >= 9
    damages = [mishaps.flip, lambda path: mishaps.flip(path, 1), mishaps.truncate, Path.unlink]
    for index, name in enumerate(names):
        for damage in damages if ocdbt else [damages[index % 4]]:
            damage(newest / name)
            if (newest / name).exists() and (newest / name).read_bytes() == (good / name).read_bytes():
                continue  # An empty file cannot be cut.
            assert [saved.step for saved in checkpoints.candidates()] == [4], name
            assert "falling back" in capsys.readouterr().err
            run.checkpoint("set_aside/5-1").rename(newest)
            shutil.copy(good / name, newest / name)
    assert [saved.step for saved in checkpoints.candidates()] == [5]


def test_the_checksums_are_the_xxh3_of_every_other_file(unbroken):
    checkpoint = unbroken.checkpoint(5)
    files = {str(path.relative_to(checkpoint)): path.read_bytes() for path in checkpoint.rglob("*") if path.is_file()}
    listed = json.loads(files.pop("checksums.json"))["files"]
    assert listed == {
        name: {"bytes": len(content), "xxh3_128": xxhash.xxh3_128_hexdigest(content)} for name, content in files.items()
    }


def test_loading_weights_takes_neither_damaged_ones_nor_older_ones_in_their_place(tmp_path, unbroken):
    run = unbroken.copy(tmp_path)
    assert trees.find_items(str(run.path)) == epath.Path(run.checkpoint(5) / "items")
    mishaps.flip(mishaps.largest_file(run.checkpoint(5)))
    with pytest.raises(Refusal, match=f"(?s)5 is not intact.*load_parameters_path={run.checkpoint(4)}$"):
        kit.load(run.path)
    with pytest.raises(Refusal, match="does not match its checksum"):
        kit.load(run.checkpoint(5) / "items")
    with pytest.raises(Refusal, match="does not match its checksum"):
        trees.restore(epath.Path(run.checkpoint(5) / "items"), {})
    assert run.saved() == [0, 2, 4, 5]


def files_of(run):
    return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file() and path.name != "lock"}


@pytest.mark.parametrize(
    ("steps", "damage", "message"),
    [
        ([0, 2, 4, 5], lambda folder: mishaps.flip(mishaps.largest_file(folder)), "The newest is 5: .* its checksum"),
        ([5], lambda folder: (folder / "checksums.json").unlink(), "The newest is 5: it has no checksums.json"),
        ([], None, "has saved step 5, but .* has no checkpoint now"),
    ],
)
def test_with_no_intact_checkpoint_the_run_is_refused_and_left_alone(
    tmp_path, unbroken, capsys, steps, damage, message
):
    run = unbroken.copy(tmp_path, without={0, 2, 4, 5} - set(steps))
    for step in steps:
        damage(run.checkpoint(step))
    before = files_of(run)
    run.train(2).train(2)
    assert len(re.findall(message, capsys.readouterr().err)) == 2
    assert files_of(run) == before


def test_a_run_that_was_killed_in_its_first_save_starts_again(run, unbroken):
    shutil.copytree(unbroken.checkpoint(0), run.checkpoint("0.partial"))
    run.checkpoint(0).mkdir()  # A mounted bucket moves the files one by one.
    (run.checkpoint("0.partial") / "about.json").rename(run.checkpoint(0) / "about.json")
    run.checkpoint("1.removed").mkdir()
    assert run.train().metric() == unbroken.metric()
    assert run.set_aside() == ["0-1", "0-2"] and not run.checkpoint("1.removed").exists()


def test_storage_that_does_not_answer_condemns_no_checkpoint(tmp_path, unbroken, capsys):
    run = unbroken.copy(tmp_path)
    with mock.patch.object(integrity, "_checksum", side_effect=OSError(errno.EIO, "Input/output error")):
        run.train(1)
    assert "Input/output error" in capsys.readouterr().err
    assert run.saved() == [0, 2, 4, 5]


def test_a_newer_format_and_a_foreign_checkpoint_are_refused_and_left_alone(tmp_path, unbroken, capsys):
    run = unbroken.copy(tmp_path)
    (run.checkpoint(5) / "checksums.json").unlink()
    integrity.write_checksums(epath.Path(run.checkpoint(5)), integrity.HostGroup(), version=integrity.FORMAT + 1)
    run.train(2)
    assert f"format {integrity.FORMAT + 1}" in capsys.readouterr().err
    for name in ("checksums.json", "about.json"):
        (run.checkpoint(5) / name).unlink()
    run.train(2)
    assert "load_full_state_path=" in capsys.readouterr().err
    assert run.saved() == [0, 2, 4, 5]


def test_retention_keeps_the_newest(run):
    assert run.train(max_num_checkpoints_to_keep=2).saved() == [4, 5]


@pytest.mark.parametrize("in_background", [True, False])
def test_a_full_disk_is_reported_and_loses_nothing_that_was_saved(tmp_path, unbroken, capsys, caplog, in_background):
    run = unbroken.copy(tmp_path, without=[4, 5])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with mishaps.after_step(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))):
            run.train(1, max_num_checkpoints_to_keep=1, async_checkpointing=in_background)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    errors = capsys.readouterr().err
    assert "checkpoints/4 could not be written" in errors and "File too large" in errors
    assert "Checkpoint 2 is intact" in errors and len(errors) < 900
    gc.collect()
    assert not caplog.text
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == ["0", "2"]
    assert run.train().metric() == unbroken.metric()
