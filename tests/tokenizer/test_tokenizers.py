import base64
import collections
import json
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from etils import epath

from MaxText import tokenizer
from MaxText.errors import Refusal
from MaxText.store.tokenizers import TokenizerChoice
from MaxText.tokenizer import long_text
from MaxText.tokenizer.dropout import MergeDropout
from tests.data import samples
from tests.tokenizer import members

DEMO = "assets/tokenizer.demo"
WORDS = ["import", " naïve", " loom"]
TEXT = "import naïve loom\n\n  ünïcode 😀 1234"
SOURCE = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text()[:20000]


def load(folder, **keys):
    return TokenizerChoice(samples.config(folder, **{"vocab_size": 60000} | keys)).found


@pytest.fixture(params=["sentencepiece", "huggingface", "tiktoken", "super"])
def keys(request, tmp_path):
    paths = {"sentencepiece": DEMO, "huggingface": members.write_byte_level(tmp_path / "hf", WORDS)}
    paths["tiktoken"] = members.write_tiktoken(tmp_path / "tokenizer.model", WORDS)
    if request.param == "super":
        return request.param, {"superset_tokenizers": [paths["huggingface"], paths["tiktoken"], "bytes"]}
    return request.param, {"tokenizer_path": paths[request.param]}


def test_each_kind_is_detected_gives_text_back_and_is_kept_whole(tmp_path, keys):
    found = load(tmp_path, **keys[1])
    ids = found.encode([TEXT])[0]
    assert (found.kind, ids.dtype) == (keys[0], np.int32)
    assert len(found.encode(["import"])[0]) == 1
    assert found.decode([found.bos_id, *ids, found.eos_id, 70000]) == TEXT + "<70000>"
    tokenizer.save(found, epath.Path(tmp_path / "kept"))
    kept = load(tmp_path, tokenizer_path=str(tmp_path / "kept"))
    assert (kept.encode([TEXT])[0].tolist(), kept.bos_id, kept.eos_id) == (ids.tolist(), found.bos_id, found.eos_id)
    assert tokenizer.digest(kept) == tokenizer.digest(found)


def test_a_long_text_in_parts_has_the_same_ids(tmp_path, keys, monkeypatch):
    monkeypatch.setattr(long_text, "_PART", 600)
    found = load(tmp_path, **keys[1])
    assert len(list(long_text._parts(found.encode, SOURCE))) > 20
    np.testing.assert_array_equal(long_text.encode_in_parts(found.encode, [SOURCE]), found.encode([SOURCE]))


def test_parts_suit_a_tokenizer_that_adds_a_space(tmp_path, monkeypatch):
    monkeypatch.setattr(long_text, "_PART", 600)
    lines = iter(SOURCE.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=tmp_path / "m", vocab_size=200, minloglevel=2
    )
    encode = load(tmp_path, tokenizer_path=str(tmp_path / "m.model")).encode
    assert len(list(long_text._parts(encode, SOURCE))) > 20
    np.testing.assert_array_equal(long_text.encode_in_parts(encode, [SOURCE]), encode([SOURCE]))


def test_bos_and_eos_come_from_the_files_beside_a_tokenizer_json(tmp_path):
    folder = Path(members.write_byte_level(tmp_path / "hf", WORDS, ("<a>", "<b>", "<c>")))
    with pytest.raises(Refusal, match="add_bos=true, but the tokenizer has no such token"):
        samples.data(tmp_path, grain_train_files=__file__, tokenizer_path=str(folder), vocab_size=300)
    (folder / "config.json").write_text('{"bos_token_id": 1, "eos_token_id": [2, 0]}')
    tokenizer.save(load(tmp_path, tokenizer_path=str(folder / "tokenizer.json")), epath.Path(tmp_path / "kept"))
    kept = tokenizer.load_saved(epath.Path(tmp_path / "kept"))
    assert (kept.bos_id, kept.eos_id) == (1, 2)
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<a>"}}')
    assert load(tmp_path, tokenizer_path=str(folder)).eos_id == 0


