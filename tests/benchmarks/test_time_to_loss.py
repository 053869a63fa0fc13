"""The search for the peer's rate and for the recipe's length, on made-up runs with a known answer."""

import importlib
import math
import re
from pathlib import Path

import pytest

from tests import kit


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(kit.ROOT / "benchmarks")
    monkeypatch.setenv("TORCH_PYTHON", "python")
    return importlib.import_module("time_to_loss")


@pytest.mark.parametrize(("best_rate", "needed"), [(4e-3, 250), (1e-3, 700), (16e-3, 350)])
def test_a_race_finds_the_best_rate_and_the_length_that_matches_it(suite, monkeypatch, best_rate, needed):
    def made_up(command):
        words = " ".join(map(str, command.words))
        if rate := re.findall(r"--rate=(\S+)", words):
            steps, loss = 1000, 4 + abs(math.log(float(rate[0]) / best_rate))
        else:
            steps = int(re.findall(r" steps=(\d+)", words)[0])
            loss = 4 - math.log(steps / needed)
        pace = 2 if command.words[0] == "slow-python" else 0.5
        ends = [10 + step * pace for step in range(steps)]
        return suite.Run(output=f"eval after step 0: loss: {loss}", step_ends=ends)

    monkeypatch.setattr(
        suite, "side_by_side", lambda commands, *_: {name: made_up(commands[name]) for name in commands}
    )
    result = suite.race(suite.Task(Path("corpus"), 64, 0, "float32"), other_pythons=["slow-python"])
    assert result.rate == best_rate
    assert {best_rate / 2, best_rate * 2} <= result.peer_runs.keys()
    assert result.peer.step_ends[-1] == 10 + 999 / 2
    assert (result.steps, result.seconds) == pytest.approx((needed, 10 + (needed - 1) / 2))
    assert result.seconds_at_the_pace_of(result.other_pythons["slow-python"]) == pytest.approx(10 + (needed - 1) * 2)
