"""Storage as it really behaves, and outputs that must not destroy anything."""

import contextlib
import errno
import json
import os
import pathlib
import time
import types
from unittest import mock

import pytest
from etils import epath

from MaxText import api, cli, storage
from MaxText.store import arrays, lock
from tests import kit, mishaps


@pytest.mark.parametrize("name", ["lr[1]", "a*b?", "50% #2 {x} ü"])
def test_any_name_can_be_read_back(run, unbroken, name):
    run.train(run_name=name, steps=3, learning_rate_schedule_steps=6).train(run_name=name)
    assert kit.metric(run.folder / name) == unbroken.metric()
    assert len(kit.load(run.folder / name).generate("warp", 1)) == 1


def test_a_pattern_in_a_buckets_path_is_refused_at_the_start(run, capsys):
    with mock.patch.object(storage, "locate", epath.Path), mock.patch.object(storage, "_bucket", pytest.fail):
        run.train(2, base_output_directory="gs://looms", run_name="lr[1]")
    assert "take for a pattern" in capsys.readouterr().err


def test_a_mount_that_cannot_rename_folders_saves_prunes_and_sets_aside(run, unbroken, monkeypatch):
    def as_gcsfuse(rename):
        def refusing(source, *rest, **options):
            if os.path.isdir(source) and os.listdir(source):
                raise OSError(errno.EMFILE, "Too many open files")
            return rename(source, *rest, **options)

        return refusing

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, as_gcsfuse(getattr(os, name)))
    assert run.train(max_num_checkpoints_to_keep=2).saved() == [4, 5]
    mishaps.flip(mishaps.largest_file(run.checkpoint(5)))
    assert run.train(max_num_checkpoints_to_keep=2).metric() == unbroken.metric()
    assert run.set_aside() == ["5-1"] and {path.name for path in run.checkpoint(4).parent.iterdir()} == {
        "4",
        "5",
        "set_aside",
    }


def test_empty_folders_are_no_checkpoints(tmp_path, unbroken, capsys):
    run = unbroken.copy(tmp_path, without=[4, 5])
    for step in (4, 9):
        (run.checkpoint(step) / "items").mkdir(parents=True)
    assert run.train().metric() == unbroken.metric()
    assert "not intact" not in capsys.readouterr().err and not run.set_aside()


@pytest.mark.parametrize(
    ("kind", "options", "needs_lease"),
    [
        ("lustre", "rw,localflock", True),
        ("nfs", "rw,nolock", True),
        ("fuse.gcsfuse", "rw", True),
        ("nfs4", "rw", False),
    ],
)
def test_where_locks_stay_on_one_machine_a_lease_holds_the_run(tmp_path, monkeypatch, kind, options, needs_lease):
    mounts = [("/", "ext4", "rw"), (str(tmp_path), kind, options)]
    listed = [types.SimpleNamespace(mountpoint=point, fstype=own, opts=opts) for point, own, opts in mounts]
    monkeypatch.setattr(storage.psutil, "disk_partitions", lambda all: listed)
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.05)
    with lock.hold(epath.Path(tmp_path / "run"), print):
        assert (tmp_path / "run" / "lease.json").exists() == needs_lease


class Unavailable(Exception):
    code = 503


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (arrays, "read", Exception("UNAVAILABLE: HTTP response code: 503")),
        (storage, "find", Unavailable("Service is down")),
        (storage, "children", OSError(errno.ESTALE, "Stale file handle")),
        (lock, "_lock_file", TimeoutError("timed out")),
    ],
    ids=["restore", "data", "listing", "lease"],
)
def test_a_passing_fault_at_the_start_exits_1_so_that_the_job_restarts(tmp_path, unbroken, capsys, owner, name, error):
    run = unbroken.copy(tmp_path, without=[4, 5])
    with mock.patch.object(owner, name, side_effect=error):
        run.train(exit_code=1)
        with pytest.raises(api.RunFailure, match="Run the same command again"):
            run.through_api()
    assert len(capsys.readouterr().err.strip().splitlines()) == 2
    assert run.train().metric() == unbroken.metric()


