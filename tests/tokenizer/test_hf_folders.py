"""The files beside a tokenizer. tests/interop/test_round_trip.py holds these rules against `transformers`."""

import pytest
from etils import epath

from MaxText import tokenizer
from MaxText.errors import Refusal
from MaxText.tokenizer import hf_json
from tests import kit
from tests.interop import folders
from tests.tokenizer import members

CONFIG = "tokenizer_config.json"
WORDS = {"tokenizer.json": folders.words(10)}
ROLES = {"bos_token": "<s>", "eos_token": "</s>"}
BPE = {"tokenizer.model": folders.sentencepiece_model(model_type="bpe", hard_vocab_limit=True)}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}


def load(path, alone=False, **keys):
    return tokenizer.load(kit.config(tokenizer_path=str(path), **keys).tokenizer, alone=alone)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"added_tokens.json": {"<b>": 11, "<a>": 10}}, [10, 5, 11]),
        ({CONFIG: {"added_tokens_decoder": {"11": {"content": "<a>"}, "10": {"content": "<b>"}}}}, [11, 5, 10]),
        (
            {"special_tokens_map.json": {"additional_special_tokens": ["<a>"], "pad_token": {"content": "<b>"}}},
            [11, 5, 10],
        ),
        ({CONFIG: {"extra_special_tokens": {"image_token": "<a>"}, "tool_token": "<b>"}}, [11, 5, 10]),
        ({CONFIG: {"added_tokens_decoder": {}}, "added_tokens.json": {"<a>": 10}}, [2]),
    ],
    ids=["added_tokens.json", "decoder", "special_tokens_map.json", "named in the config", "an older file is stale"],
)
def test_added_tokens_in_each_file_are_read_and_kept(files, expected, tmp_path):
    found = load(folders.write_files(tmp_path / "in", WORDS | files))
    tokenizer.save(found, epath.Path(tmp_path / "kept"))
    for each in (found, load(tmp_path / "kept")):
        assert each.encode(["<a>w5<b>"])[0].tolist() == expected


def test_files_that_add_no_token_leave_the_digest_as_it_was(tmp_path):
    folder = folders.write_files(tmp_path, WORDS | {CONFIG: ROLES, "chat_template.jinja": "{{ messages }}"})
    assert (
        tokenizer.digest(load(folder))
        == tokenizer.digest(load(folder, alone=True))
        == "721040c62c942353bc4715db86e33075"
    )


def test_a_named_sentencepiece_model_runs_alone_unless_that_loses_tokens(tmp_path):
    folder = folders.write_files(tmp_path, BPE | {CONFIG: LLAMA})
    ways = [(folder, {}), (folder, {"tokenizer_type": "sentencepiece"}), (folder / "tokenizer.model", {})]
    assert [load(path, **keys).kind for path, keys in ways] == ["huggingface", "sentencepiece", "sentencepiece"]
    folders.write_files(folder, {"added_tokens.json": {"<a>": 320}})
    assert [load(path, **keys).encode(["<a>"])[0].tolist() for path, keys in ways] == [[320]] * 3


def test_added_tokens_beside_a_file_of_ranks_have_their_ids(tmp_path):
    members.write_tiktoken(tmp_path / "tokenizer.model", ["ab"])
    listed = {"257": {"content": "<a>", "special": True}, "259": {"content": "<b>", "special": True}}
    found = load(folders.write_files(tmp_path, {CONFIG: {"added_tokens_decoder": listed, "eos_token": "<b>"}}))
    assert (found.encode(["<a>ab<b>"])[0].tolist(), found.eos_id) == ([257, 256, 259], 259)


def with_template(*before):
    processor = hf_json.template({name: i for i, name in before}, {})
    return {"tokenizer.json": folders.words(10) | {"post_processor": processor}}


@pytest.mark.parametrize(
    ("files", "start"),
    [
        (WORDS | {CONFIG: {"bos_token": None, "eos_token": "</s>"}}, []),
        (WORDS | {CONFIG: ROLES | {"add_bos_token": True}}, []),
        (with_template((0, "<s>")) | {CONFIG: ROLES | {"add_bos_token": False}}, [0]),
        (with_template((7, "w7")) | {CONFIG: ROLES}, [7]),
        (BPE | {CONFIG: LLAMA | {"add_bos_token": True}}, [1]),
        (BPE | {CONFIG: LLAMA | {"add_bos_token": False}}, []),
        (BPE | {CONFIG: LLAMA | {"add_bos_token": True, "bos_token": None}}, []),
    ],
)
def test_a_document_starts_as_in_transformers(files, start, tmp_path):
    source = folders.write(tmp_path / "in", {"tokenizer.json": None} | files, bos_token_id=0)
    text = load(source).encode(["w5 w6"])[0].tolist()
    assert folders.first_document(tmp_path, source, "w5 w6")[:-1] == start + text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (WORDS | {"added_tokens.json": "{"}, "added_tokens.json is not valid JSON"),
        ({"vocab.json": {"a": 0}, CONFIG: {"tokenizer_class": "GPT2Tokenizer"}}, "no merges.txt"),
        ({"vocab.json": {"a": 0}, "merges.txt": "", CONFIG: {"tokenizer_class": "CTRLTokenizer"}}, "CTRLTokenizer"),
        (BPE | {CONFIG: {"tokenizer_class": "OwnTokenizer", "pad_token": "<a>"}}, "tokenizer_class=OwnTokenizer"),
        (with_template((0, "<s>"), (7, "w7")), "starts each text with 2 special tokens"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(files, message, tmp_path):
    source = folders.write(tmp_path, {"tokenizer.json": None, CONFIG: None} | files)
    with pytest.raises(Refusal, match=message):
        folders.load(source).generate("a")
