"""The engine and its KV cache give the full forward pass's results, and hold no more than they must."""

import copy

import jax
import numpy as np
import pytest

from MaxText.inference.cache import CacheFormat
from MaxText.inference.engine import Engine, Generation
from MaxText.inference.runner import Runner
from MaxText.inference.sampling import Sampler
from MaxText.model.execution import Context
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


@pytest.mark.parametrize("tied", [False, True])
def test_transposed_weights_keep_the_fingerprint_that_saved_prompts_are_filed_under(tied):
    model = kit.job(logits_via_embedding=tied).model
    transposed = Runner(model, model.init(0))
    plain = Runner(model)
    plain._transposes_weights = False
    plain.load(model.init(0))
    assert jax.tree.structure(transposed._layers) != jax.tree.structure(plain._layers)
    assert transposed.fingerprint() == plain.fingerprint()


def test_each_sequence_gets_its_solo_answer_while_others_join_leave_and_grow_the_cache():
    shared = engine(2)
    shapes = [
        (5, 9, Sampler()),
        (120, 20, Sampler(1.0, seed=3)),
        (1, 30, Sampler(0.8, 5, 0.9)),
        (20, 1, Sampler()),
        (3, 4, Sampler()),
    ]
    together = [Generation(list(range(size)), limit, sampler) for size, limit, sampler in shapes]
    solo = copy.deepcopy(together)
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
