"""Spikes are told from noise, and a run goes back to before one that lasts."""

import json
import random
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from MaxText import cli
from MaxText.errors import Refusal
from MaxText.training.monitor import Spikes
from MaxText.training.rollback import Rollbacks
from MaxText.training.skips import Skips
from tests import kit, mishaps

IN_ORDER = {"enable_data_shuffling": False, "steps": 70, "checkpoint_period": 20}


def write_corpus(path, noisy_steps):
    """Each document fills one row. Those of some steps are noise, and those of the others one repeated phrase."""
    rng = random.Random(0)
    first, last = noisy_steps
    texts = []
    for step in range(80):
        for _ in range(kit.ROWS):
            noise = "".join(rng.choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", k=15))
            texts.append(noise if first <= step <= last else ("warp and weft " * 3)[rng.randrange(14) :][:15])
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


@pytest.fixture
def poisoned(tmp_path):
    write_corpus(tmp_path / "corpus.jsonl", noisy_steps=(45, 54))
    return mishaps.Run(tmp_path, tmp_path / "corpus.jsonl")


def spikes_in(losses):
    spikes = Spikes()
    found = []
    for step, loss in enumerate(losses):
        spikes.observe(step, loss)
        if spikes.first_step == step:
            found.append(step)
    return found


@pytest.mark.parametrize("noise", [0, 0.02, 0.1])
def test_a_noisy_falling_curve_has_just_the_spikes_that_were_added(noise):
    steps = np.arange(2000)
    losses = 2 + 8 * np.exp(-steps / 30) + noise * np.random.default_rng(0).standard_normal(len(steps))
    assert spikes_in(losses) == []
    losses[[40, 700]] += 3
    losses[1500:1505] = np.nan
    assert spikes_in(losses) == [40, 700, 1500]


def test_skips_are_the_union_of_their_ranges():
    rng = random.Random(0)
    for _ in range(50):
        ranges = [sorted(rng.choices(range(30), k=2)) for _ in range(rng.randrange(4))]
        skips = Skips.of(ranges).until(20)
        assert {step for step in range(40) if step in skips} == {
            step for first, last in ranges for step in range(first, min(last, 20) + 1)
        }
        assert all(before[1] + 1 < after[0] for before, after in zip(skips.ranges, skips.ranges[1:], strict=False))


def test_a_lasting_spike_is_rolled_back_as_if_its_batches_had_been_skipped_by_hand(poisoned, tmp_path, capsys):
    poisoned.train(max_rollbacks=1, **IN_ORDER)
    output = capsys.readouterr()
    assert f"maxloom replay run_name=run base_output_directory={tmp_path} replay_step=45" in output.out
    assert "Rollback 1 of 1 goes back, and skips the batches of steps 43 to 54" in output.err
    assert "resuming at step 41" in output.out
    assert [step for step, skipped in poisoned.metric("learning/skipped") if skipped] == list(range(43, 55))
    norms = dict(poisoned.metric("learning/param_norm"))
    assert norms[41] != norms[42] == norms[54] != norms[55]

    # This one has trained on the noise to its end, and is told only then.
    by_hand = mishaps.Run(tmp_path / "by_hand", poisoned.corpus).train(**IN_ORDER)
    assert "has lasted until step 54. The run goes on" in capsys.readouterr().out
    assert by_hand.metric()[:44] == poisoned.metric()[:44] and by_hand.metric()[44] != poisoned.metric()[44]
    assert by_hand.metric("learning/spike") == [(45, 1)]
    abandoned = (by_hand.path / "metrics.jsonl").read_text()
    by_hand.train(skip_batches=[[43, 54]], max_rollbacks=1, **IN_ORDER)
    assert by_hand.metric() == poisoned.metric()
    assert by_hand.set_aside() == ["60-rolled-back-1", "69-metrics-1", "69-rolled-back-1"]
    assert (by_hand.path / "checkpoints/set_aside/69-metrics-1/metrics.jsonl").read_text() == abandoned

    # A resume that names no skips agrees, also from a checkpoint before them.
    resumed = poisoned.copy(tmp_path / "resumed", without=[60, 69]).train(**IN_ORDER)
    assert resumed.metric() == poisoned.metric()

    assert cli.main(["report", f"base_output_directory={tmp_path}", "run_name=run"]) == 0
    page = (poisoned.path / "report.html").read_text()
    assert (
        f"<td>rolled back</td><td>maxloom replay run_name=run base_output_directory={tmp_path} replay_step=45<" in page
    )
    assert dict(poisoned.metric("goodput/lost_steps"))[69] == 14


def test_a_kill_during_a_rollback_loses_nothing_and_no_save_replaces_the_good_checkpoint(poisoned, tmp_path):
    keys = IN_ORDER | {"max_rollbacks": 1, "max_num_checkpoints_to_keep": 1, "checkpoint_period": 4}
    set_aside = Rollbacks.candidates

    def killed(self, checkpoints):
        if self.skips.ranges:
            raise KeyboardInterrupt
        return set_aside(self, checkpoints)

    with mock.patch.object(Rollbacks, "candidates", killed):
        poisoned.train(130, **keys)
    assert poisoned.saved() == [44]
    poisoned.train(**keys)
    assert [step for step, skipped in poisoned.metric("learning/skipped") if skipped] == list(range(45, 55))


def test_a_run_without_a_checkpoint_before_the_skips_starts_again(run, unbroken):
    run.train(checkpoint_period=100).train(checkpoint_period=100, skip_batches=[[0, 1]])
    assert run.metric()[0] == unbroken.metric()[0] and run.metric()[1] != unbroken.metric()[1]
    assert run.metric("learning/skipped") == [(0, 1), (1, 1), (2, 0), (3, 0), (4, 0), (5, 0)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{}, {"gradient_accumulation_steps": 2, "skip_step_on_spikes": True, "ema_decay": 0.5}]
)
def test_a_divergence_is_rolled_back_until_the_rollbacks_are_used_up(tmp_path, keys):
    write_corpus(tmp_path / "corpus.jsonl", noisy_steps=(25, 49))

    def nan_on_noise(output, batch):
        return output.cross_entropy * jnp.where(batch.targets == batch.targets.clip(ord("A") + 8, ord("Z")), jnp.nan, 1)

    keys = IN_ORDER | keys | {"per_device_batch_size": 2 // keys.get("gradient_accumulation_steps", 1)}
    keys |= {"grain_train_files": str(tmp_path / "corpus.jsonl"), "objective": nan_on_noise, "devices": 4}
    with pytest.raises(kit.api.RunFailure, match="steps 35 to 44 were all not finite"):
        kit.train(tmp_path, max_rollbacks=1, **keys)
    assert kit.train(tmp_path, max_rollbacks=2, **keys).loss < 2
    record = json.loads((tmp_path / "run/rollbacks.json").read_text())
    assert [(each["first_step"], each["last_step"]) for each in record["rollbacks"]] == [(23, 34), (33, 44)]


@pytest.mark.parametrize(
    ("value", "cause"),
    [([3, 5], "such as"), ([[3]], "such as"), ([[5, 3]], "ends before it begins"), ([[-1, 3]], "greater than")],
)
def test_a_malformed_range_is_refused(value, cause):
    with pytest.raises(Refusal, match=f"skip_batches.*{cause}"):
        kit.config(skip_batches=value)
