import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from MaxText.errors import Refusal
from MaxText.model.build import build_model
from MaxText.model.execution import Context
from MaxText.model.moe import Moe
from MaxText.model.weights import Blueprint
from MaxText.pytrees import flat
from tests import kit

MIXTRAL = {"decoder_block": "mistral", "num_experts": 8, "num_experts_per_tok": 2}
DEEPSEEK = {
    "decoder_block": "deepseek",
    "base_num_kv_heads": 4,
    "head_dim": 128,
    "attention_type": "mla",
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_num_dense_layers": 1,
    "base_moe_mlp_dim": 16,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "routed_score_func": "sigmoid",
    "routed_bias": True,
}


def layer(devices=1, **keys):
    """One expert layer as a function of its weights and input, with values for both."""
    model = build_model(kit.config(**MIXTRAL | keys), jax.devices()[:devices])
    blueprint = Blueprint(Moe(model.spec.blocks[-1].moe, model.spec, model.execution))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda weight: rng.normal(0, 0.2, weight.shape).astype(np.float32), blueprint.weights)
    x = rng.normal(size=(kit.ROWS, 16, 32)).astype(np.float32)
    return lambda params, x, segments=None: blueprint.bind(params)(x, segments, False), params, x


def by_formula(params, x, real, keys):
    """One token at a time. Returns the output, the summed balance of the rows, and the visits dropped."""
    experts, chosen, score = keys["num_experts"], keys["num_experts_per_tok"], keys.get("routed_score_func", "")
    capacity = math.floor(math.ceil(x.shape[1] * chosen / experts) * keys.get("capacity_factor", 100))
    y, balance, dropped = np.zeros(x.shape), 0.0, 0
    for row in range(len(x)):
        visits, chances = np.zeros((2, experts))
        for position in np.flatnonzero(real[row]):
            token = x[row, position].astype(np.float64)
            odds = np.exp(token @ params["gate"]["kernel"])
            scores = odds / (1 + odds) if score == "sigmoid" else odds / odds.sum()
            merit = scores + params["gate"].get("bias", 0)
            if groups := keys.get("n_routing_groups"):
                ranked = np.sort(merit.reshape(groups, -1))[:, -2 if score == "sigmoid" else -1 :].sum(1).argsort()
                merit.reshape(groups, -1)[ranked[: groups - keys["topk_routing_group"]]] = -np.inf
            best = np.argsort(-merit)[:chosen]
            total = scores[best].sum() if keys.get("norm_topk_prob", score != "softmax") else 1
            visits[best] += 1
            chances += scores / scores.sum()
            for expert in best:
                if visits[expert] > capacity:
                    dropped += 1
                    continue
                gate, up = token @ params["wi_0"][expert], token @ params["wi_1"][expert]
                weight = keys.get("routed_scaling_factor", 1) * scores[expert] / total
                y[row, position] += weight * (gate / (1 + np.exp(-gate)) * up) @ params["wo"][expert]
        balance += experts * np.sum(visits * chances) / real[row].sum() ** 2
    return y, balance, dropped


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"grouped_matmul": "batched"},
        {"capacity_factor": 1.0},
        {"capacity_factor": 0.5, "sparse_matmul": False},
        {"routed_score_func": "softmax", "routed_scaling_factor": 4, "n_routing_groups": 4, "topk_routing_group": 1},
        {"routed_score_func": "sigmoid", "routed_bias": True, "n_routing_groups": 2, "topk_routing_group": 1},
        {"routed_score_func": "sigmoid", "norm_topk_prob": False, "num_experts_per_tok": 3},
    ],
    ids=str,
)
def test_a_layer_follows_the_formula_and_ignores_padding(keys):
    apply, params, x = layer(**keys)
    segments = kit.packed_batch().segment_ids
    y, aux = jax.jit(apply)(params, x, segments)
    expected, balance, dropped = by_formula(params, x, segments > 0, MIXTRAL | keys)
    kit.assert_close([y, aux["moe_balance"]], [expected, balance])
    assert aux.get("moe_dropped", 0) == dropped
    assert bool(dropped) == ("capacity_factor" in keys)


def test_checkify_finds_no_fault_in_a_sound_layer():
    apply, params, x = layer()
    grads = jax.grad(lambda *inputs: apply(*inputs, kit.packed_batch().segment_ids)[0].sum(), (0, 1))
    error, _ = jax.jit(checkify.checkify(grads, checkify.nan_checks | checkify.index_checks))(params, x)
    assert error.get() is None


