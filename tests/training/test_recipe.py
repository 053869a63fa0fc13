"""configs/efficient.yml, and the rules that carry its rate to other sizes."""

import json

import pytest

from MaxText import cli
from MaxText.errors import Refusal
from tests import kit

EFFICIENT = str(kit.ROOT / "configs" / "efficient.yml")
CONSTANT = {"lr_schedule_type": "constant", "warmup_steps": 0}
# The tiny model's own size.
REFERENCE = {"lr_reference_width": 32, "lr_reference_layers": 2, "lr_reference_batch_tokens": 128}
REFERENCE["lr_reference_steps"] = 6


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({}, 1),
        ({"base_emb_dim": 128}, 1 / 4),
        ({"base_emb_dim": 128, "lr_reference_width": 0}, 1),
        ({"base_num_decoder_layers": 32}, 1 / 2),
        ({"max_target_length": 64, "per_device_batch_size": 16, "gradient_accumulation_steps": 2}, 2),
        ({"devices": 8}, 1),
        ({"steps": 96}, 1 / 2),
        ({"steps": 3, "learning_rate_schedule_steps": 96}, 1 / 2),
        ({"steps": -1, "max_train_tokens": 96 * 128}, 1 / 2),
    ],
)
def test_the_rate_follows_the_size(keys, factor):
    schedule = kit.job(**CONSTANT | REFERENCE | keys).train_step.schedule
    assert schedule(1) == pytest.approx(0.01 * factor)


def test_two_rules_for_the_batch_are_refused():
    with pytest.raises(Refusal, match="both scale the learning rate"):
        kit.job(lr_reference_batch_tokens=128, auto_config_reference_batch=8)


def test_a_head_that_would_get_the_embeddings_rate_is_pointed_out(capsys):
    keys = {"param_groups": [{"match": "embedding", "learning_rate_scale": 25}], "logits_via_embedding": True}
    kit.job(**keys)
    assert "also the output head" not in capsys.readouterr().err
    kit.job(normalize_embedding_logits=False, **keys)
    assert "25 times the learning rate, but it is also the output head" in capsys.readouterr().err


def train(folder, devices=1, **keys):
    keys = kit.run_keys(folder, per_device_batch_size=4 / devices, gradient_accumulation_steps=2) | keys
    keys = {key: value for key, value in keys.items() if (key, value) != ("learning_rate", kit.TINY["learning_rate"])}
    with kit.on_devices(devices):
        assert cli.main(["train", EFFICIENT, *kit.arguments(keys)]) == 0
    return folder / keys["run_name"]


def rates(run):
    return dict(kit.metric(run, "learning/current_learning_rate"))


@pytest.mark.slow
def test_the_recipe_resumes_and_exports_as_qwen3(tmp_path, capsys):
    straight = train(tmp_path, run_name="straight", learning_rate_schedule_steps=6)
    peak = 0.02 * (64 / 32) * (4 / 2 * 128 / 2048 * 400 / 6) ** 0.25
    assert f"gives a peak of {peak:.3g}" in capsys.readouterr().out
    assert list(rates(straight).values()) == pytest.approx([peak] * 4 + [peak * 2 / 3, peak / 3])

    train(tmp_path, steps=3, learning_rate_schedule_steps=6)
    assert kit.metric(train(tmp_path, learning_rate_schedule_steps=6)) == kit.metric(straight)
    with kit.on_devices(1):
        assert cli.main(["export", f"load_parameters_path={straight}", f"export_path={tmp_path}/hf"]) == 0
    assert json.loads((tmp_path / "hf" / "config.json").read_text())["architectures"] == ["Qwen3ForCausalLM"]
    assert "no effect" not in capsys.readouterr().err


@pytest.mark.exhaustive
def test_the_recipe_on_a_mesh_and_as_llama(tmp_path):
    alone = train(tmp_path, run_name="alone", use_qk_norm=False)
    spread = train(tmp_path, devices=4, use_qk_norm=False, sharding_tolerance=1)
    assert dict(kit.metric(spread)) == pytest.approx(dict(kit.metric(alone)), rel=1e-3)
    with kit.on_devices(1):
        assert cli.main(["export", f"load_parameters_path={alone}", f"export_path={tmp_path}/hf"]) == 0
    assert json.loads((tmp_path / "hf" / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.exhaustive
def test_a_branch_of_another_length_goes_on_from_the_last_learning_rate(tmp_path, capsys):
    trunk = train(tmp_path, steps=2, learning_rate_schedule_steps=100, warmup_steps=0)
    keys = {"load_full_state_path": trunk / "checkpoints" / "1", "warmup_steps": 0, "wsd_decay_steps": 2}
    branch = train(tmp_path, run_name="branch", **keys)
    last = rates(trunk)[1]
    assert f"The learning rate goes on from {last:.3g}," in capsys.readouterr().out
    # The ramp lasts for as many steps as the trunk has had.
    peak = last * (100 / 6) ** 0.25
    assert rates(branch) == pytest.approx({2: (last + peak) / 2, 3: peak, 4: peak, 5: peak / 2})
