"""Weights in Orbax checkpoints, under our names and MaxText's."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from MaxText import cli, pytrees
from MaxText.errors import Refusal
from MaxText.model.build import build_model
from MaxText.store import orbax_weights, trees
from MaxText.store.weights import initial_params
from tests import kit

DEEPSEEK = {"decoder_block": "deepseek", "num_experts": 2, "base_moe_mlp_dim": 8, "first_num_dense_layers": 1}


def build(devices=1, **keys):
    return build_model(kit.config(**keys), jax.devices()[:devices])


def saved(folder, model, unrolled=False):
    """Random parameters, which plain Orbax has written as MaxText would."""
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), model.abstract_params())
    stored = jax.device_put(orbax_weights.as_maxtext_stores(params, model, unrolled))
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder / "items", {"params": {"params": stored}})
    return params, pytrees.flat(stored)


@pytest.mark.parametrize(
    ("keys", "unrolled", "names"),
    [
        ({"decoder_block": "default"}, True, ["layers_1/pre_self_attention_norm/scale"]),
        (
            {"decoder_block": "gemma2", "sliding_window_size": 4, "use_post_attn_norm": True},
            False,
            ["layers/pre_ffw_norm_local/scale", "layers/post_self_attention_norm_global/scale"],
        ),
        ({"decoder_block": "gpt3"}, False, ["layers/mlp/mlp_layer_norm/bias", "layers/pre_self_attention_norm/bias"]),
        ({"decoder_block": "mistral", "num_experts": 2}, False, ["layers/MoeBlock_0/wi_0"]),
        (
            DEEPSEEK,
            True,
            ["dense_layers_0/mlp/wo/kernel", "moe_layers_0/DeepSeekMoeBlock_0/shared_experts/wo/kernel"],
        ),
    ],
    ids=["default", "gemma2", "gpt3", "mixtral", "deepseek"],
)
def test_maxtexts_names_and_layouts_load_onto_another_layer_axis(keys, unrolled, names, tmp_path):
    params, stored = saved(tmp_path, build(**keys), unrolled)
    assert {f"decoder/{name}" for name in names} <= stored.keys()
    model = build(2, param_scan_axis=0, **keys)
    loaded = orbax_weights.load_params(str(tmp_path), model)
    expected = jax.tree.map(lambda leaf, weight: leaf.swapaxes(0, 1) if weight.layers else leaf, params, model.weights)
    kit.assert_close(loaded, expected, 0)
    for leaf, wanted in zip(jax.tree.leaves(loaded), jax.tree.leaves(model.abstract_params()), strict=True):
        assert leaf.sharding.is_equivalent_to(wanted.sharding, leaf.ndim)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"logits_via_embedding": True}, "would not use, such as decoder/logits_dense/kernel"),
        ({"base_num_decoder_layers": 1}, "would not use, such as decoder/layers_1/"),
        ({"mlp_bias": True}, "layers_0/mlp/wi_0/bias: not stored"),
        ({"base_mlp_dim": 40}, r"\(32, 48\) stored, \(32, 40\) expected"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(keys, message, tmp_path):
    saved(tmp_path, build(), unrolled=True)
    with pytest.raises(Refusal, match=message):
        orbax_weights.load_params(str(tmp_path), build(**keys))


def test_multi_token_prediction_can_be_added_and_removed(tmp_path, capsys):
    plain = build()
    ahead = build(mtp_num_layers=1)
    params, _ = saved(tmp_path / "plain", plain)
    loaded = initial_params(kit.config(load_parameters_path=str(tmp_path / "plain")), ahead)
    assert jax.tree.structure(loaded) == jax.tree.structure(ahead.abstract_params())
    kit.assert_close(loaded["decoder"], params["decoder"], 0)
    params, _ = saved(tmp_path / "ahead", ahead)
    del params["mtp"]
    kit.assert_close(orbax_weights.load_params(str(tmp_path / "ahead"), plain), params, 0)
    assert capsys.readouterr().out.count("multi-token prediction module") == 2


@pytest.mark.slow
def test_a_parameter_only_run_opens_like_its_source(tmp_path, capsys):
    kit.write_corpus(tmp_path / "text.jsonl")
    run = kit.train(tmp_path, steps=2, decoder_block="gemma", grain_train_files=str(tmp_path / "text.jsonl")).folder
    keys = {"load_full_state_path": f"{run}/checkpoints/1/items", "base_output_directory": tmp_path, "run_name": "copy"}
    command = ["generate_param_only_checkpoint", *kit.arguments(keys | {"force_unroll": True, "jax_cache_dir": ""})]
    kit.finish(kit.start(*command))
    stored = trees.stored_shapes(trees.find_items(str(tmp_path / "copy" / "checkpoints" / "0" / "items")))
    assert stored.keys() == {"step", "params"}
    assert "pre_ffw_norm" in stored["params"]["params"]["decoder"]["layers_1"]
    original = kit.load(run)
    copy = kit.load(tmp_path / "copy")
    np.testing.assert_array_equal(copy.logits([[1, 2, 3]]), original.logits([[1, 2, 3]]))
    assert copy.generate("warp", max_new_tokens=3) == original.generate("warp", max_new_tokens=3)

    with kit.on_devices(1):
        assert cli.main([*command, f"jax_cache_dir={kit.JAX_CACHE}"]) == 2
    assert "has checkpoints already" in capsys.readouterr().err
    with pytest.raises(Refusal, match="holds parameters alone"):
        kit.train(tmp_path, run_name="copy")
