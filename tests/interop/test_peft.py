"""PEFT is the reference: each side's adapters give the same logits on the other."""

import json

import numpy as np
import pytest

from MaxText import api, cli
from MaxText.errors import Refusal
from tests import kit
from tests.interop import test_against_transformers, test_families
from tests.interop.test_against_transformers import TOKENS, their_logits, their_model

pytestmark = pytest.mark.peer

MODELS = test_against_transformers.MODELS | test_families.MODELS
WITH_EXPERTS = ("mixtral", "deepseek", "qwen3_moe", "glm4_moe", "gpt_oss", "llama4", "qwen3_next")
IN_CI = ("gpt2", "mixtral")
FAMILIES = [name if name in IN_CI else pytest.param(name, marks=pytest.mark.exhaustive) for name in MODELS]
EXACT = {"dtype": "float32", "scan_layers": True}


def random_model(name, folder):
    return (test_families if name in test_families.MODELS else test_against_transformers).random_model(name, folder)


def tune(folder, source, **keys):
    """Trains adapters, fast enough for them to matter, and returns the run."""
    shape = {key: value for key, value in kit.run_keys(folder).items() if not key.startswith(("base_", "head", "voc"))}
    start = {"base_output_directory": str(folder), "load_parameters_path": str(source), "enable_lora": True}
    with kit.on_devices(1):
        api.train(**shape | start | {"steps": 3, "learning_rate": 0.05, "warmup_steps": 0} | keys)
    return folder / keys.get("run_name", "run")


def export(run, target, *keys):
    with kit.on_devices(1):
        assert cli.main(["export", f"load_parameters_path={run}", f"export_path={target}", *keys]) == 0
    return target


def in_peft(adapter):
    import peft

    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    return peft.PeftModel.from_pretrained(their_model(base, dtype="float32"), adapter).eval()


def random_adapter(model, folder, **settings):
    import peft
    import torch

    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    for name, tensor in adapted.state_dict().items():
        if "lora_" in name:
            tensor += 0.1 * torch.randn_like(tensor)
    adapted.save_pretrained(folder)
    return adapted


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("name", FAMILIES)
def test_trained_adapters_give_our_logits_in_peft_and_when_merged(name, tmp_path):
    base = random_model(name, tmp_path / "base")
    run = tune(tmp_path, tmp_path / "base", lora_rank=3, lora_alpha=5)
    ours = kit.load(run).logits(TOKENS)
    assert np.abs(ours - their_logits(base)).max() > 0.05 * np.abs(ours).max()
    adapter = export(run, tmp_path / "adapter", "export_adapter=true")
    assert_same(their_logits(in_peft(adapter)), ours)
    assert_same(their_logits(their_model(export(run, tmp_path / "merged"))), ours)
    assert_same(kit.load(adapter, **EXACT).logits(TOKENS), ours)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_of_peft_gives_its_logits_here(name, tmp_path):
    random_model(name, tmp_path / "base")
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    if name.startswith(WITH_EXPERTS):  # With all, PEFT adapts the routers too.
        settings |= {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    theirs = random_adapter(their_model(tmp_path / "base"), tmp_path / "adapter", **settings)
    assert_same(kit.load(tmp_path / "adapter", **EXACT).logits(TOKENS), their_logits(theirs))


def test_an_uneven_adapter_goes_on_training_in_fused_projections_and_leaves_with_its_base(tmp_path):
    random_model("llama", tmp_path / "base")
    uneven = {"rank_pattern": {"up_proj": 5}, "alpha_pattern": {"v_proj": 1}, "layers_to_transform": [1]}
    modules = {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True}
    theirs = random_adapter(their_model(tmp_path / "base"), tmp_path / "adapter", r=2, **uneven, **modules)
    first = tune(tmp_path, tmp_path / "adapter", fused_mlp=True, learning_rate=0, run_name="first")
    assert_same(kit.load(first).logits(TOKENS), their_logits(theirs))
    second = tune(tmp_path, first)
    adapter = export(second, tmp_path / "out", "export_adapter=true")
    assert_same(their_logits(in_peft(adapter)), kit.load(second).logits(TOKENS))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "has use_dora"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight, which is no linear module's LoRA factor"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_what_is_more_than_lora_in_the_layers_is_refused(settings, message, tmp_path):
    random_model("llama", tmp_path / "base")
    random_adapter(their_model(tmp_path / "base"), tmp_path / "adapter", **settings)
    with pytest.raises(Refusal, match=message):
        kit.load(tmp_path / "adapter")
