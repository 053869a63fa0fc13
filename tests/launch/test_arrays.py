"""A sweep as an array of a real Slurm on loopback."""

import json

import pytest

from tests import kit
from tests.launch.conftest import output_of, wait_until

# The second trial fails once, so its job has to requeue itself, and no other.
FAILS_ONCE = """
import pathlib

def register(plugin):
    def callback_for(keys):
        def callback(event):
            mark = pathlib.Path(__file__).with_name("failed")
            if keys["learning_rate"] == 0.01 and event.step == 2 and not mark.exists():
                mark.touch()
                raise RuntimeError("planted")
        return callback
    plugin.add_callback(callback_for)
"""


@pytest.mark.peer
@pytest.mark.exhaustive
def test_each_trial_is_a_job_and_the_last_one_writes_the_table(tmp_path, slurm):
    (tmp_path / "fails.py").write_text(FAILS_ONCE)
    keys = kit.run_keys(tmp_path, run_name="S", sweep=json.dumps({"learning_rate": [0.003, 0.01]}))
    keys |= {"launch_backend": "slurm", "launch_compile": False, "launch_options": ["--ntasks=1", "--time=30"]}
    array = kit.finish(kit.start("launch", *kit.arguments(keys), f"plugins={tmp_path}/fails.py")).split()[-1]
    wait_until(lambda: not output_of("squeue", "--noheader"))

    first, second = ((tmp_path / "S" / f"slurm-{array}_{task}.log").read_text() for task in (0, 1))
    assert first.count("trial 1 of 2") == 1 and "trial 2 of 2" not in first
    assert second.count("trial 2 of 2") == 2 and "resuming at step" in second
    assert (tmp_path / "S" / "results.csv").read_text().count(",finished,") == 2
    assert (tmp_path / "S" / "report.html").exists()
