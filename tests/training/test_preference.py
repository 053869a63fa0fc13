"""DPO against its formula, and as a run."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText import api
from MaxText.data.batch import HostShard
from MaxText.data.build.loaders import open_data
from MaxText.errors import Refusal
from MaxText.model.execution import Context
from tests import kit

COLUMNS = ["prompt", "chosen", "rejected"]
REWARDS = ["chosen", "rejected", "margin"]


def dpo_keys(tmp_path, **keys):
    records = [{"prompt": f"q{n}:", "chosen": " yes" + "!" * (n % 3), "rejected": " no"} for n in range(21)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    data = {"grain_train_files": str(tmp_path / "pairs.jsonl"), "tokenizer_type": "bytes"}
    data["base_output_directory"] = str(tmp_path)
    return {"use_dpo": True, "train_data_columns": COLUMNS, "eval_data_columns": COLUMNS} | data | keys


def test_loss_and_gradient_follow_the_formula_on_the_answers_alone(tmp_path):
    job = kit.job(
        **dpo_keys(
            tmp_path, dpo_beta=0.3, dpo_label_smoothing=0.2, enable_data_shuffling=False, attention="dot_product"
        )
    )
    batch = next(open_data(job.config).train.batches(HostShard(8, (0,)))).batch
    model = job.model
    policy = job.model.init(0)
    reference = job.model.init(1)

    def likelihood(params, answer):
        ids = np.array([[256, *b"q0:", *answer, 257]])
        logs = jax.nn.log_softmax(model.logits(params, ids, Context(np.arange(ids.size)[None])))[0]
        return logs[np.arange(3, ids.size - 1), ids[0, 4:]].sum()

    def formula(params):
        chosen, rejected = (likelihood(params, answer) - likelihood(reference, answer) for answer in (b" yes", b" no"))
        preferred = 1 / (1 + jnp.exp(-0.3 * (chosen - rejected)))
        return -0.8 * jnp.log(preferred) - 0.2 * jnp.log(1 - preferred)

    def ours(params):
        return job.train_step.objective(params, {"reference": reference}, batch, None).objective

    kit.assert_close(*(jax.jit(jax.value_and_grad(loss))(policy) for loss in (ours, formula)), 1e-4)


def test_two_columns_take_the_common_start_for_the_prompt_and_long_pairs_are_not_cut_silently(tmp_path):
    keys = dpo_keys(tmp_path, train_data_columns=COLUMNS[1:], enable_data_shuffling=False)
    (tmp_path / "pairs.jsonl").write_text('{"chosen": " yes", "rejected": " no"}')
    batch = next(open_data(kit.config(**keys)).train.batches(HostShard.whole(1))).batch
    assert batch.targets[batch.loss_weights > 0].tolist() == [*b"yes", 257, *b"no", 257]
    with pytest.raises(Refusal, match="1 of 1 pairs do not fit.*\nSet max_target_length=5 .*use_truncation=true"):
        open_data(kit.config(max_target_length=4, **keys))


@pytest.mark.parametrize("mode", [{}, {"token_cache": True}, {"token_cache": False}])
@pytest.mark.parametrize("start", ["", "q:"], ids=["answers alone", "answers that repeat it"])
def test_a_prompt_column_counts_once_whether_or_not_it_is_named(tmp_path, mode, start):
    keys = {name: value for name, value in dpo_keys(tmp_path, **mode).items() if not name.endswith("columns")}
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "q:", "chosen": start + "ab", "rejected": start + "c"}))
    config = kit.config(**keys)
    batch = next(open_data(config).train.batches(HostShard.whole(1))).batch
    assert batch.inputs[batch.segment_ids > 0].tolist() == [256, *b"q:ab", 256, *b"q:c"]
    assert batch.targets[batch.loss_weights > 0].tolist() == [*b"ab", 257, *b"c", 257]


@pytest.mark.slow
def test_dpo_starts_at_ln_2_learns_the_preference_and_resumes_bit_for_bit(tmp_path):
    start = kit.train(tmp_path, run_name="start").folder
    keys = dpo_keys(
        tmp_path,
        load_parameters_path=start,
        eval_holdout_fraction=0.3,
        eval_interval=4,
        learning_rate_schedule_steps=12,
    )

    def train(name, steps):
        with kit.on_devices(1):
            return api.train("dpo", **kit.run_keys(tmp_path, run_name=name, steps=steps, **keys)).folder

    losses = kit.metric(train("straight", 12))
    train("broken", 5)
    (tmp_path / "start" / "checkpoints").rename(tmp_path / "gone")
    assert kit.metric(train("broken", 12)) == losses
    assert losses[0][1] == pytest.approx(math.log(2), abs=1e-6)
    accuracy = kit.metric(tmp_path / "straight", "learning/dpo_reward_accuracy")
    assert accuracy[0][1] < accuracy[-1][1] == kit.metric(tmp_path / "straight", "eval/dpo_reward_accuracy")[-1][1] == 1
    rewards = {name: kit.metric(tmp_path / "straight", f"learning/dpo_reward_{name}")[-1][1] for name in REWARDS}
    assert rewards["margin"] == pytest.approx(rewards["chosen"] - rewards["rejected"], rel=1e-4)
    assert rewards["margin"] > 0
