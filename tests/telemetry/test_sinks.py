"""The places that metrics are written to."""

import contextlib
import json
import socket
import struct
import sys
import time
import urllib.request
from unittest import mock

import numpy as np
import psutil
import pytest

from MaxText.telemetry.prometheus import Exporter
from MaxText.telemetry.recorder import Recorder
from tests import kit, mishaps


def written_after_step(run, step, **keys):
    """The steps in metrics.jsonl, once the writing thread has caught up."""
    seen = []
    recorders = []
    enter = Recorder.__enter__

    def look():
        recorders[0]._writing.result()
        seen.extend(step for step, _ in run.metric())

    with mock.patch.object(Recorder, "__enter__", lambda self: recorders.append(self) or enter(self)):  # noqa: SIM117
        with mishaps.after_step(step, look):
            run.train(enable_checkpointing=False, **keys)
    return seen


def test_log_period_sets_when_metrics_are_written(run):
    assert written_after_step(run, 4, log_period=3) == [0, 1, 2, 3]
    assert written_after_step(run, 4, log_period=100) == [0]


def test_after_a_resume_every_sink_has_each_step_once(run, unbroken):
    from tensorboardX.proto.event_pb2 import Event

    keys = {"gcs_metrics": True, "enable_tensorboard": True, "metrics_file": str(run.folder / "new" / "copy.jsonl")}
    run.train(**keys)
    mishaps.flip(mishaps.largest_file(run.checkpoint(5)))
    mishaps.flip(mishaps.largest_file(run.checkpoint(4)))
    mishaps.truncate(run.path / "events.jsonl")
    text = (run.train(checkpoint_period=100, **keys).path / "metrics.jsonl").read_text()
    pieces = sorted((run.path / "metrics").iterdir())
    assert [piece.name for piece in pieces] == [
        f"metrics_step_{first:06d}_to_step_{last:06d}.txt" for first, last in ((0, 0), (1, 2), (3, 5))
    ]
    assert "".join(piece.read_text() for piece in pieces) == (run.folder / "new" / "copy.jsonl").read_text() == text
    assert run.metric() == unbroken.metric() and len(run.events("start")) == 2

    content = max((run.path / "tensorboard" / "run").iterdir()).read_bytes()
    events = []
    while content:
        size = struct.unpack("<Q", content[:8])[0]
        events.append(Event.FromString(content[12 : 12 + size]))
        content = content[16 + size :]
    assert (events[1].step, events[1].session_log.status) == (3, events[1].session_log.START)
    values = [(event.step, value) for event in events for value in event.summary.value]
    assert [(step, value.simple_value) for step, value in values if value.tag == "learning/loss"] == run.metric()[3:]


def test_metrics_that_cannot_be_written_end_the_run_saved(run, capsys):
    def block():
        (run.folder / "copy").unlink()
        (run.folder / "copy").mkdir()

    with mishaps.after_step(1, block):
        run.train(1, metrics_file=str(run.folder / "copy"), async_checkpointing=False)
    assert "could not be written: Is a directory" in capsys.readouterr().err
    assert run.saved()[-1] == run.metric()[-1][0] < 5


def test_each_layers_output_is_described(run, unbroken):
    run.train(record_internal_nn_metrics=1, enable_checkpointing=False)
    assert not unbroken.metric("activ_stdev/layer_000")
    for layer in ("layer_000", "layer_001"):  # The embeddings are standard normal, and a branch adds about as much.
        assert abs(run.metric(f"activ_mean/{layer}")[0][1]) < 0.5 < 1 < run.metric(f"activ_stdev/{layer}")[0][1] < 3
        assert run.metric(f"activ_fraction_zero/{layer}")[0] == (0, 0)
    np.testing.assert_allclose(run.metric(), unbroken.metric(), rtol=1e-5)


def scrapes(run, count, **keys):
    from prometheus_client.parser import text_string_to_metric_families

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
        results = []

    def scrape():
        for index in range(count):
            if index > 0:
                time.sleep(1.1)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}") as reply:
                families = text_string_to_metric_families(reply.read().decode())
            results.append({family.name: family.samples[0].value for family in families})

    with mishaps.after_step(3, scrape):
        run.train(prometheus_port=port, enable_checkpointing=False, **keys)
    return results


def test_prometheus_gets_progress_and_on_request_performance_and_a_heartbeat(run):
    [plain] = scrapes(run, 1)
    assert (plain["maxloom_step"], plain["maxloom_learning_loss"]) == run.metric()[3]
    assert not [name for name in plain if "perf" in name or "heartbeat" in name]
    keys = {"report_heartbeat_metric_for_gcp_monitoring": True, "report_performance_metric_for_gcp_monitoring": True}
    first, second = scrapes(run, 2, heartbeat_reporting_interval_in_seconds=1, **keys)
    assert first["maxloom_perf_step_time_seconds"] == run.metric("perf/step_time_seconds")[3][1]
    beats = second["maxloom_heartbeat_timestamp_seconds"] - first["maxloom_heartbeat_timestamp_seconds"]
    assert beats == pytest.approx(round(beats), abs=1e-3) and beats > 0.5


@pytest.mark.parametrize(("keys", "address"), [({}, "127.0.0.1"), ({"prometheus_host": "127.0.0.2"}, "127.0.0.2")])
def test_prometheus_listens_on_loopback_unless_told_otherwise(keys, address):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.closing(Exporter(kit.config(prometheus_port=port, **keys).telemetry, "run", {})):
        listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.laddr.port == port]
    assert listening == [address]


def test_a_port_in_use_and_keys_without_effect_are_refused(run, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run.train(2, prometheus_port=taken.getsockname()[1])
    run.train(2, report_heartbeat_metric_for_gcp_monitoring=True).train(2, stack_trace_to_cloud=True)
    errors = capsys.readouterr().err
    assert all(
        text in errors for text in ("Choose another port", "without prometheus_port", "without collect_stack_trace")
    )


@pytest.mark.peer
def test_wandb_gets_every_step_and_no_secret(run, monkeypatch):
    pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(run.folder)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    hooks = sys.exit, sys.excepthook
    run.train(wandb_project="looms", hf_access_token="hush-hush")
    assert (sys.exit, sys.excepthook) == hooks
    [log] = (run.path / "wandb").glob("offline-run-*/*.wandb")
    content = log.read_bytes()
    assert b"looms" in content and b"base_emb_dim" in content and b"hush-hush" not in content
    assert sum(json.dumps(loss).encode() in content for _, loss in run.metric()) == 6
    assert json.loads((run.checkpoint(5) / "about.json").read_text())["run_id"] in log.name