@pytest.mark.peer
@pytest.mark.parametrize("name", ["hf://HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_hub_tokenizers_agree_with_transformers(tmp_path, name):
    from transformers import AutoTokenizer

    ours = load(tmp_path, tokenizer_path=name)
    theirs = AutoTokenizer.from_pretrained(name.removeprefix("hf://"))
    ids = ours.encode([TEXT + SOURCE])[0].tolist()
    assert ids == theirs.encode(TEXT + SOURCE, add_special_tokens=False)
    assert (ours.bos_id, ours.eos_id, ours.vocab_size) == (theirs.bos_token_id, theirs.eos_token_id, len(theirs))
    assert b"".join(map(ours.pieces().get, ids)).decode() == TEXT + SOURCE


def test_markers_are_replaced_longest_first_and_before_lower_case(tmp_path):
    path = members.write_byte_level(tmp_path / "hf", WORDS)
    found = load(tmp_path, tokenizer_path=path, lowercase=True, special_markers=["<|B=</s>", "<|BOC|>=[BOC]"])
    word = load(tmp_path, tokenizer_path=path).encode(["import"])[0].item()
    assert [ids.tolist() for ids in found.encode(["<|BOC|>IMPORT<|B", "Import"])] == [[2, word, 1], [word]]


def test_dropout_follows_its_rate_and_seed_and_keeps_the_text(tmp_path):
    found = load(tmp_path, tokenizer_path=members.write_byte_level(tmp_path / "hf", WORDS))
    ids = found.encode([" loom" * 2000])[0]
    dropout = MergeDropout(found, 0.1)
    dropped = dropout(ids, 0)
    assert found.decode(dropped) == " loom" * 2000
    assert (dropped == ids[0]).sum() / 2000 == pytest.approx(0.9**4, abs=0.03)  # Four merges must all happen.
    assert dropped.tolist() == dropout(ids, 0).tolist() != dropout(ids, 1).tolist()


def test_dropout_changes_each_epoch_of_training_but_not_evaluation_or_prompts(tmp_path):
    (tmp_path / "a.txt").write_text(SOURCE[:200])
    keys = dict.fromkeys(("grain_train_files", "grain_eval_files"), str(tmp_path / "a.txt"))
    keys |= {"tokenizer_path": DEMO, "vocab_size": 4096, "packing": False, "max_target_length": 256, "num_epoch": 2}
    data = samples.data(tmp_path, tokenizer_dropout=0.3, eval_interval=1, **keys)
    first, second, held = (
        ids for source in (data.train, data.evaluation) for ids in samples.segments(samples.until_the_end(source))
    )
    assert (
        held[1:-1]
        == data.tokenizer.encode([SOURCE[:200]])[0].tolist()
        == load(tmp_path, **keys).encode([SOURCE[:200]])[0].tolist()
    )
    assert held != first != second
    assert data.tokenizer.decode(first) == data.tokenizer.decode(second) == SOURCE[:200]


def test_a_superset_is_the_sorted_union_and_loads_from_mapping_files(tmp_path):
    paths = [members.write_byte_level(tmp_path / name, [word]) for name, word in (("a", "ab"), ("b", "é"))]
    built = load(tmp_path, tokenizer_type="super", superset_tokenizers=paths)
    texts = [*map(chr, range(256)), "ab", "Ã©", "</s>", "[BOC]", "~SPECIAL~ALIGNED~BOS~SYMBOL~"]
    vocabulary = json.loads(built.files()["super_vocab.json"])
    assert list(vocabulary.items()) == [(text, i) for i, text in enumerate(sorted(texts, key=str.encode))]
    assert (built.bos_id, built.eos_id) == (vocabulary[texts[-1]], vocabulary["</s>"])

    (tmp_path / "super_vocab.json").write_text(json.dumps({text: 1000 - i for text, i in vocabulary.items()}))
    keys = {"tokenizer_type": "super", "superset_tokenizers": paths, "tokenizer_path": str(tmp_path)}
    for index, path in enumerate(paths):
        with pytest.raises(Refusal, match=f"member {path} has no mapping"):
            load(tmp_path, **keys)
        mapping = json.loads(built.files()[f"member-{index}.super_mapping.json"])
        (tmp_path / f"{path.replace('/', '--')}_super_mapping.json").write_text(
            json.dumps({own: 1000 - i for own, i in mapping.items()})
        )
    unmapped = keys | {"superset_tokenizers": ["unmapped:bytes"]}
    assert load(tmp_path, **unmapped).encode(["ab"])[0].tolist() == [97, 98]
    assert load(tmp_path, **keys).encode(["ab é"])[0].tolist() == (1000 - built.encode(["ab é"])[0]).tolist()


@pytest.mark.parametrize(("chance", "own_share"), [(1, 1), (0.5, 0.75), (0, 0.5)])
def test_a_source_uses_its_own_member_with_the_stated_probability(tmp_path, chance, own_share):
    paths = [members.write_byte_level(tmp_path / name, [word]) for name, word in (("a", "xy"), ("b", "loom"))]
    (tmp_path / "a.jsonl").write_text('{"text": "loom"}\n' * 600)
    entry = {"name": "a", "files": str(tmp_path / "a.jsonl"), "tokenizer": paths[1]}
    keys = {"superset_tokenizers": paths, "suitable_tokenizer_probability": chance, "packing": False, "num_epoch": 1}
    source = samples.data(tmp_path, data_mixture=[entry], vocab_size=300, **keys).train
    sizes = collections.Counter(map(len, samples.segments(samples.until_the_end(source))))
    assert sizes[3] + sizes[6] == 600
    assert sizes[3] / 600 == pytest.approx(own_share, abs=0.06 if chance < 1 else 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokenizer_path": "/absent/tokenizer.json"}, "There is no tokenizer at /absent"),
        ({"tokenizer_path": __file__}, "is no SentencePiece model"),
        ({"tokenizer_path": DEMO, "tokenizer_type": "tiktoken"}, "not a tokenizer of tokenizer_type=tiktoken"),
        ({"tokenizer_path": __file__, "tokenizer_type": "bytes"}, "needs no file"),
        ({"tokenizer_type": "super"}, "go together"),
        ({"tokenizer_path": DEMO, "special_markers": ["<x>=[X]"]}, r"no token \[X\]. Its special tokens: <unk>"),
        ({"tokenizer_path": DEMO, "special_markers": ["<x>"]}, "TEXT=TOKEN"),
    ],
)
def test_bad_tokenizer_keys_are_refused(tmp_path, keys, message):
    with pytest.raises(Refusal, match=message):
        load(tmp_path, **keys)


def test_a_bare_file_of_openais_ranks_is_not_read_by_llama_3s_rules(tmp_path):
    ranks = b"".join(b"%s %d\n" % (base64.b64encode(str(rank).encode()), rank) for rank in range(50256))
    (tmp_path / "gpt2.tiktoken").write_bytes(ranks)
    with pytest.raises(Refusal, match="Set tokenizer_path=r50k_base"):
        load(tmp_path, tokenizer_path=str(tmp_path / "gpt2.tiktoken"))
