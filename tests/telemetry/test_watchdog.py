"""A run that hangs dumps its stacks."""

import json
import time

import pytest

from tests import mishaps


@pytest.mark.parametrize("as_json", [False, True])
def test_a_hang_dumps_the_stacks(run, capsys, as_json):
    output = []

    def hang_here():
        deadline = time.monotonic() + 60
        while "hang_here" not in "".join(output) and time.monotonic() < deadline:
            time.sleep(0.3)
            captured = capsys.readouterr()
            output.append(captured.out if as_json else captured.err)

    with mishaps.after_step(2, hang_here):
        run.train(collect_stack_trace=True, stack_trace_interval_seconds=1, stack_trace_to_cloud=as_json)
    dump = output[-1]
    if as_json:
        entry = json.loads(dump.splitlines()[-1])
        assert entry["severity"] == "WARNING"
        dump = entry["message"] + entry["stack_trace"]
    assert "no step has ended" in dump and "Thread MainThread" in dump and "in hang_here" in dump
