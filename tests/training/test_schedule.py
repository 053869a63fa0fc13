"""WSD against its formula, and how a schedule goes on when a run changes its length."""

import numpy as np
import pytest

from MaxText import pyconfig
from MaxText.errors import Refusal
from MaxText.training.resume import check_rate_lasts, ramp_after
from MaxText.training.schedule import learning_rate_schedule
from tests import kit

SHAPES = {"linear": lambda t: 1 - t, "cosine": lambda t: (1 + np.cos(np.pi * t)) / 2, "sqrt": lambda t: 1 - np.sqrt(t)}


def rates(**keys):
    config = kit.config(lr_schedule_type="wsd", warmup_steps=10, learning_rate_final_fraction=0.2, **keys)
    return learning_rate_schedule(config.optimizer, 100)(np.arange(101))


@pytest.mark.parametrize("style", SHAPES)
@pytest.mark.parametrize("length", [{"wsd_decay_steps_fraction": 0.4}, {"wsd_decay_steps": 40}])
def test_wsd_rises_stays_and_decays(style, length):
    decay = 0.2 + 0.8 * SHAPES[style](np.arange(40) / 40)
    wanted = 0.01 * np.concatenate([np.arange(10) / 10, np.ones(50), decay, [0]])
    np.testing.assert_allclose(rates(wsd_decay_style=style, **length), wanted, rtol=1e-5)


def test_a_decay_that_would_begin_in_the_warmup_is_refused():
    with pytest.raises(Refusal, match="wsd_decay_steps=95 is more than the 90 after the warmup"):
        rates(wsd_decay_steps=95)


def all_rates(config):
    steps = np.arange(50_000)  # One shape for all, so that each operation is compiled once.
    return np.asarray(learning_rate_schedule(config.optimizer, config.run.steps)(steps))[: config.run.steps]


def continued(done, before, now):
    """Returns the rates of a run that had the keys `before` for `done` steps, and `now` from then on."""
    first, second = kit.config(**before), kit.config(**before | now)
    saved = {"keys": first.flat(), "steps": first.run.steps}
    ramp = ramp_after(saved, second, second.run.steps, second.optimizer.learning_rate, done)
    return np.concatenate([all_rates(first)[:done], all_rates(second.replace(learning_rate_ramp=ramp))[done:]]), ramp


@pytest.mark.parametrize("kind", ["cosine", "linear", "wsd", "constant"])
@pytest.mark.parametrize(("done", "steps"), [(1000, 2000), (1000, 50_000), (50, 3000), (600, 800), (950, 1100)])
def test_a_resume_with_other_steps_has_no_jump_and_joins_the_new_schedule(kind, done, steps):
    keys = {"lr_schedule_type": kind, "steps": 1000, "learning_rate_final_fraction": 0}
    got, _ = continued(done, keys, {"steps": steps})
    assert np.abs(np.diff(got)).max() < 0.015 * 0.01
    assert got[1:].min() >= 0 and got.max() < 0.0101
    plain = all_rates(kit.config(**keys | {"steps": steps}))
    joined = min(max(2 * done, done + steps // 10), steps - 1)
    np.testing.assert_allclose(got[joined:], plain[joined:], rtol=1e-6)


@pytest.mark.parametrize(
    "now",
    [
        {"steps": 700, "wsd_decay_steps": 200},  # An anneal from the stable part.
        {"steps": 9000, "learning_rate": 0.5},
        {"steps": 9000, "rewarmup_steps": 10},
        {"steps": 9000, "allow_resume_changes": ["steps"]},
    ],
)
def test_a_schedule_without_a_jump_or_with_one_that_was_asked_for_is_left_alone(now):
    assert continued(500, {"lr_schedule_type": "wsd", "steps": 1000}, now)[1] == ()


def test_a_short_schedule_is_refused_unless_the_steps_after_it_were_asked_for():
    def check(**keys):
        config = pyconfig.load(pyconfig.Request(overrides=keys))
        check_rate_lasts(config, config.run.steps, done=0, saved={})

    check(learning_rate_schedule_steps=100, steps=120)
    with pytest.raises(Refusal, match="150001 steps, but the learning rate is 0 after"):
        check(learning_rate_schedule_steps=100)
