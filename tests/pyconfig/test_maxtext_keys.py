"""The keys of today's MaxText: other spellings of ours, and those that are not built."""

import json

import pytest
import yaml

from MaxText.errors import Refusal
from MaxText.pyconfig import Request, aliases, load, unbuilt
from MaxText.pyconfig.config import OWNERS

pytestmark = pytest.mark.smoke


def config_of(*arguments):
    return load(Request.parse([str(argument) for argument in arguments]))


@pytest.mark.parametrize(
    ("theirs", "ours", "other_value"),
    [
        ("learning_rate_final_fraction=3e-1", "cosine_learning_rate_final_fraction=0.3", "0.2"),
        ("dpo.dpo_beta=0.5", "dpo_beta=0.5", "0.1"),
        ("dpo.dpo_label_smoothing=0.25", "dpo_label_smoothing=.25", "0"),
        ("original_max_position_embeddings=512", "original_seq_len=512", "256"),
        ("compile_xla_flags=--a=1,2  --b", "compiler_flags=['--a=1,2', '--b']", "[--b]"),
        ("ici_context_parallelism=4", "ici_sequence_parallelism=4.0", "1"),
        ("dcn_context_parallelism=2", "dcn_sequence_parallelism=2", "4"),
    ],
)
def test_both_spellings_give_one_config_and_must_agree(theirs, ours, other_value):
    key = ours.partition("=")[0]
    expected = config_of("use_dpo=true", ours)
    assert key in expected.changed()
    assert config_of("use_dpo=true", theirs) == expected
    assert config_of("use_dpo=true", theirs, ours) == expected
    with pytest.raises(Refusal, match=f"{theirs} and {key}=.* two spellings"):
        config_of("use_dpo=true", theirs, f"{key}={other_value}")


def test_dotted_keys_nest_in_yaml_and_a_later_source_wins_in_either_spelling(tmp_path):
    (tmp_path / "a.yml").write_text("use_dpo: true\ndpo:\n  algo: dpo\n  dpo_beta: 0.5\noriginal_seq_len: 8\n")
    keys = config_of(tmp_path / "a.yml", "original_max_position_embeddings=16").changed()
    assert keys == {"use_dpo": True, "dpo_beta": 0.5, "original_seq_len": 16}


def test_allow_resume_changes_takes_either_spelling():
    config = config_of("allow_resume_changes=original_max_position_embeddings,head_dim")
    assert config.checkpoint.allow_resume_changes == ("original_seq_len", "head_dim")


@pytest.mark.parametrize(
    ("arguments", "project"),
    [
        ("enable_wandb=True", "maxtext"),
        ("enable_wandb=true wandb_project_name=mine", "mine"),
        ("enable_wandb=true wandb_project=mine", "mine"),
        ("enable_wandb=false wandb_project_name=mine", ""),
    ],
)
def test_wandb_is_switched_on_as_in_maxtext(arguments, project):
    assert config_of(*arguments.split()).telemetry.wandb_project == project


@pytest.mark.parametrize("argument", ["enable_wandb=false", "wandb_project_name=other", "enable_wandb=perhaps"])
def test_wandb_keys_must_agree(argument):
    with pytest.raises(Refusal, match=argument.partition("=")[0]):
        config_of("wandb_project=mine", argument)


def test_an_unbuilt_key_is_quiet_noted_or_refused_by_its_value():
    quiet = config_of("use_tokamax_splash=False", "use_multimodal=false", "ds41_hc_eps=1e-6", "enable_autocheckpoint=1")
    assert quiet.hints() == []
    assert quiet.flat() == config_of().flat()

    (note,) = config_of("use_tokamax_splash=True").replace(steps=3).hints()
    assert note.startswith("use_tokamax_splash is a MaxText key that has no effect here: it tunes attention kernels")

    with pytest.raises(Refusal, match="use_multimodal=true is a MaxText setting.*no vision"):
        config_of("use_multimodal=true")


def test_a_default_that_maxloom_does_not_follow_is_noted():
    assert config_of("grain_packing_type=concat_then_split").hints() == []
    assert "see packing" in config_of("grain_packing_type=first_fit").hints()[0]
    with pytest.raises(Refusal, match="best_fit"):
        config_of("grain_packing_type=best_fit")


def test_only_the_last_value_of_an_unbuilt_key_counts(tmp_path):
    (tmp_path / "a.yml").write_text("use_multimodal: true\n")
    assert config_of(tmp_path / "a.yml", "use_multimodal=false").hints() == []


def test_a_built_key_wins_over_the_table(monkeypatch):
    monkeypatch.setitem(unbuilt.table(), "head_dim", unbuilt.table()["use_multimodal"])
    assert config_of("head_dim=8").model.head_dim == 8


def test_every_newer_key_of_maxtext_loads_at_its_default(reference_data):
    lines = (reference_data / "reference" / "maxtext_newer_keys.txt").read_text().splitlines()
    texts = dict(line.split(": ", 1) for line in lines)
    assert len(texts) == 700
    texts["dump_jaxpr_local_dir"] = '""'  # The list describes this default in words.
    texts = {key: text for key, text in texts.items() if key not in OWNERS}
    noted = {key for key, entry in unbuilt.table().items() if entry.default not in entry.already_done}
    assert len(noted) < 10

    from_yaml = load(Request(overrides={key: yaml.safe_load(text) for key, text in texts.items()}))
    from_arguments = config_of(*(f"{key}={text}" for key, text in texts.items()))
    for config in (from_yaml, from_arguments):
        assert config.changed() == {}
        assert {hint.split()[0] for hint in config.hints()} == noted - OWNERS.keys()
    assert not aliases.NAMES & unbuilt.table().keys()


@pytest.mark.parametrize(
    ("job", "noted"),
    [
        ("llama3.1-70b-tpu7x", "use_tokamax_splash"),
        ("llama3.1-70b-128k-tpu7x", "num_vocab_tiling dq_reduction_steps use_tokamax_splash use_max_logit_estimate"),
        ("llama3.1-70b-fp8-tpu7x", "use_tokamax_splash use_qwix_quantization"),
        (
            "deepseek3-671b-tpu7x",
            "use_tokamax_splash cost_estimate_flops_fwd cost_estimate_flops_bwd float32_weight_sum use_tokamax_gmm",
        ),
        ("llama3.1-8b-v6e", ""),
        ("llama3.1-70b-v6e", ""),
        ("mixtral-8x7b-dropless-v6e", ""),
        ("mixtral-8x7b-dropped-v6e", "megablox"),
        ("llama2-7b-v5e", "use_qwix_quantization"),
        ("llama3.1-8b-v5e", "use_qwix_quantization"),
    ],
)
def test_published_jobs_load_as_they_are_written(reference_data, job, noted):
    recipe = json.loads((reference_data / "reference" / "published_recipes.json").read_text())[job]
    arguments = [f"{key}={text}" for key, text in recipe["keys"].items()]
    config = config_of(*arguments, f"compile_xla_flags={' '.join(recipe['flags'])}")
    assert config.batch.per_device_batch_size == float(recipe["keys"]["per_device_batch_size"])
    assert config.runtime.compiler_flags == tuple(recipe["flags"])
    assert [hint.split()[0] for hint in config.hints()] == noted.split()
