"""What training did not change comes back in an export as it went in."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from MaxText import tokenizer
from MaxText.store.run_store import RunStore
from tests import kit
from tests.interop import folders
from tests.interop.folders import EMBEDDING

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
GENERATION = {"eos_token_id": [1, 9], "pad_token_id": 3, "temperature": 0.6, "do_sample": True}
TEMPLATES = {"chat_template.jinja": "{{ messages }} é", "additional_chat_templates/tools.jinja": "{{ tools }}"}
SETTINGS = {"bos_token": None, "eos_token": "</s>", "pad_token": "w3", "model_max_length": 8192}


def chat_model(folder):
    files = TEMPLATES | {"generation_config.json": GENERATION, "tokenizer_config.json": SETTINGS}
    return folders.write(folder, files, pad_token_id=3, bos_token_id=0, initializer_range=0.5)


def assert_is_chat_model(folder):
    expected = folders.CONFIG | {"pad_token_id": 3, "bos_token_id": 0, "initializer_range": 0.5}
    assert folders.read(folder / "config.json").items() >= expected.items()
    assert folders.read(folder / "generation_config.json") == GENERATION
    assert folders.read(folder / "tokenizer_config.json").items() >= SETTINGS.items()
    assert {name: (folder / name).read_text() for name in TEMPLATES} == TEMPLATES


@pytest.mark.parametrize(
    ("fields", "keys", "expected"),
    [
        ({}, {"max_target_length": 32}, {"max_position_embeddings": 8192}),
        ({}, {"max_target_length": 9000}, {"max_position_embeddings": 9000}),
        ({"max_position_embeddings": 512}, {}, {"max_position_embeddings": 512}),
        (
            {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}, "max_position_embeddings": 300},
            {},
            {"rope_scaling": LLAMA3, "rope_theta": 500.0, "rope_parameters": None, "max_position_embeddings": 300},
        ),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
            {"rope_max_timescale": 900},
            {"rope_theta": 900, "rope_parameters": None, "max_position_embeddings": 8192},
        ),
        ({}, {"rope_type": "yarn", "rope_factor": 4, "original_seq_len": 8192}, {"max_position_embeddings": 32768}),
        (
            {"pad_token_id": 3, "mlp_bias": False},
            {"attention_type": "local_sliding", "sliding_window_size": 9},
            {"model_type": "mistral", "pad_token_id": 3, "mlp_bias": None, "max_position_embeddings": 8192},
        ),
        ({"hidden_act": "swish", "auto_map": {"AutoModel": "a.B"}}, {}, {"hidden_act": "swish", "auto_map": None}),
    ],
)
def test_a_config_changes_only_where_the_model_does(fields, keys, expected, tmp_path):
    target = folders.export(folders.write(tmp_path / "in", **fields), tmp_path / "out", **keys)
    config = folders.read(target / "config.json")
    assert {field: config.get(field) for field in expected} == expected


def test_ids_that_mean_other_tokens_in_a_named_tokenizer_are_not_kept(tmp_path):
    source = chat_model(tmp_path / "in")
    longer = folders.write_files(tmp_path / "longer", {"tokenizer.json": folders.words(386)})
    target = folders.export(source, tmp_path / "a", tokenizer_path=longer, vocab_size=-1)
    assert folders.read(target / "generation_config.json") == GENERATION
    target = folders.export(source, tmp_path / "b", tokenizer_type="bytes")
    assert folders.read(target / "generation_config.json") == GENERATION | {"eos_token_id": 257, "pad_token_id": None}


@pytest.mark.slow
def test_it_all_outlasts_training_a_resume_a_move_a_copy_of_the_parameters_and_the_source(tmp_path, capsys):
    source = chat_model(tmp_path / "in")
    folders.run("generate_param_only_checkpoint", load_parameters_path=source, **named(tmp_path, "converted"))
    keys = folders.tuning_keys(tmp_path, source)
    folders.run("train", **keys)
    shutil.rmtree(source)
    folders.run("train", **keys | {"steps": 2})
    (tmp_path / "run").rename(tmp_path / "moved")
    folders.run("train", **keys | {"steps": 3, "run_name": "moved"})
    assert "resuming at step 2" in capsys.readouterr().out
    assert_is_chat_model(folders.export(tmp_path / "moved", tmp_path / "a"))
    assert_is_chat_model(folders.export(tmp_path / "converted", tmp_path / "b"))

    folders.run("generate_param_only_checkpoint", load_full_state_path=tmp_path / "moved", **named(tmp_path, "copy"))
    shutil.rmtree(tmp_path / "moved")
    folders.run("train", **folders.tuning_keys(tmp_path, tmp_path / "copy" / "checkpoints" / "0" / "items"))
    shutil.rmtree(tmp_path / "copy")
    assert_is_chat_model(folders.export(tmp_path / "run", tmp_path / "c"))


def named(folder, name):
    return {"base_output_directory": folder, "run_name": name}


@pytest.mark.slow
def test_training_grows_the_vocabulary_for_its_own_tokenizer_and_teaches_its_eos(tmp_path, capsys):
    files = {"added_tokens.json": {"<end>": 384}, "special_tokens_map.json": {"eos_token": "<end>"}}
    source = folders.write(tmp_path / "in", files | {"generation_config.json": GENERATION})
    keys = folders.tuning_keys(tmp_path, source, steps=30, learning_rate=0.1, make_vocab_size_divisible_by=128)
    folders.run("train", devices=2, **keys)
    assert "now stops there too" in capsys.readouterr().out
    assert folders.load(tmp_path / "run").generate("w5", max_new_tokens=9) == [" w6 w7"]
    target = folders.export(tmp_path / "run", tmp_path / "out")
    assert folders.read(target / "generation_config.json") == GENERATION | {"eos_token_id": [1, 9, 384]}

    # A run grows too, and not into the rows that pad its table.
    before = folders.read(target / "model.safetensors")[EMBEDDING]
    grown = folders.read(folders.export(tmp_path / "run", tmp_path / "grown", vocab_size=386) / "model.safetensors")
    kit.assert_close(grown[EMBEDDING], np.concatenate([before, [before.mean(0)]]), 1e-6)


@pytest.mark.slow
def test_a_shorter_run_keeps_the_context_of_the_run_that_it_started_from(tmp_path):
    first = kit.train(tmp_path / "first", steps=1).folder
    second = kit.train(tmp_path / "second", steps=1, max_target_length=8, load_parameters_path=first).folder
    for keys, context in [({}, 16), ({"max_target_length": 12}, 12)]:
        target = folders.export(second, tmp_path / str(context), **keys)
        assert folders.read(target / "config.json")["max_position_embeddings"] == context


def test_a_run_without_an_origin_takes_it_from_the_weights_that_it_names(tmp_path):
    """Version 0.1.0 wrote neither origin.json nor the tokenizer's chat template."""
    source = chat_model(tmp_path / "in")
    folders.run("generate_param_only_checkpoint", load_parameters_path=source, **named(tmp_path, "run"))
    (tmp_path / "run" / "origin.json").unlink()
    shutil.rmtree(tmp_path / "run" / "tokenizer" / "for_export")
    manifest = {"format": 1, "kind": "huggingface", "files": ["tokenizer.json", "tokenizer_config.json"]}
    folders.write_files(tmp_path / "run" / "tokenizer", {"manifest.json": manifest})
    assert_is_chat_model(folders.export(tmp_path / "run", tmp_path / "out"))


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A folder with a model, and the run that version 0.1.0 tuned from it without its added tokens."""
    shutil.copytree(Path(__file__).parent / "released", tmp_path / "released")
    monkeypatch.chdir(tmp_path / "released")
    return json.loads(Path("expected.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("source_is_gone", [False, True])
def test_a_released_run_that_ignored_added_tokens_keeps_its_ids(released, source_is_gone, capsys):
    if source_is_gone:
        shutil.rmtree("source")
    folders.export("tuned", "before")
    folders.run("train", **released["keys"] | {"steps": 4})
    losses = [loss for _, loss in kit.metric("tuned")]
    np.testing.assert_allclose(losses, released["losses"], rtol=1e-5)
    folders.export("tuned", "after")
    warnings = capsys.readouterr().err
    assert ("source is gone" if source_is_gone else "keeps those ids") in warnings

    for target in map(Path, ("before", "after")):
        exported = tokenizer.load(kit.config(tokenizer_path=str(target)).tokenizer)
        assert [exported.bos_id, *exported.encode([released["text"]])[0], exported.eos_id] == released["ids"]
        config = folders.read(target / "config.json")
        assert config["max_position_embeddings"] == (32 if source_is_gone else 8192)
        assert config["eos_token_id"] == (2 if source_is_gone else [320, 2])


@pytest.mark.slow
def test_a_released_run_can_switch_to_the_added_tokens(released, capsys):
    folders.run("train", **released["keys"] | {"steps": 3, "allow_resume_changes": ["tokenizer_path"]})
    assert "the data starts afresh" in capsys.readouterr().out
    kept = tokenizer.load_saved(RunStore.holding("tuned").tokenizer)
    assert (kept.encode(["<|im_start|>"])[0].tolist(), kept.eos_id) == ([321], 320)
