"""The check and the race of the kernels at a run's start."""

import json
import re
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.errors import Refusal, RunFailure
from MaxText.kernels import race
from MaxText.kernels.attention import AttentionProblem
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.attention.sequence import SequenceSplit
from MaxText.kernels.race.attention import AttentionTrial
from MaxText.kernels.race.trial import largest_error
from MaxText.planning import kernel_choice
from tests import kit
from tests.kernels import stand_ins
from tests.kernels.test_attention import FLOAT32, kernel

EXPERTS = {"decoder_block": "mixtral", "num_experts": 4, "num_experts_per_tok": 2}
RUN = EXPERTS | {"learning_rate_schedule_steps": 6}


class Scripted:
    """A trial whose candidates have the errors and the seconds that it is given."""

    tolerance = 0.1

    def __init__(self, **outcomes):
        self.outcomes = outcomes

    def measure(self, name):
        if isinstance(self.outcomes[name], BaseException):
            raise self.outcomes[name]
        return self.outcomes[name]


def winner(marks=None, **outcomes):
    return race.winner(race.Contest("key", ["first", "second"], {Scripted(**outcomes): 1}, "reserve"), marks)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((0, 2.0), (0, 1.0), "second"),
        ((0, 1.05), (0, 1.0), "first"),
        ((0.3, 1.0), (0, 9.0), "second"),
        ((np.nan, 1.0), (0, 9.0), "second"),
        (ValueError("no"), (np.inf, 1.0), "reserve"),
    ],
    ids=["faster", "near tie", "wrong", "NaN", "none is right"],
)
def test_the_fastest_right_candidate_wins(first, second, expected, capsys):
    assert winner(first=first, second=second, reserve=(0, 0.1)) == expected
    assert f"* key={expected}" in capsys.readouterr().out


def test_without_any_right_candidate_nothing_trains():
    with pytest.raises(Refusal, match="No candidate for key is right"):
        winner(first=(1, 1), second=(1, 1), reserve=(1, 1))


def test_an_interrupt_is_not_held_against_a_kernel_but_a_lost_device_is(tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        winner(tmp_path, first=KeyboardInterrupt())
    assert winner(tmp_path, first=(0, 1), second=(0, 1)) == "first"

    def lost(_):
        raise jax.errors.JaxRuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    with monkeypatch.context() as broken, pytest.raises(RunFailure, match="key=first has left the device unusable"):
        broken.setattr(jax, "block_until_ready", lost)
        winner(tmp_path, first=jax.errors.JaxRuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS"))
    assert winner(tmp_path, first=(0, 1), second=(0, 1)) == "second"


def test_one_wrong_row_among_thousands_shows():
    expected = np.random.default_rng(0).normal(size=(8192, 64))
    assert jax.jit(largest_error)(jnp.asarray(expected).at[17].set(0), expected) > 0.8


def test_the_trials_have_the_shapes_of_one_device():
    job = kit.job(8, **EXPERTS, ici_expert_parallelism=2, ici_tensor_parallelism=2, gradient_accumulation_steps=2)
    with stand_ins.racing_on_cpus():
        attention, experts, exchange = kernel_choice._contests(job, kernel_choice.open_keys(job))
    assert [[x.shape for x in trial.problem.operands] for trial in attention.trials] == [
        [(1, 16, 2, 8), (1, 16, 1, 8), (1, 16, 1, 8)]
    ]
    assert [(trial.problem.rows, trial.shape) for trial in experts.trials][-1] == (32, (2, 24, 32))
    assert [trial.problem.choices for trial in exchange.trials] == [(2, 16)]


def test_there_is_no_race_for_one_candidate_or_for_a_kernel_that_the_user_names():
    assert kernel_choice.open_keys(kit.job(**EXPERTS)) == []
    with stand_ins.racing_on_cpus():
        assert kernel_choice.open_keys(kit.job(attention="blockwise")) == []
        named = kit.job(**EXPERTS, attention="flash", grouped_matmul="loop", expert_exchange="padded")
        assert kernel_choice.open_keys(named) == ["attention"]


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "window"), [("ring", 0), ("ring", 20), ("all_gather", 100)])
def test_the_reference_knows_what_one_device_of_a_split_row_computes(strategy, window):
    operands = tuple(jax.ShapeDtypeStruct((2, 128, heads, 8), jnp.float32) for heads in (4, 2, 2))
    split = SequenceSplit(("sequence",), 4, strategy)
    problem = AttentionProblem(operands, AttentionOptions(FLOAT32, window, soft_cap=3.0), True, True, False, split)
    assert AttentionTrial(kernel("blockwise"), problem).measure("blockwise")[0] < 1e-4