def test_a_capacity_of_nothing_is_refused():
    apply, params, x = layer(capacity_factor=0.1)
    with pytest.raises(Refusal, match="drops every token"):
        jax.eval_shape(apply, params, x)


def test_random_routing_loads_the_experts_evenly_whatever_the_router_wants(capsys):
    def visits(**keys):
        apply, params, x = layer(routed_bias=True, **keys)
        params["gate"]["bias"][2:4] += 10
        return jax.jit(apply)(params, x)[1]["expert_counts"]

    assert visits().tolist() == [0, 0, 128, 128, 0, 0, 0, 0]
    np.testing.assert_allclose(visits(use_random_routing=True), 32, atol=15)
    assert "for benchmarks alone" in capsys.readouterr().err


def test_the_cost_of_the_capacity_path_follows_the_capacity():
    def flops(**keys):
        apply, params, x = layer(sparse_matmul=False, **keys)
        return jax.jit(apply).lower(params, x).cost_analysis()["flops"]

    for_one_choice = 2 * 3 * 32 * 48 * kit.ROWS * 16
    assert flops(capacity_factor=1.0) == pytest.approx(2 * for_one_choice, rel=0.15)
    assert flops(capacity_factor=2.0) == pytest.approx(4 * for_one_choice, rel=0.15)
    assert flops() == pytest.approx(8 * for_one_choice, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh", [{"ici_expert_parallelism": 4, "ici_tensor_parallelism": 2}, {"shard_exp_on_fsdp": True}]
)
def test_the_capacity_path_on_a_mesh_drops_the_tokens_that_one_device_does(mesh):
    keys = MIXTRAL | {"capacity_factor": 1.0}
    on_the_mesh = kit.job(8, sparse_matmul=False, sharding_tolerance=1, **keys | mesh)
    kit.assert_close(kit.loss_and_gradients(on_the_mesh), kit.loss_and_gradients(kit.job(**keys)))


def test_shard_exp_on_fsdp_gives_each_device_whole_experts():
    def shard_shape(**keys):
        kernel = flat(kit.job(8, **MIXTRAL, **keys).model.abstract_params())["decoder/layers/MoeBlock_0/wi_0"]
        return kernel.sharding.shard_shape(kernel.shape)

    assert (shard_shape(), shard_shape(shard_exp_on_fsdp=True)) == ((8, 2, 4, 48), (1, 2, 32, 48))


def test_the_sparse_path_does_not_multiply_by_every_expert():
    def largest_product(**keys):
        apply, params, x = layer(**keys)
        shapes = re.findall(r"dot_general.*-> tensor<([\dx]+)xf32>", jax.jit(apply).lower(params, x).as_text())
        return max(math.prod(map(int, shape.split("x"))) for shape in shapes)

    assert largest_product() < 128 * 48 < largest_product(sparse_matmul=False)


@functools.cache
def on_one_device(family):
    return kit.loss_and_gradients(kit.job(**{"mixtral": MIXTRAL, "deepseek": DEEPSEEK}[family], sparse_matmul=False))


@pytest.mark.parametrize(
    ("devices", "keys"),
    [
        (1, {"scan_layers": False, "remat_policy": "full"}),
        (1, {"gradient_accumulation_steps": 4}),
        pytest.param(8, {"ici_expert_parallelism": 2, "ici_tensor_parallelism": 2}, marks=pytest.mark.smoke),
        pytest.param(8, {"ici_expert_parallelism": 8, "grouped_matmul": "batched"}, marks=pytest.mark.slow),
        pytest.param(8, {"shard_exp_on_fsdp": True}, marks=pytest.mark.slow),
        *(
            pytest.param(8, keys, marks=pytest.mark.exhaustive)
            for keys in (
                {"ici_fsdp_parallelism": 8},
                {"ici_expert_parallelism": 4, "ici_data_parallelism": 2, "remat_policy": "full"},
                {"ici_expert_parallelism": 4, "sparse_matmul": False},
                {"ici_expert_parallelism": 2, "ici_fsdp_transpose_parallelism": 2, "ici_sequence_parallelism": 2},
                {
                    "ici_expert_parallelism": 2,
                    "ici_tensor_transpose_parallelism": 2,
                    "ici_tensor_sequence_parallelism": 2,
                },
            )
        ),
    ],
    ids=str,
)
def test_every_way_to_run_experts_gives_the_dense_references_gradients(devices, keys):
    job = kit.job(devices, **MIXTRAL | {"sharding_tolerance": 1} | keys)
    kit.assert_close(kit.loss_and_gradients(job), on_one_device("mixtral"))


