"""With default keys, loaded weights are trained and opened as their own files say."""

import json

import numpy as np
import pytest
import yaml

from MaxText import pyconfig
from MaxText.errors import Refusal
from MaxText.run.config import config_for_training
from tests import kit
from tests.interop import folders

BALANCE = "load_balance_loss_weight"
BIAS_RATE = "routed_bias_update_rate"
DEEPSEEK = {"model_type": "deepseek_v3", "n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 0}
DEEPSEEK |= {"n_group": 1, "topk_group": 1, "num_key_value_heads": 2}
MIXTRAL = {"model_type": "mixtral", "num_key_value_heads": 2, "router_aux_loss_coef": 0.02}
BIASED = {"decoder_block": "glm4_moe", "num_experts": 4, "num_experts_per_tok": 2, "routed_bias": True}
BIASED |= {"base_moe_mlp_dim": 16, "base_num_decoder_layers": 1}


def keys_for(config="base.yml", **keys):
    return config_for_training(pyconfig.Request(config, {"grain_train_files": "corpus.jsonl"} | keys)).flat()


@pytest.mark.parametrize("config", ["base.yml", "sft.yml", "dpo.yml"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"pad_token_id": 3}, {"hf_weight_units": True, "padding_idx": 3, BALANCE: 0.01}),
        (MIXTRAL, {BALANCE: 0}),
        (MIXTRAL | {"output_router_logits": True}, {BALANCE: 0.02}),
        (DEEPSEEK, {BALANCE: 0, BIAS_RATE: 0}),
    ],
)
def test_a_hugging_face_model_is_updated_as_in_transformers(fields, expected, config, tmp_path):
    keys = keys_for(config, load_parameters_path=str(folders.write(tmp_path, **fields)))
    assert {key: keys[key] for key in expected} == expected


def test_the_users_keys_win(tmp_path):
    chosen = {"hf_weight_units": False, BALANCE: 0.01, BIAS_RATE: 0.001}
    source = folders.write(tmp_path, **DEEPSEEK, pad_token_id=3)
    keys = keys_for("sft.yml", load_parameters_path=str(source), **chosen)
    assert keys.items() >= (chosen | {"padding_idx": -1}).items()


def test_weights_that_were_converted_first_are_updated_alike(tmp_path):
    source = folders.write(tmp_path / "in", pad_token_id=3)
    named = {"base_output_directory": tmp_path, "run_name": "converted"}
    folders.run("generate_param_only_checkpoint", load_parameters_path=source, **named)
    keys = keys_for(load_parameters_path=str(tmp_path / "converted"))
    assert (keys["hf_weight_units"], keys["padding_idx"]) == (True, 3)


def test_only_pretraining_goes_on_moving_the_routing_bias_of_a_run(tmp_path):
    keys = kit.config(run_name="run", **BIASED).flat()
    start = {"load_parameters_path": str(folders.write_files(tmp_path, {"config.yml": yaml.safe_dump(keys)}))}
    assert [keys_for(config, **start)[BIAS_RATE] for config in ("base.yml", "sft.yml", "dpo.yml")] == [0.001, 0, 0]
    assert keys_for(enable_lora=True, **start)[BIAS_RATE] == 0


@pytest.mark.exhaustive
def test_tuning_leaves_the_routing_bias_of_a_run_where_it_was(tmp_path):
    def biases(run):
        tensors = folders.read(folders.export(run, tmp_path / f"{run.name}-hf") / "model.safetensors")
        return tensors["model.layers.0.mlp.gate.e_score_correction_bias"]

    kit.write_corpus(tmp_path / "corpus.jsonl")
    kit.train(tmp_path, grain_train_files=str(tmp_path / "corpus.jsonl"), steps=1, **BIASED)
    record = json.dumps({"prompt": "warp", "completion": "weft"})
    keys = folders.tuning_keys(tmp_path, tmp_path / "run", run_name="tuned", use_sft=True, max_target_length=64)
    keys["grain_train_files"].write_text(record + "\n")
    folders.run("train", **keys)
    before = biases(tmp_path / "run")
    assert before.any()
    np.testing.assert_array_equal(biases(tmp_path / "tuned"), before)


