"""Generating through `decode`, the API and the microbenchmark."""

import json

import numpy as np
import pytest

from MaxText import cli
from MaxText.errors import Refusal
from MaxText.inference.text import TextStream
from tests import kit


def command(capsys, name, run, exit_code=0, **keys):
    usual = {"load_parameters_path": run, "jax_cache_dir": kit.JAX_CACHE, "max_prefill_predict_length": 8}
    with kit.on_devices(1):
        assert cli.main([name, *kit.arguments(usual | keys)]) == exit_code
    return "".join(capsys.readouterr())


@pytest.mark.smoke
def test_generation_follows_what_was_learned_and_stops(trained):
    model = kit.load(trained)
    assert model.generate(["abc", "abcdefghijklmnopqrstuv"], 8) == ["defghijk", "wxyz"]
    assert model.generate("abc", 8, decode_stop_strings=["gh"]) == ["def"]
    hot = {"decode_sampling_strategy": "weighted", "decode_sampling_temperature": 5}
    first, again, other = (model.generate("abc", 8, decode_seed=seed, **hot) for seed in (1, 1, 2))
    assert first == again != other
    with pytest.raises(Refusal, match="does not take temperature"):
        model.generate("abc", temperature=1)


def test_prompts_from_a_file_streaming_and_the_assertion(trained, tmp_path, capsys):
    (tmp_path / "prompts.jsonl").write_bytes('"abc"\r\n\r\n{"prompt": "a"}\r\n'.encode("utf-8-sig"))
    keys = {"prompts_file": tmp_path / "prompts.jsonl", "autoregressive_decode_assert": "def"}
    for stream in (False, True):
        output = command(capsys, "decode", trained, 1, decode_stream=stream, **keys)
        assert "Input `abc` -> `defghijkl`\nInput `a` -> `bcdefghij`\nerror: A completion does not start" in output


@pytest.mark.parametrize("stream", [False, True])
def test_streaming_prints_text_before_the_last_token_is_made(trained, capsys, monkeypatch, stream):
    printed_meanwhile = []
    add = TextStream.add

    def watched(self, *arguments):
        printed_meanwhile.append(capsys.readouterr().out)
        return add(self, *arguments)

    monkeypatch.setattr(TextStream, "add", watched)
    command(capsys, "decode", trained, prompt="abc", decode_stream=stream)
    assert ("`def" in "".join(printed_meanwhile)) == stream


def test_a_prompts_cache_is_written_and_read(trained, tmp_path, capsys):
    model = kit.load(trained)
    keys = {"prefill_cache_dir": str(tmp_path)}
    assert model.generate("abc", 4, **keys) == model.generate("abc", 4, load_from_prefill_dir=True, **keys) == ["defg"]
    with pytest.raises(Refusal, match="no intact cache for this prompt"):
        model.generate("abd", 4, load_from_prefill_dir=True, **keys)

    [saved] = tmp_path.iterdir()
    saved.rename(tmp_path / f"{'0' * 32}.safetensors")  # As format 1 named its files.
    assert model.generate("abc", 4, load_from_prefill_dir=True, **keys) == ["defg"]
    assert "An earlier release wrote" in capsys.readouterr().err


@pytest.mark.slow
def test_quantized_weights_are_close_and_come_back_from_disk(trained, tmp_path):
    (tmp_path / "bits.json").write_text(json.dumps({".*/wi_0": {"w_bits": 4}, "__default__": {"w_bits": 8}}))
    ids = np.array([[256, *b"abcdefg"]])
    mixed = {"quantization": "intmp", "quant_cfg_path": str(tmp_path / "bits.json")}
    exact, int8 = (kit.load(trained, **keys).logits(ids) for keys in ({}, {"quantization": "int8"}))
    narrow = kit.load(trained, save_quantized_params_path=str(tmp_path / "small"), **mixed).logits(ids)
    assert 0 < np.abs(int8 - exact).mean() < np.abs(narrow - exact).mean() < 0.1
    again = kit.load(tmp_path / "small", checkpoint_is_quantized=True, model_call_mode="inference")
    np.testing.assert_array_equal(again.logits(ids), narrow)
    assert again.generate("abc", 4) == ["defg"]
    with pytest.raises(Refusal, match="Add checkpoint_is_quantized=true"):
        kit.load(tmp_path / "small")
    with pytest.raises(Refusal, match="model_call_mode is for inference"):
        kit.job(model_call_mode="inference")


def test_the_cache_keys_set_its_format(trained):
    loaded = kit.load(trained)._loaded
    keys = {
        "quantize_kvcache": True,
        "kv_quant_dtype": "int4",
        "kv_quant_axis": "dkv",
        "ar_cache_axis_order": "2,0,1,3",
    }
    cache = loaded.engine(loaded.config.replace(use_ragged_attention=True, ragged_block_size=32, **keys), 5)._caches[0]
    assert [(part.shape, part.dtype.name) for part in cache.stored[0]] == [
        ((2, 5, 1, 8), "int4"),
        ((2, 5, 1, 1), "float32"),
    ]
    assert cache.format.block == 32
    default_order = loaded.config.override(ar_cache_axis_order="1,2,0,3")
    assert loaded.engine(default_order, 1)._caches[0].format.order == (1, 2, 0, 3)
    assert loaded.engine(loaded.config, 1)._caches[0].format.order == (0, 2, 1, 3)


def test_the_microbenchmark(trained, tmp_path, capsys, monkeypatch):
    (tmp_path / "about.json").write_text('{"machine": "test"}')
    monkeypatch.setenv("JAX_COORDINATOR_IP", "127.0.0.1")  # An incomplete launcher, which would be refused.
    keys = {"inference_microbenchmark_prefill_lengths": "4,9", "inference_microbenchmark_loop_iters": 2}
    keys["inference_microbenchmark_log_file_path"] = tmp_path / "out.json"
    keys |= {
        "inference_metadata_file": tmp_path / "about.json",
        "inference_benchmark_test": True,
        "per_device_batch_size": 2,
    }
    command(capsys, "inference_microbenchmark", trained, **keys)
    results = json.loads((tmp_path / "out.json").read_text())
    assert [(entry["tokens"], entry["repeats"]) for entry in (*results["prefill"], results["generate"])] == [
        (4, 2),
        (9, 2),
        (2, 2),
    ]
    assert results["metadata"] == {"machine": "test"}
    assert "generation" not in command(
        capsys, "inference_microbenchmark", trained, inference_microbenchmark_stages="prefill", **keys
    )


@pytest.mark.peer
def test_smollm2_generates_as_in_transformers(capsys):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M"
    prompts = ["The history of weaving", "def fibonacci(n):", "One, two, three, " * 6]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = tokenizer(prompts[0], return_tensors="pt").input_ids
    expected = theirs.generate(ids, max_new_tokens=64, do_sample=False)[0, ids.shape[1] :]
    ours = kit.load(f"hf://{name}", dtype="float32")
    assert len(expected) == 64
    assert ours.generate(prompts[0], 64) == [tokenizer.decode(expected)]
    assert ours.generate(prompts, 12) == [ours.generate(prompt, 12)[0] for prompt in prompts]


@pytest.mark.peer
def test_logits_are_compared_with_a_hugging_face_model(trained, tmp_path, capsys):
    pytest.importorskip("transformers")
    command(capsys, "export", trained, export_path=tmp_path / "hf")
    output = command(capsys, "decode", trained, prompt="abc", hf_model_path=tmp_path / "hf")
    assert "same top token at 4 of 4" in output
    assert float(output.partition("logit difference ")[2].partition(",")[0]) < 1e-3
