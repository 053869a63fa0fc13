"""The two kinds of `expert_exchange`. A CPU has no ragged all-to-all, so one that follows its definition stands in."""

import jax
import numpy as np
import pytest

from MaxText.errors import Refusal
from MaxText.kernels import race
from MaxText.kernels.exchange import ExchangeProblem
from MaxText.kernels.race.experts import ExchangeTrial
from tests import kit
from tests.kernels import stand_ins

EXPERTS = {"decoder_block": "mixtral", "num_experts": 8, "num_experts_per_tok": 2}
WITH_BIASES = {"decoder_block": "gpt_oss", "sliding_window_size": 4}


def trial():
    layout = kit.job(8, **EXPERTS, ici_expert_parallelism=4).model.execution.layout
    return ExchangeTrial(layout, ExchangeProblem((2, 64), 16, 8, np.dtype(np.float32), ("expert",)))


@pytest.mark.parametrize("name", [pytest.param("padded", marks=pytest.mark.slow), "ragged"])
def test_every_token_comes_back_however_uneven_the_router_is(name):
    exchange = trial()
    experts, *others = jax.jit(exchange.make_operands)()
    crowded = np.where(np.arange(len(experts))[:, None] % 5 == 0, experts, [0, 1])  # This takes three rounds.
    with stand_ins.ragged_exchange_on_cpus():
        run = jax.jit(lambda experts: exchange.candidate(name, (experts, *others)))
        for choices in (np.asarray(experts), crowded.astype(np.int32)):
            kit.assert_close(run(choices), exchange.reference((choices, *others)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{"grouped_matmul": "batched"}, pytest.param(WITH_BIASES, marks=pytest.mark.exhaustive)], ids=str
)
def test_a_model_with_the_ragged_exchange_equals_one_device(keys):
    with stand_ins.ragged_exchange_on_cpus():
        job = kit.job(8, **EXPERTS | keys, ici_expert_parallelism=4, expert_exchange="ragged", sharding_tolerance=9)
        ours = kit.loss_and_gradients(job)
    kit.assert_close(ours, kit.loss_and_gradients(kit.job(**EXPERTS | keys)))


@pytest.mark.slow
def test_a_collective_that_loses_rows_loses_the_race(capsys):
    def lossy(*operands, **keys):
        return stand_ins.ragged_all_to_all(*operands, **keys).at[3].set(0)

    with stand_ins.ragged_exchange_on_cpus(lossy):
        assert race.winner(race.Contest("expert_exchange", ["ragged", "padded"], {trial(): 1})) == "padded"
    assert "left out: it is wrong" in capsys.readouterr().out


def test_a_cpu_refuses_the_ragged_exchange():
    with pytest.raises(Refusal, match="needs a GPU or a TPU"):
        kit.job(2, **EXPERTS, ici_expert_parallelism=2, expert_exchange="ragged").trace_objective()
