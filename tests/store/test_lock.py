"""The lease that stands in for a lock in a bucket."""

import errno
import json
import queue
from unittest import mock

import pytest
from etils import epath

from MaxText.errors import Refusal
from MaxText.store import lock
from tests import mishaps


@pytest.fixture(autouse=True)
def without_kernel_locks(monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "no locks")))
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.05)


def leave_lease(folder):
    (folder / "lease.json").write_text(json.dumps({"owner": "process 7 on elsewhere", "token": "theirs"}))


def test_a_live_lease_is_respected_and_a_dead_one_taken_over(tmp_path, monkeypatch):
    folder = epath.Path(tmp_path)
    leave_lease(folder)
    with lock.hold(folder, print):
        monkeypatch.setattr(lock, "_BEATS_UNTIL_DEAD", 1000)  # However busy this machine is, a beat comes first.
        with pytest.raises(Refusal, match="in use by process"), lock.hold(folder, print):
            pass
    assert not (folder / "lease.json").exists()


def test_a_process_that_has_lost_its_lease_writes_no_more(run, capsys):
    lost = queue.Queue()
    hold = lock.hold

    def take_over():
        while lost.empty():  # A beat that was under way may overwrite the first try.
            leave_lease(run.path)
            lock.time.sleep(0.02)

    def observed(folder, on_lost):
        return hold(folder, lambda error: (on_lost(error), lost.put(error)))

    with mock.patch.object(lock, "hold", observed), mishaps.after_step(2, take_over):
        run.train(1, checkpoint_period=100, async_checkpointing=False)
    assert "process 7 on elsewhere has taken over" in capsys.readouterr().err
    assert (run.saved(), len(run.metric())) == ([0], 1)
    assert "theirs" in (run.path / "lease.json").read_text()
