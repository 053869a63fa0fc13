"""Folders that `transformers` wrote, some then edited as real ones are. The expected values are its own."""

import stat

import pytest

from tests import kit
from tests.interop import folders


@pytest.fixture
def saved(reference_data):
    return reference_data / "data" / "hf_folders"


@pytest.mark.parametrize("named", [None, "", "tokenizer.model"])
def test_added_tokens_beside_a_sentencepiece_model(saved, named, tmp_path):
    source = saved / "sentencepiece-added-tokens"
    keys = {} if named is None else {"tokenizer_path": source / named}
    ids = folders.first_document(tmp_path, source, "<|im_start|>The kettle", **keys)
    assert ids == [1, 341, 262, 304, 328, 305, 308, 308, 278, 340]


def test_a_list_of_eos_ids_stops_decode_and_the_api(saved, capsys):
    assert folders.load(saved / "eos-list").generate("w5 w6", max_new_tokens=9) == [" w314 w359 w121"]
    folders.run("decode", load_parameters_path=saved / "eos-list", prompt="w5 w6", dtype="float32")
    assert "-> ` w314 w359 w121`" in capsys.readouterr().out


def test_a_single_file_beats_a_stale_index(saved):
    assert folders.load(saved / "stale-index-old-weights").generate("w5 w6", max_new_tokens=3) == [" w107 w359 w191"]


def test_an_export_keeps_the_context_the_chat_template_and_the_generation_config(saved, tmp_path):
    source = saved / "export-chat-template"
    target = folders.export(source, tmp_path / "out")
    config = folders.read(target / "config.json")
    assert (config["max_position_embeddings"], config["pad_token_id"]) == (8192, None)
    assert (target / "chat_template.jinja").read_bytes() == (source / "chat_template.jinja").read_bytes()
    assert folders.read(target / "generation_config.json") == folders.read(source / "generation_config.json")
    assert len({stat.S_IMODE(path.stat().st_mode) for path in target.iterdir()}) == 1


def test_a_head_that_differs_from_its_tied_embedding_stays_its_own(saved, tmp_path):
    source = saved / "tied-flag-different-head"
    target = folders.export(source, tmp_path / "out")
    assert folders.read(target / "config.json")["tie_word_embeddings"] is False
    kit.assert_close(folders.read(target / "model.safetensors"), folders.read(source / "model.safetensors"), 1e-6)
    assert folders.load(source).generate("w5 w6", max_new_tokens=3) == [" w314 w359 w121"]


def test_a_tokenizer_of_vocabulary_and_merges_alone(saved, tmp_path):
    ids = folders.first_document(tmp_path, saved / "vocab-and-merges-only", "Hi Ho<|endoftext|>")
    assert ids == [259, 222, 41, 80, 258]  # The text's own EOS gets no second one.
