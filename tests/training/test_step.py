"""The train step against the formulas of AdamW and of the schedule."""

import math

import jax
import numpy as np
import pytest

from MaxText.data.batch import Batch
from MaxText.training.schedule import learning_rate_schedule
from tests import kit


def rates(steps, count, **keys):
    schedule = learning_rate_schedule(kit.config(learning_rate=1.0, **keys).optimizer, steps)
    return [float(schedule(step)) for step in range(count)]


def test_the_schedule_rises_decays_and_ends_at_zero():
    decay = [0.2 + 0.8 * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]
    actual = rates(10, 12, warmup_steps_fraction=0.2, cosine_learning_rate_final_fraction=0.2)
    assert actual == pytest.approx([0, 0.5, *decay, 0, 0], abs=1e-6)


def test_schedule_edges():
    assert rates(1, 2) == [1, 0]
    assert rates(10, 1, warmup_steps=0) == [1]
    assert rates(2, 3, warmup_steps_fraction=1) == [0, 0.5, 0]
    assert rates(100, 3, learning_rate_schedule_steps=2) == pytest.approx([1, 0.55, 0])


@pytest.mark.smoke
def test_two_steps_follow_the_adamw_formula():
    hyper = {"adam_b1": 0.8, "adam_b2": 0.9, "adam_eps": 1e-3, "adam_eps_root": 1e-6, "adam_weight_decay": 0.3}
    job = kit.job(warmup_steps=0, gradient_clipping_threshold=0.5, **hyper)
    batch = kit.packed_batch()
    state = job.train_step.initial_state(job.model.init(0))
    step = job.train_step.jitted()
    gradients = jax.jit(job.train_step.gradients)

    def vector(tree):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(np.float64)

    theta = vector(state.params)
    mu = 0
    nu = 0
    for count, rate in enumerate([0.01, 0.01 * (0.1 + 0.9 * (1 + math.cos(math.pi / 6)) / 2)], 1):
        grad = vector(gradients(state, batch)[1])
        raw_norm = np.linalg.norm(grad)
        grad *= 0.5 / raw_norm
        mu = 0.8 * mu + 0.2 * grad
        nu = 0.9 * nu + 0.1 * grad**2
        theta -= rate * (mu / (1 - 0.8**count) / (np.sqrt(nu / (1 - 0.9**count) + 1e-6) + 1e-3) + 0.3 * theta)
        state, metrics = step(state, batch)
        np.testing.assert_allclose(vector(state.params), theta, atol=2e-6)
        reported = [
            metrics[f"learning/{name}"]
            for name in ("raw_grad_norm", "grad_norm", "param_norm", "current_learning_rate")
        ]
        assert reported == pytest.approx([raw_norm, 0.5, np.linalg.norm(theta), rate], rel=1e-5)


def test_neither_an_empty_batch_nor_a_nan_changes_the_weights():
    job = kit.job(warmup_steps=0)
    state = job.train_step.initial_state(job.model.init(0))
    step = job.train_step.jitted()
    before = jax.tree.map(np.array, state)
    state, _ = step(state, Batch.padding(8, 16))
    kit.assert_close(state, before._replace(step=1), 0)
    poisoned = kit.packed_batch()
    poisoned.loss_weights[0, 0] = np.inf
    state, metrics = step(state, poisoned)
    assert (int(state.step), bool(metrics["learning/skipped"])) == (2, True)
    kit.assert_close((state.params, state.opt_state), (before.params, before.opt_state), 0)


def test_the_z_loss_adds_its_multiple_of_the_squared_log_partition(tmp_path):
    keys = {"steps": 1, "enable_checkpointing": False}
    plain = kit.train(tmp_path, **keys).loss
    added = kit.train(tmp_path, z_loss_multiplier=0.01, **keys).loss - plain
    assert added == pytest.approx(0.01 * (math.log(264) + 0.5) ** 2, rel=0.05)  # Logits start with variance 1.
    assert kit.train(tmp_path, init_weights_seed=1, **keys).loss != plain