@pytest.mark.slow
def test_deepseek_with_expert_fsdp_and_tensor_parallelism():
    job = kit.job(8, **DEEPSEEK, ici_expert_parallelism=2, ici_tensor_parallelism=2)
    kit.assert_close(kit.loss_and_gradients(job), on_one_device("deepseek"))


def test_no_token_is_lost_when_all_want_one_device_and_no_expert_is_gathered():
    def run(devices, **keys):
        apply, params, x = layer(devices, routed_bias=True, **keys)
        params["gate"]["bias"][2:4] += 10
        step = jax.jit(jax.value_and_grad(lambda *inputs: jnp.square(apply(*inputs)[0]).sum(), (0, 1)))
        compiled = step.lower(params, x).compile()
        return compiled(params, x), compiled.as_text()

    spread, program = run(4, ici_expert_parallelism=4)
    kit.assert_close(spread, run(1, sparse_matmul=False)[0])
    assert "all-to-all" in program
    assert not re.search(r"\[8,(32,48|48,32)\]", program)


@pytest.mark.slow
def test_experts_run_under_a_vmap_over_stages():
    apply, params, x = layer(8, ici_pipeline_parallelism=2, ici_expert_parallelism=4, routed_bias=True)
    params["gate"]["bias"][2:4] += 10  # Only the first stage needs further rounds.
    stacked = jax.tree.map(lambda leaf: np.stack([leaf, -leaf]), (params, x))

    def grads(stages):
        return jax.jit(jax.grad(lambda inputs: jnp.square(stages(*inputs)[0]).sum()))(stacked)

    expected = grads(jax.vmap(layer(sparse_matmul=False, routed_bias=True)[0]))
    kit.assert_close(grads(jax.vmap(apply, spmd_axis_name="stage")), expected)


def test_the_balance_loss_is_a_mean_over_rows_and_layers_that_trains_the_router():
    job, batch = kit.job(**MIXTRAL, sparse_matmul=False), kit.packed_batch()
    tokens = Context(batch.positions, batch.segment_ids)
    balance, grads = jax.jit(
        jax.value_and_grad(lambda params: job.model.hidden(params, batch.inputs, tokens)[1]["moe_balance"].mean() / 8)
    )(job.model.init(0))
    heavier = kit.loss_and_gradients(kit.job(**MIXTRAL, sparse_matmul=False, load_balance_loss_weight=1.01))
    added = jax.tree.map(np.subtract, heavier, on_one_device("mixtral"))
    gate = "decoder/layers/MoeBlock_0/gate/kernel"
    assert np.abs(flat(grads)[gate]).max() > 0.01
    kit.assert_close([added["loss"], flat(added["gradients"])[gate]], [balance, flat(grads)[gate]], 1e-4)


def test_the_routing_bias_steps_towards_even_load_and_the_load_is_reported():
    job = kit.job(**DEEPSEEK, mtp_num_layers=1, routed_bias_update_rate=0.25, sparse_matmul=False)
    objective, batch, rng = job.train_step.objective, kit.packed_batch(), np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), job.model.abstract_params())
    sums = jax.device_get(jax.jit(objective)(params, {}, batch, None))
    visits, tokens = sums.counts["expert_counts"], batch.loss_weights.sum()
    assert visits[0].sum() == 3 * tokens
    load = visits / visits.mean(1, keepdims=True)
    np.testing.assert_allclose(sums.metrics["learning/moe_max_load"] / tokens, load.max(1), rtol=1e-5)
    np.testing.assert_allclose(sums.metrics["learning/moe_load/expert_003"] / tokens, load[:, 3].mean(), rtol=1e-5)

    from_optimizer = jax.tree.map(np.zeros_like, params)
    adjusted = flat(jax.device_get(jax.jit(objective.adjusted)(params, from_optimizer, sums.counts)))
    steps = [(leaf - flat(params)[path]).ravel() for path, leaf in adjusted.items() if leaf.any()]
    np.testing.assert_allclose(steps, 0.25 * np.sign(1 - load), atol=1e-6)
