import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.inference.cache import CacheFormat
from MaxText.inference.engine import Engine, Generation
from MaxText.inference.runner import Runner
from MaxText.inference.sampling import Sampler
from MaxText.inference.text import TextStream
from MaxText.model.execution import Context
from MaxText.tokenizer.utf8 import ByteTokenizer
from tests import kit

TOKENS = np.random.default_rng(0).integers(264, size=(1, 20))
WINDOW = {"attention_type": "local_sliding", "sliding_window_size": 6}
LATENT = {
    "attention_type": "mla",
    "base_num_kv_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
}


def whole_and_cached(keys=(), devices=1, **form):
    model = kit.job(devices, sharding_tolerance=8, **dict(keys)).model
    params = model.init(0)
    whole = jax.jit(model.logits)(params, TOKENS, Context(np.arange(20)[None]))
    return kit.cached_logits(model, params, TOKENS, 9, **form), whole


@pytest.mark.parametrize(
    ("keys", "form"),
    [
        pytest.param({}, {}, marks=pytest.mark.smoke),
        ({}, {"order": (1, 2, 0, 3), "block": 8}),
        (WINDOW, {"order": (2, 1, 0, 3), "block": 4}),
    ],
    ids=str,
)
def test_cached_logits_equal_the_full_forward_pass(keys, form):
    kit.assert_close(*whole_and_cached(keys, **form))


@pytest.mark.slow
def test_decoding_over_the_tensor_and_autoregressive_axes():
    kit.assert_close(
        *whole_and_cached({"ici_tensor_parallelism": 2, "ici_autoregressive_parallelism": 2, "base_num_kv_heads": 4}, 4)
    )


@pytest.mark.slow
def test_a_quantized_cache_errs_by_its_precision():
    def error(kind, axes):
        return np.abs(np.subtract(*whole_and_cached(quantization=kind, shared_scale=axes))).mean()

    assert 0 < error("int8", (3,)) < error("int8", (2, 3)) < error("fp8", (2, 3)) < error("int4", (2, 3)) < 0.1


def engine(slots, **keys):
    model = kit.job(**keys).model
    return Engine(Runner(model, model.init(0)), CacheFormat(model.execution.layout, model.execution.dtype), slots)


def test_each_sequence_gets_its_solo_answer_while_others_join_leave_and_grow_the_cache():
    shared = engine(2)
    shapes = [
        (5, 9, Sampler()),
        (120, 20, Sampler(1.0, seed=3)),
        (1, 30, Sampler(0.8, 5, 0.9)),
        (20, 1, Sampler()),
        (3, 4, Sampler()),
    ]
    together, solo = ([Generation(list(range(size)), limit, sampler) for size, limit, sampler in shapes] for _ in "ab")
    shared.run(together)
    for generation in solo:
        shared.run([generation])
    assert [each.tokens for each in together] == [each.tokens for each in solo]
    assert [len(each.tokens) for each in solo] == [9, 20, 30, 1, 4]
    assert shared.cache_bytes == 2 * 2 * 128 * 2 * 16 * 4


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "values"), [(WINDOW, 6 * 2 * 16), (LATENT, 128 * (12 + 4))])
def test_a_window_bounds_the_cache_and_latent_attention_compresses_it(keys, values):
    small = engine(1, **keys)
    small.run([Generation([1] * 10, 3)])
    assert small.cache_bytes == 2 * values * 4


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


@pytest.mark.parametrize(
    ("ids", "stops", "expected"),
    [
        ([*"añ🧵b".encode()], [], ["a", "ñ", "🧵", "b"]),
        ([*b"a<x<end>b"], ["<end>"], ["a", "<x"]),
        ([*b"a<e", 257, 98], ["<end>"], ["a", "<e"]),
    ],
)
def test_streamed_text_has_no_half_character_and_no_part_of_a_stop_string(ids, stops, expected):
    sent = []
    stream = TextStream(ByteTokenizer(), "ééééé!".encode(), stops, sent.append)
    list(itertools.takewhile(lambda token: not stream.add(token), ids))
    assert (stream.close(), sent) == ("".join(expected), expected)