def test_a_checkpoint_is_due_by_elapsed_time(run, unbroken):
    clock = time.monotonic
    ahead = []
    later = mock.Mock(wraps=time, monotonic=lambda: clock() + sum(ahead))
    with mock.patch("MaxText.store.manager.time", later), mishaps.after_step(1, lambda: ahead.append(4000)):
        run.train(checkpoint_period=1000, checkpoint_period_seconds=3600)
    assert run.saved() == [0, 3, 5]
    assert run.copy(run.folder / "again", without=[5]).train().metric() == unbroken.metric()


def every_step_takes(seconds):
    clock = time.monotonic
    ahead = []
    later = mock.Mock(wraps=time, monotonic=lambda: clock() + sum(ahead))
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch("MaxText.store.manager.time", later))
    for step in range(12):
        stack.enter_context(mishaps.after_step(step, lambda: ahead.append(seconds)))
    return stack


@pytest.mark.parametrize(
    ("keys", "saved", "kept"),
    [
        ({}, [2, 5, 8, 11], [8, 11]),
        pytest.param({"checkpoint_period": 100}, [0, 3, 6, 9, 11], [0, 9, 11], marks=pytest.mark.slow),
        pytest.param(
            {"checkpoint_period": 100, "max_num_checkpoints_to_keep": 2},
            [0, 3, 6, 9, 11],
            [0, 11],
            marks=pytest.mark.slow,
        ),
        pytest.param({"checkpoint_period_seconds": 1800}, [2, 5, 8, 11], [2, 5, 8, 11], marks=pytest.mark.slow),
    ],
)
def test_by_default_the_clock_saves_and_only_saves_that_were_asked_for_stay(run, keys, saved, kept):
    with every_step_takes(3600), mishaps.sharing_programs():
        kit.train(run.folder, grain_train_files=str(run.corpus), steps=12, **keys)
    assert ([event["step"] for event in run.events("checkpoint_saved")], run.saved()) == (saved, kept)


@pytest.mark.slow
def test_an_older_checkpoint_keeps_its_own_keys_and_outlives_a_damaged_config(tmp_path, unbroken, capsys):
    tokens = [[1, 2, 3, 4]]
    wanted = kit.load(unbroken.checkpoint(2)).logits(tokens)
    changed = {"rope_max_timescale": 50, "normalization_layer_epsilon": 0.1}
    run = unbroken.copy(tmp_path, without=[4, 5]).train(allow_resume_changes=list(changed), **changed)
    assert (kit.load(run.checkpoint(2)).logits(tokens) == wanted).all()
    newest = kit.load(run.path).logits(tokens)
    for damage in (b"", b"\xff\x00[", (run.path / "config.yml").read_bytes()[:900]):
        (run.path / "config.yml").write_bytes(damage)
        assert (kit.load(run.path).logits(tokens) == newest).all()
        assert cli.main(["report", f"base_output_directory={tmp_path}", "run_name=run"]) == 0
    # Those read the checkpoint's keys alone. A command that needs the file says what it takes instead.
    assert cli.main(["inspect_data", f"base_output_directory={tmp_path}", "run_name=run"]) == 0
    assert "config.yml is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("inspect_data", "batches_file"),
        ("train", "metrics_file"),
        ("report", "report_path"),
        ("train_compile", "compiled_trainstep_file"),
        ("inference_microbenchmark", "inference_microbenchmark_log_file_path"),
        ("eval", "eval_output_file"),
    ],
)
def test_no_output_key_overwrites_another_kind_of_file(tmp_path, unbroken, capsys, command, key):
    run = unbroken.copy(tmp_path, without=[5])
    precious = tmp_path / "precious.jsonl"
    precious.write_bytes(run.corpus.read_bytes())
    with kit.on_devices(1):
        assert cli.main([command, *kit.arguments(run.keys(grain_eval_files=run.corpus) | {key: precious})]) == 2
    assert f"{key}={precious} exists and holds something else" in capsys.readouterr().err
    assert precious.read_bytes() == run.corpus.read_bytes()


