"""An export is whole or absent, whatever else happens to its folder, or to the run that it reads."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from MaxText.interop import hf_files
from MaxText.store import trees
from tests import kit
from tests.interop import folders
from tests.interop.test_export import chat_model, named

FILES = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}


def assert_is_exported(folder, others=()):
    assert {path.name for path in folder.iterdir()} == FILES | set(others)
    kit.assert_close(folders.read(folder / "model.safetensors"), folders.tensors(), 1e-6)


def test_of_two_exports_to_one_path_the_later_is_refused(tmp_path, capsys):
    other = folders.write(tmp_path / "other", {"model.safetensors": folders.tensors(seed=1)})
    write_tensors = hf_files.write_tensors

    def write_and_be_overtaken(*arguments):
        write_tensors(*arguments)
        with mock.patch.object(hf_files, "write_tensors", write_tensors):
            folders.run("export", 2, load_parameters_path=other, export_path=tmp_path / "out")

    with mock.patch.object(hf_files, "write_tensors", write_and_be_overtaken):
        assert_is_exported(folders.export(folders.write(tmp_path / "in"), tmp_path / "out"))
    assert "Another export is writing" in capsys.readouterr().err


def test_a_mount_point_a_link_and_the_draft_of_a_killed_export_are_no_obstacle(tmp_path):
    source = folders.write(tmp_path / "in")
    volume = folders.write_files(tmp_path / "volume", {".partial/draft/0": "half"})
    (volume / "lost+found").mkdir()
    identity = os.stat(volume).st_ino  # A mount point can be neither removed nor replaced.
    assert_is_exported(folders.export(source, volume), ["lost+found"])
    assert os.stat(volume).st_ino == identity

    (tmp_path / "empty").mkdir()
    for name in ("empty", "absent"):
        link = tmp_path / f"to_{name}"
        link.symlink_to(tmp_path / name)
        folders.export(source, link)
        assert link.is_symlink()
        assert_is_exported(tmp_path / name)


@pytest.mark.slow
def test_an_export_takes_the_next_checkpoint_if_the_run_removes_the_one_that_it_reads(tmp_path):
    keys = folders.tuning_keys(tmp_path, folders.write(tmp_path / "in"), steps=2, checkpoint_period=1, warmup_steps=0)
    folders.run("train", **keys | {"learning_rate": 0.1})
    expected = folders.read(folders.export(tmp_path / "run", tmp_path / "last") / "model.safetensors")
    checkpoints = tmp_path / "run" / "checkpoints"
    (checkpoints / "1").rename(tmp_path / "next")
    restore = trees.restore

    def restore_too_late(*arguments):
        if (tmp_path / "next").exists():
            (tmp_path / "next").rename(checkpoints / "1")
            shutil.rmtree(checkpoints / "0")
        return restore(*arguments)

    with mock.patch.object(trees, "restore", restore_too_late):
        target = folders.export(tmp_path / "run", tmp_path / "out")
    kit.assert_close(folders.read(target / "model.safetensors"), expected, 0)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    folders.run(
        "generate_param_only_checkpoint", load_parameters_path=chat_model(folder / "in"), **named(folder, "run")
    )
    return folder / "run"


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("tokenizer/for_export/chat_template.jinja", "{{ messages }} é", ""),
        ("tokenizer/for_export/chat_template.jinja", "messages", "massages"),
        ("tokenizer/manifest.json", '"kind"', '"kine"'),
        ("origin.json", '"context_length"', '"context_lenght"'),
        ("origin.json", '"format"', '"formal"'),
        ("origin.json", '"eos_token_id"', '"eos_token_ix"'),
    ],
)
def test_a_damaged_side_file_is_named_and_nothing_is_exported(converted, name, old, new, tmp_path, capsys):
    run = Path(shutil.copytree(converted, tmp_path / "run"))
    (run / name).write_text((run / name).read_text().replace(old, new))
    folders.run("export", 2, load_parameters_path=run, export_path=tmp_path / "out")
    assert str(run / name) in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", pytest.param("moe", marks=pytest.mark.exhaustive)])
def test_a_released_checkpoint_that_was_copied_alone_opens_with_its_own_keys(name, tmp_path):
    run = kit.ROOT / "tests" / "training" / "released" / name
    lone = Path(shutil.copytree(run / "checkpoints" / "3", tmp_path / "best"))
    expected = kit.load(run).generate("warp ", 6)
    assert kit.load(lone).generate("warp ", 6) == kit.load(lone / "items").generate("warp ", 6) == expected
