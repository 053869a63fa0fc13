"""Tokens are drawn with the probabilities that the sampling keys ask for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.inference.sampling import Sampler
from tests import kit


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"decode_sampling_strategy": "greedy"}, [0, 1, 0, 0]),
        ({"decode_sampling_strategy": "weighted"}, [0.2, 0.4, 0.1, 0.3]),
        ({"decode_sampling_strategy": "topk", "decode_sampling_top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"decode_sampling_strategy": "nucleus", "decode_sampling_nucleus_p": 0.8}, [2 / 9, 4 / 9, 0, 3 / 9]),
        (
            {
                "decode_sampling_strategy": "nucleus",
                "decode_sampling_nucleus_p": 0.8,
                "decode_sampling_temperature": 0.5,
            },
            [0, 16 / 25, 0, 9 / 25],
        ),
    ],
)
def test_sampling_frequencies(keys, expected):
    logits = np.log(np.tile([0.2, 0.4, 0.1, 0.3], (20000, 1)))
    rows = Sampler(*(np.full(20000, value) for value in Sampler.from_keys(kit.config(**keys).decode)))
    chosen = jax.jit(Sampler.__call__)(rows, logits, jnp.arange(20000))
    np.testing.assert_allclose(np.bincount(chosen, minlength=4) / 20000, expected, atol=0.012)
