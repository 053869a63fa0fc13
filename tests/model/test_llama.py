"""The default architecture against MaxText's own checkpoint, published figures and its variants."""

import jax
import numpy as np
import pytest

from MaxText.model import cost
from MaxText.model.build import build_model
from MaxText.model.execution import Context
from MaxText.model.weights import initial_values
from MaxText.pyconfig import Request, load
from MaxText.pytrees import flat
from tests import kit


def logits(job, params):
    batch = kit.packed_batch()
    return jax.jit(job.model.logits)(params, batch.inputs, Context(batch.positions, batch.segment_ids))


@pytest.mark.smoke
def test_maxtexts_checkpoint_gives_maxtexts_logits(reference_data):
    folder = reference_data / "data" / "maxtext_checkpoint"
    shape = {"base_emb_dim": 64, "base_mlp_dim": 128, "head_dim": 16, "vocab_size": 512}
    theirs = np.load(next(folder.rglob("reference_logits.npz")))
    kit.assert_close(
        kit.load(folder / "199" / "items", **kit.TINY | shape).logits(theirs["tokens"]), theirs["logits"], 1e-4
    )


def test_initial_deviations():
    params = flat(kit.job(base_emb_dim=128, base_mlp_dim=256, head_dim=16).model.init(0))
    deviations = {
        "embedding": 1,
        "query": (128 * 16) ** -0.5,
        "key": 128**-0.5,
        "out": 64**-0.5,
        "wi_0": 128**-0.5,
        "wo": 256**-0.5,
        "logits_dense": 128**-0.5,
    }
    for name, expected in deviations.items():
        (values,) = (leaf for path, leaf in params.items() if name in path.split("/"))
        assert float(values.std()) == pytest.approx(expected, rel=0.03), name


def test_fused_projections_and_the_layer_axis_only_rearrange_weights():
    plain = kit.job(base_num_kv_heads=4)
    params = jax.device_get(plain.model.init(0))
    expected = logits(plain, params)
    layers = params["decoder"]["layers"]
    for part, fused, names in (
        ("self_attention", "qkv_proj", ("query", "key", "value")),
        ("mlp", "wi", ("wi_0", "wi_1")),
    ):
        layers[part][fused] = {"kernel": np.stack([layers[part].pop(name)["kernel"] for name in names], 2)}
    params["decoder"]["layers"] = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), layers)
    kit.assert_close(
        logits(kit.job(base_num_kv_heads=4, fused_qkv=True, fused_mlp=True, param_scan_axis=0), params), expected
    )


@pytest.mark.parametrize("normalized", [True, False])
def test_a_tied_head_is_the_transposed_embedding(normalized):
    tied = kit.job(logits_via_embedding=True, normalize_embedding_logits=normalized)
    params = tied.model.init(0)
    kernel = params["token_embedder"]["embedding"].T / (32**0.5 if normalized else 1)
    untied = params | {"decoder": params["decoder"] | {"logits_dense": {"kernel": kernel}}}
    kit.assert_close(logits(tied, params), logits(kit.job(), untied))


@pytest.mark.parametrize(("scale", "sizes"), [(2, (32, 8, 96, 2)), (4, (64, 8, 96, 2)), (8, (64, 8, 96, 4))])
def test_global_parameter_scale(scale, sizes):
    spec = kit.job(global_parameter_scale=scale).model.spec
    assert (spec.embed, spec.blocks[0].mixer.heads, spec.blocks[0].mlp.hidden, len(spec.blocks)) == sizes


def test_llama2_7b_has_the_published_size_and_flops():
    model = build_model(load(Request(overrides={"model_name": "llama2-7b"})), jax.devices()[:1])
    assert model.parameter_count == 6_738_415_616
    assert cost.attention_flops(model.spec, 8192) / cost.weight_flops(model.spec) == pytest.approx(
        211.11 / 1299.00, rel=1e-4
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"activations_in_float32": True},
        {"logits_dot_in_fp32": True},
        {"cast_logits_to_fp32": False},
        {"float32_qk_product": True},
        {"float32_logits": True},
        {"weight_dtype": "bfloat16"},
        {"matmul_precision": "highest"},
    ],
    ids=str,
)
def test_each_precision_key_changes_the_program(keys):
    def program(**keys):
        return kit.job(dtype="bfloat16", attention="dot_product", **keys).lower().as_text()

    assert program(**keys) != program()


def test_bfloat16_stays_near_float32():
    kit.assert_close(kit.loss_and_gradients(kit.job(dtype="bfloat16")), kit.loss_and_gradients(kit.job()), 0.06)


def test_the_host_and_the_devices_draw_the_same_weights():
    model = kit.job(2, base_num_kv_heads=4, fused_qkv=True).model
    kit.assert_close(model.init(7), initial_values(model.weights, model.abstract_params(), 7, on_host=False), 1e-6)
