"""WSD against its formula."""

import numpy as np
import pytest

from MaxText.errors import Refusal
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