def test_batches_file_never_replaces_the_data_that_it_reads(tmp_path, capsys):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"step": 0, "inputs": [1, 2, 3]}) + "\n")
    keys = {
        "grain_train_files": rows,
        "train_data_columns": "inputs",
        "tokenize_train_data": False,
        "batches_file": rows,
    }
    assert cli.main(["inspect_data", *kit.arguments(kit.run_keys(tmp_path, **keys))]) == 2
    assert "is one of the files that are read" in capsys.readouterr().err


def test_another_runs_metrics_file_is_kept_under_its_name(run):
    shared = run.folder / "metrics.txt"
    run.train(metrics_file=shared, steps=2)
    first = shared.read_bytes()
    run.train(metrics_file=shared, steps=2, run_name="second")
    assert pathlib.Path(f"{shared}.run").read_bytes() == first
    assert shared.read_bytes() == (run.folder / "second" / "metrics.jsonl").read_bytes()


def test_a_run_whose_data_has_ended_evaluates_new_files_too(run):
    (run.folder / "other.txt").write_text("QZXJ" * 40)
    own = {"eval_interval": 50, "steps": 50, "num_epoch": 1}
    first = run.through_api(grain_eval_files=str(run.corpus), **own)
    other = run.through_api(grain_eval_files=str(run.folder / "other.txt"), **own)
    assert first.steps == other.steps < 50 and other.eval_loss > first.eval_loss + 1


def test_a_finished_run_evaluates_new_files_and_refuses_a_new_rate(run):
    (run.folder / "other.txt").write_text("QZXJ" * 40)
    own = {"eval_interval": 6, "grain_eval_files": str(run.corpus)}
    first = run.through_api(**own).eval_loss
    assert run.through_api(**own).eval_loss == first and len(run.events("start")) == 1
    other = run.through_api(**own | {"grain_eval_files": str(run.folder / "other.txt")})
    assert other.eval_loss > first + 1 and run.metric("eval/avg_loss") == [(5, other.eval_loss)]
    with pytest.raises(api.Refusal, match="is finished, and was trained with learning_rate=0.01"):
        run.through_api(learning_rate=0.02, **own)


@contextlib.contextmanager
def full_disk(number=errno.ENOSPC):
    """Files can still be made, but nothing can be written to them."""

    def write_nothing(path, content):
        open(path, "wb").close()
        raise OSError(number, os.strerror(number))

    with mock.patch.object(type(epath.Path("/")), "write_bytes", write_nothing):
        yield


@pytest.mark.parametrize("number", [errno.ENOSPC, pytest.param(errno.EDQUOT, marks=pytest.mark.slow)])
def test_a_restart_on_a_full_disk_exits_1_so_that_the_scheduler_tries_again(tmp_path, unbroken, capsys, number):
    run = unbroken.copy(tmp_path, without=[4, 5])
    with full_disk(number):
        run.train(exit_code=1)
        assert cli.main(["report", f"base_output_directory={tmp_path}", "run_name=run"]) == 1
    assert capsys.readouterr().err.count("The disk is full") == 2 and not list(run.path.rglob("*.tmp"))
    assert run.train().metric() == unbroken.metric()


def test_train_tokenizer_on_a_full_disk_leaves_nothing_that_blocks_the_next_try(tmp_path, unbroken):
    path = tmp_path / "my.model"
    command = ["train_tokenizer", f"grain_train_files={unbroken.corpus}", "vocab_size=290", f"tokenizer_path={path}"]
    with full_disk():
        assert cli.main(command) == 1
    assert not list(tmp_path.iterdir())
    path.touch()
    assert cli.main(command) == 0 and path.stat().st_size
    assert cli.main(command) == 2
