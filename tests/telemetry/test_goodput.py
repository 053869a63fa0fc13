"""Goodput accounts for all of a run's time."""

import statistics
import threading
import time

import pytest

from MaxText.telemetry.goodput import Goodput
from MaxText.training.callbacks import Evaluation
from tests import mishaps


def test_every_second_has_one_use():
    def step(number, end, wait=0):
        return {"event": "step", "time": end, "step": number, "seconds": 10, "input_wait": wait}

    goodput = Goodput.of(
        [
            {"event": "start", "time": 30, "seconds": 30, "step": 0},
            step(0, 40, wait=4),
            {"event": "checkpoint", "time": 43, "seconds": 2},
            step(1, 53),
            {"event": "checkpoint_saved", "time": 55, "seconds": 14, "step": 0},
            step(2, 63),
            {"event": "start", "time": 183, "seconds": 20, "step": 1},
            step(1, 193),
            {"event": "evaluation", "time": 198, "seconds": 5},
            {"event": "end", "time": 198, "outcome": "finished"},
            {"event": "start", "time": 9000, "seconds": 2, "step": 2},
            step(2, 9010),
        ]
    )
    assert goodput.seconds == {
        "productive": 26,
        "startup": 52,
        "checkpoint": 2,
        "input_wait": 4,
        "evaluation": 5,
        "lost_steps": 20,
        "downtime": 100,
        "other": 1,
    }
    assert (goodput.lost_steps, goodput.fraction) == (2, 26 / 210)


def test_a_resumed_run_reports_its_lost_steps_and_its_wait_for_data(tmp_path, unbroken, monkeypatch):
    has_begun = threading.Event()
    monkeypatch.setattr(Evaluation, "after_step", lambda *_: has_begun.set())

    def stall(index, batch):
        if index == 3:
            assert has_begun.wait(60)  # Batches are read ahead, so a slow start would hide the stall.
            time.sleep(1.2)
        return batch

    run = unbroken.copy(tmp_path, without=[2, 4, 5])
    with mishaps.with_batches(stall):
        run.train(checkpoint_period=100, goodput_upload_interval_seconds=1, step_deviation_interval_seconds=1)
    assert run.metric("goodput/lost_steps")[-2:] == [(3, 5), (5, 5)]
    assert unbroken.metric("goodput/lost_steps") == [(5, 0)]
    slowest = max(run.events("step")[6:], key=lambda event: event["input_wait"])
    assert slowest["step"] == 3 and run.metric("goodput/input_wait_seconds")[-1][1] >= slowest["input_wait"] > 0.1
    seconds = [event["seconds"] for event in run.events("step")[6:9]]
    assert dict(run.metric("perf/step_time_deviation_seconds"))[3] == pytest.approx(
        seconds[2] - statistics.median(seconds)
    )


def test_each_part_can_be_switched_off(run):
    run.train(enable_checkpointing=False, enable_goodput_recording=False, monitor_step_time_deviation=False)
    assert not (run.path / "events.jsonl").exists() and not run.metric("perf/step_time_deviation_seconds")
    assert run.metric("goodput/fraction")
    run.train(enable_checkpointing=False, monitor_goodput=False)
    assert len(run.events("step")) == 6 and run.metric("perf/step_time_deviation_seconds")
    assert not run.metric("goodput/fraction")
