"""Frozen weights, and the type of the gradients."""

import jax
import numpy as np
import pytest

from MaxText.errors import Refusal
from MaxText.pytrees import flat
from tests import kit

MASK = ["self_attention/(query|value)", "^decoder/decoder_norm"]
TRAINABLE = {
    "decoder/layers/self_attention/query/kernel",
    "decoder/layers/self_attention/value/kernel",
    "decoder/decoder_norm/scale",
}


@pytest.fixture(scope="module")
def whole():
    return kit.loss_and_gradients(kit.job())


def changed_by_a_step(job):
    state = job.train_step.initial_state(job.model.init(0))
    before = flat(jax.tree.map(np.array, state.params["params"]))
    state, _ = job.train_step.jitted()(state, kit.packed_batch())
    return {name for name, value in flat(state.params["params"]).items() if not np.array_equal(value, before[name])}


def test_only_the_weights_in_the_mask_have_a_gradient_and_optimizer_state_and_change(whole):
    job = kit.job(trainable_parameters_mask=MASK, warmup_steps=0)
    expected = {name: grad for name, grad in flat(whole["gradients"]).items() if name in TRAINABLE}
    kit.assert_close(flat(kit.loss_and_gradients(job)["gradients"]), expected)
    assert flat(job.train_step.abstract_state.opt_state[0].mu["params"]).keys() == TRAINABLE
    assert changed_by_a_step(job) == TRAINABLE


@pytest.mark.slow
def test_a_frozen_routing_bias_is_not_steered_under_muon_accumulation_and_a_mesh():
    keys = {"num_experts": 4, "routed_bias": True, "routed_bias_update_rate": 0.1, "base_num_decoder_layers": 1}
    keys |= {"opt_type": "muon", "gradient_accumulation_steps": 2, "warmup_steps": 0}
    job = kit.job(2, trainable_parameters_mask=["wi_0"], **keys)
    assert changed_by_a_step(job) == {"decoder/layers/MoeBlock_0/wi_0"}


@pytest.mark.parametrize(("pattern", "message"), [("atention", "matches no weight"), ("(", "not a regular expression")])
def test_a_bad_pattern_is_refused(pattern, message):
    with pytest.raises(Refusal, match=f"trainable_parameters_mask: .*{message}"):
        kit.job(trainable_parameters_mask=["mlp", pattern])


@pytest.mark.parametrize("accumulation", [1, 4])
def test_bfloat16_gradients_are_the_float32_ones_rounded(whole, accumulation):
    job = kit.job(grad_dtype="bfloat16", gradient_accumulation_steps=accumulation)
    result = kit.loss_and_gradients(job)
    assert {grad.dtype.name for grad in jax.tree.leaves(result["gradients"])} == {"bfloat16"}
    kit.assert_close(result, whole, 2**-7)
    state = job.train_step.abstract_state
    assert {leaf.dtype.name for leaf in jax.tree.leaves((state.params, state.opt_state[0].nu))} == {"float32"}
