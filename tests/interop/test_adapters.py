"""An adapter gives the model that was trained, or it is refused. None of this needs PEFT."""

import shutil
from unittest import mock

import numpy as np
import pytest

from MaxText import pyconfig
from MaxText.errors import Refusal
from MaxText.store.implied_keys import config_for_trained
from tests import kit
from tests.interop import folders
from tests.interop.folders import TOKENS, WIDTH

LORA = {"enable_lora": True, "lora_rank": 2, "steps": 2, "learning_rate": 0.1, "warmup_steps": 0}
QUERY = "model.layers.0.self_attn.q_proj"
TEMPLATE = "{% for m in messages %}w9 {{ m.content }} </s> {% endfor %}{{ 'w8' if add_generation_prompt }}"


def factors(module, rank=2, seed=1):
    down, up = np.random.default_rng(seed).normal(0, 0.3, (2, rank, WIDTH)).astype(np.float32)
    return {f"base_model.model.{module}.lora_A.weight": down, f"base_model.model.{module}.lora_B.weight": up.T.copy()}


def write_adapter(folder, base, files=(), **fields):
    settings = {"base_model_name_or_path": str(base), "r": 2, "lora_alpha": 6, "target_modules": ["q_proj"]} | fields
    usual = {"adapter_config.json": settings, "adapter_model.safetensors": factors(QUERY)}
    return folders.write_files(folder, usual | dict(files))


def merged_by_formula(folder):
    down, up = factors(QUERY).values()
    tensors = folders.tensors()
    tensors[f"{QUERY}.weight"] += 6 / 2 * up @ down
    return folders.write(folder, {"model.safetensors": tensors})


def train(folder, source, name="run", **keys):
    folders.run("train", **folders.tuning_keys(folder, source, run_name=name, **keys))
    return folder / name


def logits(source, **keys):
    return folders.load(source, **keys).logits(TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize("use_ema", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_an_adapter_stays_with_its_checkpoint_while_the_base_trains_on(use_ema, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slowly = {"learning_rate": 2e-5, "lr_schedule_type": "constant", "warmup_steps": 0, "ema_decay": 0.5}
    start = folders.write(tmp_path / "start")
    train(tmp_path, start, "base", **slowly)
    run = train(tmp_path, "base", use_ema=use_ema, **LORA)
    before = folders.export(run, tmp_path / "before", export_adapter=True)
    train(tmp_path, start, "base", steps=2, **slowly)
    after = folders.export(run, tmp_path / "after", export_adapter=True)

    monkeypatch.chdir(start)
    for adapter in (before, after):
        kit.assert_close(logits(adapter), logits(run), 2e-6)
    with pytest.raises(Refusal, match="was trained on other weights"):
        logits(tmp_path / "base", hf_lora_adapter_path=str(before))

    # An export of that checkpoint serves as well, also in a narrower type.
    checkpoint = tmp_path / "base" / "checkpoints" / "0"
    copy = folders.export(checkpoint, tmp_path / "copy", use_ema=use_ema, weight_dtype="bfloat16")
    shutil.rmtree(checkpoint)
    kit.assert_close(logits(copy, hf_lora_adapter_path=str(before)), logits(run), 0.05)
    with pytest.raises(Refusal, match="which is gone"):
        logits(before)
    monkeypatch.chdir(tmp_path)
    folders.run("export", 2, load_parameters_path=run, export_path=tmp_path / "late", export_adapter=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"rope_max_timescale": 50}, "these rotary positions"),
        pytest.param({"vocab_size": 390}, "vocab_size=390", marks=pytest.mark.exhaustive),
        pytest.param({"normalization_layer_epsilon": 0.1}, "epsilon=0.1", marks=pytest.mark.exhaustive),
    ],
)
def test_a_run_that_differs_from_its_base_in_more_than_adapters_has_no_adapter(keys, cause, tmp_path, capsys):
    run = train(tmp_path, folders.write(tmp_path / "base"), **LORA | keys)
    folders.run("export", 2, load_parameters_path=run, export_path=tmp_path / "adapter", export_adapter=True)
    assert cause in capsys.readouterr().err and not (tmp_path / "adapter").exists()
    kit.assert_close(logits(folders.export(run, tmp_path / "whole")), logits(run))


