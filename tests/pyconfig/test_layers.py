"""How the sources of keys are read and merged."""

import json
import re

import pytest
import yaml

from MaxText import cli
from MaxText.errors import Refusal
from MaxText.pyconfig import Request, Trait, keys_with, load, reference, suggestions, unbuilt
from MaxText.pyconfig.config import OWNERS, SECTIONS
from MaxText.pyconfig.files import STORED_ONLY, defaults
from tests import kit

pytestmark = pytest.mark.smoke


def keys_of(*arguments, implied=None):
    return load(Request.parse([str(argument) for argument in arguments]), implied).flat()


def test_every_key_has_one_owner():
    assert sorted(key for section in SECTIONS.values() for key in section.model_fields) == sorted(defaults())


def test_reference_keys_and_defaults_are_kept(reference_data):
    path = reference_data / "reference" / "maxtext_base.yml"
    theirs = keys_of(path)
    ours = keys_of()
    assert len(yaml.safe_load(path.read_text())) == 276
    differing = {key for key in ours if ours[key] != theirs[key]}
    assert differing <= {"hardware", "tokenizer_path", "tokenizer_type", "dataset_type", "scan_layers", "remat_policy"}


def test_the_generated_manual_is_current():
    assert (kit.ROOT / "docs" / "configuration.md").read_text() == reference.render() + "\n"
    assert all(f"| `{key}` |" in reference.render() for key in OWNERS.keys() - STORED_ONLY.keys())


def test_numbers_and_booleans_are_read_from_every_source(tmp_path, monkeypatch):
    (tmp_path / "a.yml").write_text("learning_rate: 1e-4\nenable_dropout: False\n")
    monkeypatch.setenv("M_ADAM_EPS", "1e-4")
    keys = keys_of(tmp_path / "a.yml", "adam_eps_root=1e-4", "log_config=FALSE", "decode_sampling_nucleus_p=0.9")
    assert [keys[key] for key in ("learning_rate", "adam_eps", "adam_eps_root")] == [1e-4] * 3
    assert keys["enable_dropout"] is keys["log_config"] is False
    assert keys["decode_sampling_nucleus_p"] == 0.9


@pytest.mark.parametrize("text", ["[gelu,linear]", "gelu,linear", "['gelu', 'linear']"])
def test_lists_on_the_command_line(text):
    assert keys_of(f"mlp_activations={text}")["mlp_activations"] == ["gelu", "linear"]


def test_precedence(tmp_path):
    (tmp_path / "parent.yml").write_text("base_config: base.yml\nsteps: 1\nbase_emb_dim: 8\nhead_dim: 2\n")
    (tmp_path / "child.yml").write_text("base_config: parent.yml\nsteps: 2\nmodel_name: llama2-7b\nhead_dim: 4\n")
    keys = keys_of(tmp_path / "child.yml", "base_mlp_dim=5", implied={"steps": 9, "log_period": 9})
    assert [keys[key] for key in ("steps", "log_period", "base_emb_dim", "head_dim", "base_mlp_dim")] == [
        2,
        9,
        4096,
        4,
        5,
    ]
    assert keys_of(tmp_path / "child.yml", "model_name=llama2-7b")["head_dim"] == 128


def test_a_presets_rules_replace_their_namesakes_and_go_last(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "mine.yml").write_text("logical_axis_rules: [[mlp, fsdp]]\n")
    (tmp_path / "a.yml").write_text("model_name: mine\n")
    rules = keys_of(tmp_path / "a.yml")["logical_axis_rules"]
    assert [rule for rule in rules if rule[0] == "mlp"] == [rules[-1]] == [["mlp", ["fsdp"]]]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("lerning_rate=1", "Did you mean learning_rate"),
        ("steps=many", "steps='many'.*integer"),
        ("dtype=int3", "bfloat16"),
        ("learning_rate=nan", "finite"),
        ("model_name=lama2-7b", "llama2-7b"),
        ("model_name=Qwen/Qwen3-8B", "load_parameters_path=Qwen/Qwen3-8B"),
        ("use_vertex_tensorboard=true", "cannot be changed.*Vertex"),
        ("mlpwo=device", "remat_policy=custom"),
        ("absent.yml", "no config absent.yml"),
    ],
)
def test_bad_keys_are_refused_briefly(argument, message):
    with pytest.raises(Refusal, match=message) as refusal:
        keys_of(argument)
    assert len(str(refusal.value)) < 500


def test_a_key_set_twice_is_refused(tmp_path, monkeypatch):
    (tmp_path / "a.yml").write_text("steps: 1\nsteps: 2\n")
    with pytest.raises(Refusal, match="line 2.*steps is set twice"):
        keys_of(tmp_path / "a.yml")
    monkeypatch.setenv("M_STEPS", "3")
    with pytest.raises(Refusal, match="M_STEPS"):
        keys_of("steps=4")


def test_the_run_name_falls_back_to_the_jobset(monkeypatch):
    monkeypatch.setenv("JOBSET_NAME", "job")
    assert (keys_of()["run_name"], keys_of("run_name=007")["run_name"]) == ("job", "007")


def test_given_is_what_the_user_set_even_to_its_default(tmp_path):
    (tmp_path / "a.yml").write_text("ici_tensor_parallelism: 1\n")
    config = load(Request(str(tmp_path / "a.yml"), {"ici_context_parallelism": 1}), implied={"steps": 9})
    assert config.given == {"ici_tensor_parallelism", "ici_sequence_parallelism"}
    assert config.changed() == {"steps": 9}
    assert config.replace(head_dim=8).given == config.given
    assert config.override(head_dim=8).given == config.given | {"head_dim"}


