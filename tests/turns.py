"""Gives every exhaustive test its turn in CI.

`pytest --turn N` marks those whose turn it is not as `waiting`. Each test is due in one of `TURNS` successive numbers,
or of as many as `exhaustive(turns=...)` says.
"""

import collections
import zlib

import pytest

TURNS = 48


def pytest_addoption(parser):
    parser.addoption("--turn", type=int, help="mark the exhaustive tests that are not due in this turn as waiting")


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(config, items):
    turn = config.getoption("turn")
    if turn is None:
        return
    cases_of = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("exhaustive"):
            cases_of[item.nodeid.partition("[")[0]].append(item)
    for test, cases in cases_of.items():
        for index, case in enumerate(cases):
            turns = case.get_closest_marker("exhaustive").kwargs.get("turns", TURNS)
            if not is_due(test, index, len(cases), turns, turn):
                case.add_marker(pytest.mark.waiting)


def is_due(test, index, cases, turns, turn):
    """Neighbouring cases of a test have the same turn, since they share fixtures and compiled programs."""
    first = zlib.crc32(test.encode())
    return (first + index * turns // cases) % turns == turn % turns