def kept_kernels(folder):
    keys = json.loads((folder / "run" / "tuning.json").read_text())["keys"]
    return keys["attention"], keys["grouped_matmul"]


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    kit.train(folder, **RUN, attention="blockwise", grouped_matmul="loop")
    return kit.metric(folder / "run")


def check_the_resume(folder, straight, capsys):
    """The faults are gone now, so a second race would choose otherwise."""
    assert kept_kernels(folder) == ("blockwise", "loop")
    with stand_ins.racing_on_cpus():
        kit.train(folder, **RUN)
    assert "checking and timing" not in capsys.readouterr().out
    assert kept_kernels(folder) == ("blockwise", "loop")
    assert kit.metric(folder / "run") == straight


@pytest.mark.slow
def test_a_run_leaves_out_a_wrong_kernel_and_one_that_does_not_compile_and_resumes_exactly(tmp_path, straight, capsys):
    with stand_ins.racing_on_cpus(splash="does not compile", batched="wrong"):
        kit.train(tmp_path, **RUN, steps=3)
    output = " ".join(capsys.readouterr().out.split())
    assert "attention=splash left out: it does not compile or run here: there is no such instruction" in output
    assert "grouped_matmul=batched left out: it is wrong" in output
    check_the_resume(tmp_path, straight, capsys)


@pytest.mark.slow
def test_a_run_leaves_out_a_kernel_that_has_ended_the_process_and_resumes_exactly(tmp_path, straight, capsys):
    program = f"""
from tests import conftest, kit
from tests.kernels import stand_ins
with stand_ins.racing_on_cpus(splash="dies"):
    kit.train({str(tmp_path)!r}, **{RUN!r}, steps=3)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=kit.ROOT, check=False).returncode == -signal.SIGKILL
    with stand_ins.racing_on_cpus(splash="does not compile", batched="wrong"):
        kit.train(tmp_path, **RUN, steps=3)
    assert "attention=splash left out: it ended the process" in " ".join(capsys.readouterr().out.split())
    check_the_resume(tmp_path, straight, capsys)


@pytest.mark.slow
def test_the_winner_is_the_kernel_that_trains(tmp_path, straight):
    with stand_ins.racing_on_cpus(blockwise="wrong"):
        kit.train(tmp_path, **RUN, steps=2)
    assert kept_kernels(tmp_path) == ("splash", "batched")
    np.testing.assert_allclose(kit.metric(tmp_path / "run"), straight[:2], rtol=1e-5)


@pytest.mark.slow
def test_a_run_from_before_the_race_races_once(tmp_path, capsys):
    kit.train(tmp_path, **RUN, steps=2)
    file = tmp_path / "run" / "tuning.json"
    record = json.loads(file.read_text())
    file.write_text(json.dumps({"format": 1} | {key: record[key] for key in ("for", "keys", "compiler_options")}))
    with stand_ins.racing_on_cpus():
        kit.train(tmp_path, **RUN, steps=3)
        assert "checking and timing" in capsys.readouterr().out
        kept = kept_kernels(tmp_path)
        kit.train(tmp_path, **RUN, steps=4)
    assert "checking and timing" not in capsys.readouterr().out and kept_kernels(tmp_path) == kept


@pytest.mark.exhaustive
def test_all_hosts_leave_out_a_kernel_that_is_wrong_on_one(tmp_path):
    (tmp_path / "faults.py").write_text("""
import os
from tests.kernels import stand_ins
faults = {"splash": "wrong"} if os.environ["JOB_COMPLETION_INDEX"] == "1" else {}
patches = stand_ins.racing_on_cpus(**faults), stand_ins.ragged_exchange_on_cpus()
def register(plugin):
    for patch in patches:
        patch.__enter__()
""")
    keys = kit.run_keys(tmp_path, **EXPERTS, steps=2, ici_expert_parallelism=2, sharding_tolerance=9, jax_cache_dir="")
    hosts = kit.start_hosts(2, "train", *kit.arguments(keys | {"plugins": [str(tmp_path / "faults.py")]}))
    output = " ".join([kit.finish(host) for host in hosts][0].split())
    assert "attention=splash left out: on host 1, it is wrong" in output
    assert re.search(r"expert_exchange=ragged [\d.]+ ms", output)
    assert kept_kernels(tmp_path)[0] == "blockwise"