@pytest.mark.exhaustive
def test_a_folder_that_was_replaced_is_no_base(tmp_path, capsys):
    run = train(tmp_path, folders.write(tmp_path / "base"), **LORA)
    adapter = folders.export(run, tmp_path / "adapter", export_adapter=True)
    folders.write(tmp_path / "base", {"model.safetensors": folders.tensors(seed=1)})
    with pytest.raises(Refusal, match="was trained on other weights"):
        logits(adapter)
    folders.run("export", 2, load_parameters_path=run, export_path=tmp_path / "again", export_adapter=True)
    assert "no longer has the weights" in capsys.readouterr().err


@pytest.mark.slow
def test_an_adapter_beside_full_weights_is_applied_once(tmp_path):
    both = write_adapter(folders.write(tmp_path / "both"), base="elsewhere/base")
    expected = logits(merged_by_formula(tmp_path / "merged"))
    kit.assert_close(logits(both), expected)
    kit.assert_close(logits(both, hf_lora_adapter_path=str(both)), expected)
    with pytest.raises(Refusal, match="holds an adapter as well as weights"):
        logits(write_adapter(tmp_path / "second", base=both))


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": TEMPLATE},
        {"tokenizer_config.json": {"chat_template": TEMPLATE}},
        {"tokenizer.json": folders.words(), "tokenizer_config.json": {"eos_token": "</s>", "chat_template": TEMPLATE}},
    ],
    ids=["file", "settings", "tokenizer"],
)
def test_an_adapter_brings_its_chat_template(files, tmp_path):
    base = folders.write(tmp_path / "base", {"chat_template.jinja": "w3 {{ messages[0].content }}"})
    adapter = write_adapter(tmp_path / "adapter", base, files)
    (expected,) = folders.load(merged_by_formula(tmp_path / "merged")).generate("w9 w5 </s> w8", 4)
    question = [{"role": "user", "content": "w5"}]
    assert folders.load(adapter).chat(question, 4) == expected.strip()
    assert folders.load(folders.export(adapter, tmp_path / "out")).chat(question, 4) == expected.strip()


def test_a_base_on_the_hub_is_read_at_the_adapters_revision(tmp_path):
    snapshots = {"old": folders.write(tmp_path / "old", rope_theta=77.0), None: folders.write(tmp_path / "new")}

    def download(model, name, revision=None, token=None):
        from huggingface_hub.errors import EntryNotFoundError

        if model != "owner/name" or not (snapshots[revision] / name).exists():
            raise EntryNotFoundError(name)
        return snapshots[revision] / name

    adapter = write_adapter(tmp_path / "adapter", "owner/name", revision="old")
    with mock.patch("huggingface_hub.hf_hub_download", download):
        config = config_for_trained(pyconfig.Request(overrides={"load_parameters_path": str(adapter)}))
    assert config.positions.rope_max_timescale == 77


@pytest.mark.slow
def test_only_the_modules_layers_and_ranks_of_an_adapter_go_on_training(tmp_path):
    second_layer = {name.replace(".0.", ".1."): tensor for name, tensor in folders.tensors(seed=1).items()}
    base = folders.write(
        tmp_path / "base", {"model.safetensors": second_layer | folders.tensors()}, num_hidden_layers=2
    )
    tensors = factors(QUERY) | factors("model.layers.0.self_attn.v_proj", rank=1, seed=2)
    settings = {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [0], "rank_pattern": {"v_proj": 1}}
    adapter = write_adapter(tmp_path / "adapter", base, {"adapter_model.safetensors": tensors}, **settings)
    keys = {key: value for key, value in LORA.items() if key != "lora_rank"}
    run = train(tmp_path, adapter, **keys)
    shutil.rmtree(adapter)
    train(tmp_path, adapter, **keys | {"steps": 2})

    before = folders.read(base / "model.safetensors")
    after = folders.read(folders.export(run, tmp_path / "merged") / "model.safetensors")
    ranks = {name: np.linalg.matrix_rank(np.atleast_2d(after[name] - before[name]), 1e-4) for name in before}
    trained = {f"{QUERY}.weight": 2, "model.layers.0.self_attn.v_proj.weight": 1}
    assert {name: rank for name, rank in ranks.items() if rank} == trained
    exported = folders.export(run, tmp_path / "out", export_adapter=True)
    assert folders.read(exported / "adapter_model.safetensors").keys() == tensors.keys()
    kit.assert_close(logits(exported), logits(run))
