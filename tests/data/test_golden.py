"""What release b20fb8c read from golden/inputs, and the positions and caches that it saved.

That release wrote everything under golden/, and 28d740c what is under golden/format_2.
Users' checkpoints depend on these results, so none of it may change.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from MaxText.data.build.spec import DataSpec
from tests.data import samples, test_phases

GOLDEN = Path(__file__).with_name("golden")
AS_STORED = {"data_rules": 1, "data_mixture_unit": "document"}  # What a run of the release keeps on a resume.


def cases():
    for line in (GOLDEN / "cases.jsonl").read_text().splitlines():
        case = json.loads(line.replace("{inputs}", str(GOLDEN / "inputs")))
        marks = [pytest.mark.peer] if "hf_path" in case["keys"] else []
        yield pytest.param(case, id=case["name"], marks=marks)


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def batch_digests(batches):
    return [digest([array.tolist() for array in batch]) for batch in batches]


@pytest.mark.parametrize("case", list(cases()))
def test_batches_and_positions_are_those_of_the_release(tmp_path, case, monkeypatch):
    # A new run of DPO would read a prompt column that the release left out. One that has begun goes on as it did.
    monkeypatch.setattr(DataSpec, "checkpoint", {"keys": case["keys"], "identity": case["identity"]})
    data = samples.data(tmp_path, **AS_STORED | case["keys"])
    batches, states, metrics = zip(*samples.take(data.train, len(case["batches"]), hosts=2), strict=True)
    assert batch_digests(batches) == case["batches"]
    assert {step: states[int(step)] for step in case["saved"]} == case["saved"]
    assert [digest(state) for state in states] == case["states"]
    assert metrics[-1] == case["metrics"]
    assert data.identity == case["identity"]
    assert sorted(path.name for path in tmp_path.glob("runs/token_cache/v*")) == case["caches"]
    if limit := case["keys"].get("max_eval_tokens"):  # The release took them all from the first file, which was wrong.
        assert samples.pairs(samples.until_the_end(data.evaluation, hosts=2)).total() == limit
    elif case["evaluation"]:
        assert batch_digests(samples.until_the_end(data.evaluation, hosts=2)) == case["evaluation"]
    for step, saved in case["saved"].items():
        following = case["batches"][int(step) + 1 :]
        resumed = samples.take(data.train, len(following), states=saved)
        assert batch_digests(batch for batch, _, _ in resumed) == following


@pytest.mark.parametrize("case", [case for case in cases() if case.id in ("jsonl cached", "ids.jsonl cached")])
def test_a_cache_of_the_release_opens_as_it_is(tmp_path, case, capsys):
    caches = shutil.copytree(GOLDEN / "token_cache", tmp_path / "caches")
    before = {path: path.stat().st_mtime_ns for path in caches.rglob("*")}
    source = samples.data(tmp_path, token_cache_dir=str(caches), **case["keys"]).train
    assert batch_digests(batch for batch, _, _ in samples.take(source, len(case["batches"]))) == case["batches"]
    assert "tokenizing" not in capsys.readouterr().out
    assert {path: path.stat().st_mtime_ns for path in caches.rglob("*")} == before


def cases_of_format_2():
    for line in (GOLDEN / "format_2" / "cases.jsonl").read_text().splitlines():
        case = json.loads(line.replace("{inputs}", str(GOLDEN / "format_2" / "inputs")))
        yield pytest.param(case, id=case["name"])


@pytest.mark.parametrize("case", list(cases_of_format_2()))
def test_a_run_that_began_under_the_first_rules_reads_as_it_did(tmp_path, case, monkeypatch):
    keys = AS_STORED | case["keys"]
    monkeypatch.setattr(DataSpec, "checkpoint", {"keys": keys, "identity": case["identity"]})
    assert batch_digests(step.batch for step in test_phases.read(tmp_path, keys, 9)) == case["batches"]
    resumed = test_phases.read(tmp_path, keys, 5, step=4, states=case["saved"])
    assert batch_digests(step.batch for step in resumed) == case["batches"][4:]
    assert samples.data(tmp_path, **keys).identity == case["identity"]
    assert sorted(path.name for path in tmp_path.glob("runs/token_cache/v*")) == case["caches"]
