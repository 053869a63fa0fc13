"""The rotation of the exhaustive tests."""

import subprocess
import sys

from tests import kit, turns

CASES = """
import pytest

def test_always():
    pass

@pytest.mark.exhaustive(turns=2)
@pytest.mark.parametrize("case", range(3))
def test_in_turn(case):
    pass
"""


def test_every_case_is_due_exactly_once_in_a_round():
    for cases in (1, 5, turns.TURNS, 370):
        for index in range(cases):
            due = [turns.is_due("test", index, cases, turns.TURNS, turn) for turn in range(1000, 1000 + turns.TURNS)]
            assert sum(due) == 1


def test_a_turn_selects_its_cases_beside_the_other_tests(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)

    def selected(turn):
        options = ["-p", "tests.turns", "--rootdir", tmp_path, "--collect-only", "-q", "-m", "not waiting"]
        command = [sys.executable, "-m", "pytest", *options, f"--turn={turn}", tmp_path]
        output = subprocess.run(command, cwd=kit.ROOT, capture_output=True, text=True, check=True).stdout
        return [line.partition("::")[2] for line in output.splitlines() if line.startswith("test_cases.py::test")]

    assert sorted([selected(6), selected(7)]) == [
        ["test_always", "test_in_turn[0]", "test_in_turn[1]"],
        ["test_always", "test_in_turn[2]"],
    ]
