"""How a step is run must not change what it computes."""

import typing

import jax
import pytest

from MaxText.pyconfig.sections.execution import RematPolicy
from tests import kit

DROPOUT = {"dropout_rate": 0.1}


@pytest.fixture(scope="module")
def expected():
    return kit.loss_and_gradients(kit.job(remat_policy="none", attention="dot_product"))


@pytest.mark.smoke
@pytest.mark.parametrize(
    "keys",
    [
        {"ici_data_parallelism": 8},
        {"ici_fsdp_parallelism": 8},
        {"ici_data_parallelism": 2, "ici_tensor_parallelism": 2},
        {"ici_tensor_parallelism": 4, "sharding_tolerance": 1, "use_iota_embed": True},
    ],
    ids=str,
)
def test_meshes(expected, keys):
    kit.assert_close(kit.loss_and_gradients(kit.job(8, **keys)), expected)


def test_unscanned(expected):
    kit.assert_close(kit.loss_and_gradients(kit.job(scan_layers=False)), expected)


@pytest.mark.parametrize("accumulation", [2, 4])
def test_accumulation_with_uneven_padding(expected, accumulation):
    kit.assert_close(kit.loss_and_gradients(kit.job(gradient_accumulation_steps=accumulation)), expected)


POLICIES = sorted(set(typing.get_args(RematPolicy)) - {"auto", "none", "custom"})


@pytest.mark.parametrize(
    "keys",
    [*({"remat_policy": name} for name in POLICIES), {"remat_policy": "custom", "mlpwi": "device"}],
    ids=str,
)
def test_remat_policies(expected, keys):
    kit.assert_close(kit.loss_and_gradients(kit.job(**keys)), expected)


def test_dropout_depends_on_neither_mesh_nor_scan(expected):
    dropped = kit.loss_and_gradients(kit.job(**DROPOUT))
    assert dropped["loss"] != pytest.approx(expected["loss"], rel=1e-4)
    kit.assert_close(kit.loss_and_gradients(kit.job(8, scan_layers=False, **DROPOUT)), dropped)
    kit.assert_close(kit.loss_and_gradients(kit.job(enable_dropout=False, **DROPOUT)), expected)


def kept_values(**keys):
    """Returns how many values the backward pass is handed."""
    job = kit.job(**keys)
    batch = kit.packed_batch()

    def pullback(params):
        return jax.vjp(lambda params: job.train_step.objective(params, {}, batch, None).objective, params)[1]

    return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(pullback, job.model.abstract_params())))


def test_policies_keep_more_in_turn():
    order = "full save_out_proj save_qkv_proj save_dot_except_mlp save_dot_with_context_except_mlp minimal none"
    kept = [kept_values(remat_policy=name) for name in order.split()]
    assert kept == sorted(set(kept))


@pytest.mark.parametrize(
    ("key", "width"),
    [
        ("query_proj", 32),
        ("key_proj", 16),
        ("value_proj", 16),
        ("qkv_proj", 64),
        ("out_proj", 32),
        ("mlpwi_0", 48),
        ("mlpwi_1", 48),
        ("mlpwi", 96),
        ("context", 36),
    ],
)
def test_a_custom_policy_keeps_the_named_tensor(key, width):
    extra = kept_values(remat_policy="custom", **{key: "device"}) - kept_values(remat_policy="full")
    assert extra == 2 * 8 * 16 * width


def test_a_layers_input_can_be_kept_on_the_host():
    def on_host(**keys):
        job = kit.job(remat_policy="custom", **keys)
        return "<host>" in str(
            jax.make_jaxpr(job.train_step.gradients)(job.train_step.abstract_state, kit.packed_batch())
        )

    assert on_host(decoder_layer_input="offload") and not on_host()
