import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.inference.cache import empty_caches
from MaxText.inference.generation import Generator
from MaxText.inference.sampling import Sampler
from MaxText.model.execution import Tokens
from tests import kit


@pytest.mark.smoke
def test_cached_logits_equal_the_full_forward_pass():
    model = kit.job().model
    params, inputs = model.init(0), kit.packed_batch().inputs
    positions = np.broadcast_to(np.arange(16), inputs.shape)
    caches, pieces, cached = empty_caches(model, 8, 16), [], jax.jit(model.hidden_cached)
    for piece in (slice(0, 13), *(slice(i, i + 1) for i in range(13, 16))):
        hidden, caches = cached(model.unstack(params), inputs[:, piece], Tokens(positions[:, piece]), caches)
        pieces.append(model.head.logits(hidden, model.head_kernel(params)))
    kit.assert_close(jnp.concatenate(pieces, 1), jax.jit(model.logits)(params, inputs, Tokens(positions)))


def test_each_prompt_of_a_batch_gets_its_solo_answer_and_stops_at_eos():
    model = kit.job().model
    generate, prompts = Generator(model, model.init(0)), [[1, 2, 3, 4, 5], [9]]
    together = generate(prompts, 5, Sampler(), 0, None)
    assert together == [generate([prompt], 5, Sampler(), 0, None)[0] for prompt in prompts]
    assert generate(prompts, 5, Sampler(), 0, together[0][2])[0] == together[0][:2]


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
    logits = jnp.log(jnp.tile(jnp.array([0.2, 0.4, 0.1, 0.3]), (20000, 1)))
    chosen = Sampler.from_keys(kit.config(**keys).decode)(logits, jax.random.key(0))
    np.testing.assert_allclose(np.bincount(chosen, minlength=4) / 20000, expected, atol=0.012)