def test_only_the_edited_lines_of_a_copied_base_file_are_given(tmp_path):
    older_release = {key: value for key, value in defaults().items() if key != "plugins"}
    (tmp_path / "a.yml").write_text(yaml.safe_dump(older_release))
    assert keys_of(tmp_path / "a.yml", implied={"steps": 9})["steps"] == 9
    (tmp_path / "a.yml").write_text(yaml.safe_dump(older_release | {"head_dim": 8}))
    assert load(Request(str(tmp_path / "a.yml"))).given == {"head_dim"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "a.yml").write_bytes("steps: 1\r\nprompt: café\r\n".encode(encoding))
    assert keys_of(tmp_path / "a.yml")["prompt"] == "café"


def test_yaml_in_a_legacy_encoding_is_refused_by_line(tmp_path):
    (tmp_path / "a.yml").write_bytes("steps: 1\nprompt: café\nhead_dim: 8\n".encode("cp1252"))
    with pytest.raises(Refusal, match="line 2 is not UTF-8"):
        keys_of(tmp_path / "a.yml")


def test_a_no_break_space_in_yaml_is_named(tmp_path):
    (tmp_path / "a.yml").write_bytes("# Copied\nsteps:\xa01\nhead_dim: 8\n".encode())
    with pytest.raises(Refusal, match="line 2 has a no-break space"):
        keys_of(tmp_path / "a.yml")


def test_a_key_has_its_sections_traits_unless_its_field_differs():
    assert {"head_dim", "packing", "opt_type", "use_dpo"} <= keys_with(Trait.GUARDED)
    assert not {"use_iota_embed", "num_epoch", "learning_rate"} & keys_with(Trait.GUARDED)
    assert {"use_iota_embed", "learning_rate"} <= keys_with(Trait.COMPILED)
    assert keys_with(Trait.DATA_ORDER) < keys_with(Trait.GUARDED)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("lr", "learning_rate"),
        ("--learning-rate", "learning_rate"),
        ("optimizer.lr", "learning_rate"),
        ("seed", "init_weights_seed and data_shuffle_seed"),
        ("max_grad_norm", "gradient_clipping_threshold"),
        ("num_layers", "base_num_decoder_layers"),
        ("num_hiden_layers", "base_num_decoder_layers"),
        ("gradient_checkpointing", "remat_policy"),
        ("num_train_epochs", "num_epoch"),
        ("stps", "steps"),
    ],
)
def test_another_trainers_name_for_a_key_gets_ours(name, key):
    with pytest.raises(Refusal, match=rf"Did you mean {key}\?"):
        keys_of(f"{name}=1")


def test_a_suggestion_is_always_a_key_and_a_name_like_none_gets_no_suggestion():
    for name, ours in suggestions._OURS.items():
        assert name not in OWNERS and name not in unbuilt.table()
        assert set(ours.split()) - {"and", "or"} <= OWNERS.keys()
    assert not suggestions.did_you_mean("label_smoothing_factor", OWNERS)


@pytest.mark.parametrize("content", ["", "\n", "# steps: 5\n", "{}", "base_config: empty.yml"])
def test_a_config_without_keys_is_refused(tmp_path, content):
    (tmp_path / "empty.yml").touch()
    (tmp_path / "a.yml").write_text(content)
    with pytest.raises(Refusal, match=r"\.yml sets no key"):
        keys_of(tmp_path / "a.yml", "run_name=x")


def test_a_config_from_json_keeps_its_emoji(tmp_path):
    written = {"eval_prompts": ["warp 🧵", "𝔴eft"], "prompt": "🙂", "learning_rate": 1e-5}
    (tmp_path / "a.json").write_text(json.dumps(written))
    assert written.items() <= keys_of(tmp_path / "a.json").items()
    assert keys_of(f"eval_prompts={json.dumps(['🧵'])}")["eval_prompts"] == ["🧵"]
    for half in (r'eval_prompts=["\ud83e"]', "prompt=caf\udce9"):
        with pytest.raises(Refusal, match="not valid Unicode"):
            keys_of(half)


def test_a_typo_is_refused_before_jax_is_imported():
    output = kit.finish(kit.start("train", "stps=3", env={"PYTHONPROFILEIMPORTTIME": "1"}), exit_code=2)
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "Did you mean steps" in output and "yaml" in imported and "jax" not in imported


def test_the_help_of_train_has_the_keys_of_the_shape(capsys):
    assert cli.main(["train", "--help"]) == 0
    listed = re.findall(r"(?m)^  (\w+)=", capsys.readouterr().out)
    assert {"base_emb_dim", "base_num_decoder_layers", "base_num_query_heads", "base_mlp_dim"} <= set(listed)


def test_the_summary_has_the_users_own_keys_in_short_lines():
    own = {"model_name": "qwen3-0.6b", "chat_template": "{{ messages }}\n" * 50, "grain_train_files": "a/" * 99 + "b"}
    summary = load(Request("sft.yml", own | {"steps": 7, "adam_b1": 0.9})).summary()
    assert re.findall(r"(\w+)=", summary) == ["model_name", "steps", "chat_template", "grain_train_files"]
    assert re.search(r"a/b\s+\(\d+ more", summary) and max(map(len, summary.splitlines())) <= 120