@pytest.mark.slow
def test_a_run_that_began_with_the_earlier_defaults_keeps_them(tmp_path):
    source = folders.write(tmp_path / "in", pad_token_id=3)
    keys = folders.tuning_keys(tmp_path, source, learning_rate=0.1, learning_rate_schedule_steps=3, steps=3)
    folders.run("train", **keys | {"hf_weight_units": False, "run_name": "straight"})
    folders.run("train", **keys | {"hf_weight_units": False, "steps": 1})
    folders.run("train", **keys)
    assert kit.metric(tmp_path / "run") == kit.metric(tmp_path / "straight")


@pytest.mark.parametrize(
    ("settings", "keys", "first"),
    [
        ({"bos_token": None, "add_bos_token": False}, {}, 5),
        ({"bos_token": None}, {}, 5),
        ({"bos_token": "<s>", "add_bos_token": False}, {}, 5),
        ({"bos_token": "<s>", "add_bos_token": False}, {"add_bos": True}, 0),
        ({"bos_token": "<s>"}, {}, 0),
    ],
)
def test_a_named_tokenizer_that_declines_a_bos_gets_none(settings, keys, first, tmp_path):
    named = folders.write(tmp_path / "in", {"tokenizer_config.json": settings | {"eos_token": "</s>"}}, bos_token_id=7)
    assert folders.first_document(tmp_path, "", "w5 w6", tokenizer_path=named, **keys)[0] == first


@pytest.mark.slow
def test_the_config_file_that_trained_a_run_opens_the_run_and_not_its_first_weights(tmp_path):
    keys = folders.tuning_keys(tmp_path, folders.write(tmp_path / "in"), learning_rate=0.1, warmup_steps=0)
    file = tmp_path / "tuning.yml"
    file.write_text(yaml.safe_dump(json.loads(json.dumps(keys, default=str))))
    folders.run("train", config=file)
    folders.run("export", config=file, export_path=tmp_path / "out")
    expected = folders.read(folders.export(tmp_path / "run", tmp_path / "by_path") / "model.safetensors")
    kit.assert_close(folders.read(tmp_path / "out" / "model.safetensors"), expected, 0)


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3-235b-a22b"])
def test_the_qwen3_moe_presets_have_the_rotary_base_of_the_models_of_their_names(name):
    """The later models whose names end in 2507 have other bases."""
    assert pyconfig.load(pyconfig.Request(overrides={"model_name": name})).positions.rope_max_timescale == 10**6


def test_a_preset_does_not_overrule_the_rotary_base_that_comes_with_weights(tmp_path):
    fields = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    fields |= {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "vocab_size": 128256}
    same = folders.write(tmp_path / "same", **fields, rope_theta=5e5)
    assert keys_for(model_name="llama3-8b", load_parameters_path=str(same))["rope_max_timescale"] == 5e5
    longer = folders.write(tmp_path / "longer", **fields, rope_theta=8e6)
    with pytest.raises(Refusal, match="the preset or config has these rotary positions"):
        keys_for(model_name="llama3-8b", load_parameters_path=str(longer))


@pytest.mark.parametrize("as_run", [False, True])
def test_yarn_keeps_the_base_and_the_pairs_of_the_weights(as_run, tmp_path):
    source = folders.write(tmp_path / "in", rope_theta=300.0)
    if as_run:
        named = {"base_output_directory": tmp_path, "run_name": "run"}
        folders.run("generate_param_only_checkpoint", load_parameters_path=source, **named)
        source = tmp_path / "run"
        with pytest.raises(Refusal, match="pairs other channels"):
            keys_for(load_parameters_path=str(source), rope_type="llama3.1")
    unscaled = {"rope_type": "yarn", "rope_factor": 1}
    kit.assert_close(
        folders.load(source, **unscaled).logits(folders.TOKENS), folders.load(source).logits(folders.TOKENS)
    )
    assert keys_for(load_parameters_path=str(source), **unscaled)["rope_theta"] == 300


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"rope_theta": 5e5}, {"rope_max_timescale": 5e5}),
        ({"rope_type": "yarn", "rope_max_timescale": 5e5}, {"rope_theta": 5e5}),
        ({"rope_factor": 4}, {"rope_type": "yarn"}),
        (BIASED | {"weight_dtype": "bfloat16"}, {BIAS_RATE: 0}),
    ],
)
def test_keys_that_would_give_another_model_than_they_ask_for_are_refused(keys, fix):
    with pytest.raises(Refusal, match="has no effect|would round"):
        keys_for(**keys)
    assert keys_for(**keys | fix).items() >= fix.items()
