"""The parts of conversion that need no `transformers`: files, refusals and the commands."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from MaxText import cli, tokenizer
from MaxText.errors import Refusal
from MaxText.interop import hf_config, hf_files, hf_weights
from MaxText.model.build import build_model
from tests import kit


def build(devices=1, **keys):
    config = kit.config(**keys)
    return config, build_model(config, jax.devices()[:devices])


def written(folder, **keys):
    config, model = build(**keys)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(leaf.dtype), model.abstract_params())
    fields = hf_config.write(config.flat(), model.spec)
    hf_files.write_tensors(folder, hf_weights.tensors(jax.device_put(params), model, hf_config.read(fields)))
    (folder / "config.json").write_text(json.dumps(fields))
    return params


def test_bfloat16_in_several_files_loads_onto_a_mesh(tmp_path, monkeypatch):
    monkeypatch.setattr(hf_files, "_SHARD_BYTES", 20_000)
    keys = {"num_experts": 4, "rope_type": "llama3.1", "weight_dtype": "bfloat16", "head_dim": 16}
    params = written(tmp_path, **keys)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    _, model = build(8, ici_expert_parallelism=2, ici_tensor_parallelism=2, **keys)
    kit.assert_close(hf_weights.load_params(hf_files.find(str(tmp_path)), model), params, 0)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"model_type": "falcon"}, "model_type=falcon"),
        (
            {"model_type": "mixtral_next", "num_local_experts": 4, "lookahead": 2, "use_cache": True},
            "nearest family is mixtral, which does not understand these fields: lookahead\\.",
        ),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "nearest family is llama"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type=dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "without factor"),
        ({"model_type": "olmo3", "rope_scaling": {"rope_type": "yarn", "factor": 2, "truncate": False}}, "truncate"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "qwen3", "num_hidden_layers": 1, "layer_types": ["sliding_attention"]}, "sliding_window"),
        ({"model_type": "qwen3_next", "layer_types": ["linear_attention"]}, "layer_types"),
        ({"model_type": "smollm3", "no_rope_layer_interval": 0}, "no_rope_layer_interval"),
        ({"model_type": "gpt_oss", "swiglu_limit": -1}, "swiglu_limit"),
        ({"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ({"model_type": "gemma2", "num_hidden_layers": 3}, "num_hidden_layers"),
        ({"model_type": "gemma2", "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}, "layer_types"),
        ({"model_type": "deepseek_v2", "norm_topk_prob": True}, "norm_topk_prob"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_field_is_refused_by_name(fields, name):
    with pytest.raises(Refusal, match=name):
        hf_config.read({"model_type": "llama"} | fields)


@pytest.mark.parametrize(
    ("keys", "lost"),
    [
        ({"decoder_block": "default"}, "residual=parallel_shared_norm"),
        ({"use_untrainable_positional_embedding": True}, "use_untrainable_positional_embedding=True"),
        ({"final_logits_soft_cap": 3}, "final_logits_soft_cap=3"),
        ({"rope_type": "llama3.1", "rope_linear_scaling_factor": 2}, "these rotary positions"),
        ({"num_experts": 4, "routed_scaling_factor": 2}, "routed_scaling_factor=2"),
    ],
)
def test_a_model_that_transformers_cannot_compute_is_not_exported(keys, lost):
    config, model = build(**keys)
    with pytest.raises(Refusal, match=f"cannot have {lost}"):
        hf_config.write(config.flat(), model.spec)


def test_files_that_do_not_fit_are_refused_and_changed_keys_announced(tmp_path, capsys):
    written(tmp_path)
    source = hf_files.find(str(tmp_path))
    file = tmp_path / "model.safetensors"
    hf_weights.load_params(source, build(rope_max_timescale=99)[1])
    assert "this model has these rotary positions" in capsys.readouterr().err

    intact = safetensors.numpy.load_file(file)
    norm = "model.norm.weight"
    for tensors, message in (
        (intact | {"model.layers.0.self_attn.sinks": intact[norm]}, "would not use, such as model.layers.0.self_attn"),
        (intact | {norm: intact[norm][:5]}, r"\(5,\) stored, \(32,\) expected"),
        (intact | {norm: intact[norm].astype(np.int8)}, "quantized to I8"),
        ({norm: intact[norm]}, "not stored"),
    ):
        safetensors.numpy.save_file(tensors, file)
        with pytest.raises(Refusal, match=message):
            hf_weights.load_params(source, build()[1])
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(Refusal, match="is damaged"):
        source.tensors()
    file.unlink()
    with pytest.raises(Refusal, match="has no model.safetensors"):
        source.tensors()


@pytest.mark.slow
def test_a_run_is_exported_and_trained_further_without_repeating_a_key(tmp_path, capsys):
    kit.write_corpus(tmp_path / "text.jsonl")
    data = {"grain_train_files": str(tmp_path / "text.jsonl")}
    target = tmp_path / "exported"
    run = kit.train(tmp_path, steps=2, **data).folder
    command = ["export", f"base_output_directory={tmp_path}", "run_name=run", f"export_path={target}"]
    with kit.on_devices(1):
        assert [cli.main([*command, f"jax_cache_dir={kit.JAX_CACHE}"]) for _ in range(2)] == [0, 2]
    assert "nothing is overwritten" in capsys.readouterr().err
    original = kit.load(run)
    exported = kit.load(target, dtype="float32", max_target_length=16)
    kit.assert_close(exported.logits([[1, 2, 3]]), original.logits([[1, 2, 3]]))
    assert exported.generate("warp", max_new_tokens=3) == original.generate("warp", max_new_tokens=3)

    keys = data | {"base_output_directory": tmp_path, "run_name": "tuned", "load_parameters_path": target}
    keys |= {"max_target_length": 16, "per_device_batch_size": 8, "jax_cache_dir": kit.JAX_CACHE}
    with kit.on_devices(1):
        assert cli.main(["train", *kit.arguments(keys), "steps=1"]) == 0
        shutil.rmtree(target)
        assert cli.main(["train", *kit.arguments(keys), "steps=2"]) == 0
    assert "resuming at step 1" in capsys.readouterr().out
    assert tokenizer.load_saved(tmp_path / "tuned" / "tokenizer").bos_id == 256
