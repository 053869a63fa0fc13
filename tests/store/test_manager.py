"""When and how a run saves, and what it does when it is stopped."""

import json
import os
import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest

from MaxText.errors import RunFailure
from MaxText.store import integrity
from tests import kit, mishaps


@pytest.mark.parametrize("in_background", [True, False])
def test_steps_go_on_during_a_save_only_if_it_is_async(run, in_background):
    stepped = threading.Event()
    overlapped = []
    write_checksums = integrity.write_checksums

    def slow_write(*arguments):
        overlapped.append(stepped.wait(60 if in_background else 0.2))
        write_checksums(*arguments)

    with mock.patch.object(integrity, "write_checksums", slow_write), mishaps.after_step(2, stepped.set):
        run.train(checkpoint_period=100, async_checkpointing=in_background)
    assert overlapped[0] == in_background
    assert [mishaps.arrays(run.checkpoint(step))["step"] for step in run.saved()] == [1, 6]


def test_the_storage_keys_choose_the_files(run, unbroken):
    def largest(run):
        return mishaps.largest_file(run.checkpoint(5)).stat().st_size

    run.train(checkpoint_period=100, checkpoint_storage_target_data_file_size_bytes=40_000)
    assert largest(run) < 2 * 40_000 < largest(unbroken)
    for zarr3, marker in ((True, "zarr.json"), (False, ".zarray")):
        keys = {"checkpoint_storage_use_ocdbt": False, "checkpoint_storage_use_zarr3": zarr3, "checkpoint_period": 100}
        run.train(run_name=str(zarr3) + "3", **keys)
        checkpoint = run.folder / f"{zarr3}3" / "checkpoints" / "5"
        assert (checkpoint / "items" / "step" / marker).exists()
    kit.assert_close(mishaps.arrays(checkpoint), mishaps.arrays(unbroken.checkpoint(5)), 0)


def test_without_checkpointing_nothing_is_saved_and_no_saved_run_is_overwritten(run, unbroken, capsys):
    assert run.train(enable_checkpointing=False).metric() == unbroken.metric()
    assert not (run.path / "checkpoints").exists()
    unbroken.copy(run.folder / "other").train(2, enable_checkpointing=False)
    assert "has checkpoints" in capsys.readouterr().err


def test_an_error_of_the_loader_ends_the_run_saved(run, capsys):
    def fail(index, batch):
        if index == 4:
            raise RunFailure("the disk is gone")
        return batch

    with mishaps.with_batches(fail):
        run.train(1, checkpoint_period=100)
    assert "error: the disk is gone" in capsys.readouterr().err
    assert run.saved() == [0, 3]


def test_a_signal_cuts_an_evaluation_short_and_the_restart_makes_up_for_it(run):
    keys = {"grain_eval_files": str(run.corpus), "eval_interval": 3, "checkpoint_period": 100}

    def interrupt(index, batch):
        os.kill(os.getpid(), signal.SIGTERM)
        return batch

    with mishaps.with_batches(interrupt, "evaluation"):
        run.train(143, **keys)
    assert (run.saved(), run.metric("eval/avg_loss")) == ([0, 2], [])
    with mishaps.after_step(3, mock.Mock(side_effect=MemoryError)):
        run.train(1, **keys)
    [made_up] = run.metric("eval/avg_loss")
    assert [made_up[0], *run.train(**keys).metric("eval/avg_loss")] == [2, made_up, (5, mock.ANY)]


def test_a_signal_during_start_up_exits_at_once(run):
    with mock.patch("MaxText.run.train.open_phases", lambda *_: signal.raise_signal(signal.SIGTERM)):
        run.train(143)
    assert not run.path.exists()


def test_a_later_local_checkpoint_of_the_same_run_is_resumed(run, unbroken, capsys):
    local = run.folder / "disk" / "run" / "host_0"
    keys = {"enable_emergency_checkpoint": True, "local_checkpoint_directory": str(run.folder / "disk")}
    keys |= {"local_checkpoint_period": 1, "checkpoint_period": 100}
    with mishaps.after_step(4, mock.Mock(side_effect=MemoryError)):
        run.train(1, **keys)
    assert (run.saved(), sorted(os.listdir(local))) == ([0], ["2", "3"])

    stranger = unbroken.copy(run.folder / "other", without=[2, 4, 5])
    stranger.train(**keys | {"local_checkpoint_period": 100})
    assert "resuming at step 1" in capsys.readouterr().out

    mishaps.flip(mishaps.largest_file(local / "3"))
    assert run.train(**keys).metric() == unbroken.metric()
    assert f"resuming at step 3, from {local / '2'}" in capsys.readouterr().out
    kit.assert_close(mishaps.arrays(run.checkpoint(5)), mishaps.arrays(unbroken.checkpoint(5)), 0)


def test_checkpoint_events_become_json_log_lines(tmp_path, unbroken, capsys):
    unbroken.copy(tmp_path, without=[4, 5]).train(enable_checkpoint_cloud_logger=True)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    assert [(line["severity"], line["event"], line["step"]) for line in lines] == [
        ("INFO", "checkpoint_restored", 2),
        ("INFO", "checkpoint_saved", 4),
        ("INFO", "checkpoint_saved", 5),
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"enable_emergency_checkpoint": True}, "needs local_checkpoint_directory"),
        ({"local_checkpoint_period": 5}, "no effect without enable_emergency_checkpoint"),
        ({"allow_resume_changes": ["add_eso"]}, "Did you mean add_eos"),
        ({"base_output_directory": "az://bucket"}, "neither a local path nor a gs:// or s3:// one"),
        ({"base_output_directory": __file__, "token_cache": False}, "cannot be written"),
    ],
)
def test_bad_keys_are_refused(run, capsys, keys, message):
    run.train(2, **keys)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_imports_no_library_that_it_does_not_use(run):
    command = kit.start(
        "train", *kit.arguments(run.keys(enable_checkpointing=False)), env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.rpartition("|")[2].strip() for line in kit.finish(command).splitlines()}
    # Grain imports Orbax by itself, so our module that uses Orbax stands for it.
    unused = {"MaxText.store.arrays", "tensorboardX", "prometheus_client", "pygal", "wandb", "gcsfs"}
    assert "jax" in imported
    assert not imported & unused


SAVE_AND_RESUME = """
import logging, os, sys, warnings
from MaxText.parallel import runtime
from tests import kit

def process_state():
    loggers = [logging.getLogger(name) for name in (None, "absl", "asyncio")]
    logs = [(logger.level, list(logger.handlers), list(logger.filters)) for logger in loggers]
    return logs, list(warnings.filters), sys.unraisablehook, dict(os.environ)

before = process_state()
with runtime.as_guest():
    for _ in range(2):
        kit.train(sys.argv[1], enable_tensorboard=True)
for index, (was, now) in enumerate(zip(before, process_state())):
    assert was == now, f"part {index} of the process's state has changed"
"""


@pytest.mark.slow
def test_saving_and_resuming_leave_the_callers_process_as_it_was(tmp_path):
    """In a process of its own, since most changes would come with the first import of a library."""
    result = subprocess.run([sys.executable, "-c", SAVE_AND_RESUME, tmp_path], cwd=kit.ROOT, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
