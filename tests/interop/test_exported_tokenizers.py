"""An exported tokenizer gives the ids that training used, whichever program reads it."""

import itertools

import pytest
import tokenizers

from MaxText import tokenizer
from MaxText.store.tokenizers import TokenizerChoice
from MaxText.tokenizer import hf_export, sentence_piece
from tests import kit
from tests.interop import folders
from tests.tokenizer import members

# Training reads most special tokens as text, and so must the export.
TEXTS = [*folders.TEXTS, "<s>", "a <s>b</s> <unk> <0x41>", "<|begin_of_text|>", "ΟΔΟΣ <x1>the<x1> <|BOC|>loom"]
WORDS = ["the", " loom", "12", "  "]
MARKED = {"special_markers": ["<|BOC|>=[BOC]"]}
CASES = {
    "bytes": {},
    "bpe": {},
    "unigram": {},
    "user-defined pieces": {},
    "tiktoken": {},
    "huggingface": {},
    "bpe, lower case": {"lowercase": True},
    "unigram, marker": MARKED,
    "user-defined pieces, marker": MARKED | {"lowercase": True},
    "tiktoken, marker": {"special_markers": ["<|BOC|>=<|eot_id|>"]},
    "huggingface, marker": MARKED | {"lowercase": True},
}


def example(case, folder, **keys):
    kind = case.partition(",")[0]
    options = {"unigram": {}, "user-defined pieces": {"model_type": "bpe", "user_defined_symbols": ["<x1>"]}}
    folder.mkdir(exist_ok=True)
    path = {"bytes": "bytes", "bpe": "assets/tokenizer.demo"}.get(kind)
    if kind in options:
        path = folder / "own.model"
        path.write_bytes(folders.sentencepiece_model(control_symbols=["[BOC]"], **options[kind]))
    elif kind == "tiktoken":
        path = members.write_tiktoken(folder / "own.tiktoken", WORDS)
    elif kind == "huggingface":
        path = members.write_byte_level(folder / "own", WORDS)
    return TokenizerChoice(kit.config(tokenizer_path=str(path), vocab_size=5000, **CASES.get(case, {}) | keys)).found


def exported(case, folder):
    """Returns our tokenizer, its ids for the texts, and the folder that it was exported to."""
    ours = example(case, folder)
    target = folders.write_files(folder / "out", hf_export.files(ours, add_bos=True))
    return ours, [[ours.bos_id, *ids.tolist()] for ids in ours.encode(TEXTS)], target


@pytest.mark.parametrize("case", CASES)
def test_in_tokenizers_and_in_maxloom(case, tmp_path, capsys):
    ours, expected, target = exported(case, tmp_path)
    assert not capsys.readouterr().err
    library = tokenizers.Tokenizer.from_file(str(target / "tokenizer.json"))
    library = library.compile() if hasattr(library, "compile") else library
    assert [list(library.encode(text).ids) for text in TEXTS] == expected

    again = tokenizer.load(kit.config(tokenizer_path=str(target)).tokenizer)
    assert [[again.bos_id, *ids] for ids in again.encode(TEXTS)] == expected
    assert (again.eos_id, again.vocab_size) == (ours.eos_id, ours.vocab_size)
    assert [again.decode(ids) for ids in expected[:3]] == [ours.decode(ids) for ids in expected[:3]]


def test_a_trained_tokenizer_keeps_the_sign_that_sentencepiece_has_for_a_space(tmp_path):
    (tmp_path / "own.model").write_bytes(sentence_piece.train(folders.TEXTS * 5, 400, 10_000))
    ours = TokenizerChoice(kit.config(tokenizer_path=str(tmp_path / "own.model"), vocab_size=400)).found
    target = folders.write_files(tmp_path / "out", hf_export.files(ours, add_bos=False))
    again = tokenizer.load(kit.config(tokenizer_path=str(target)).tokenizer)
    texts = ["the ▁▂▃ loom▁", *map("".join, itertools.product(" ▁\ufdd0\ufdd101\u0301", repeat=3))]
    encoded = [ids.tolist() for ids in ours.encode(texts)]
    assert [ours.decode(ids) for ids in encoded] == texts
    assert [ids.tolist() for ids in again.encode(texts)] == encoded
    assert [again.decode(ids) for ids in encoded] == texts


@pytest.mark.peer
def test_in_both_versions_of_transformers(tmp_path, in_4_57):
    from tests.interop import saved_by_transformers as peer

    expected = []
    calls = []
    for index, case in enumerate(CASES):
        ours, ids, target = exported(case, tmp_path / str(index))
        folders.write_files(target, {"config.json": folders.CONFIG})
        texts = [ours.decode(row) for row in ids[:3]]
        expected.append({"ids": ids, "texts": texts, "eos": ours.eos_id, "inputs": ["attention_mask", "input_ids"]})
        calls.append(("tokenize", target, TEXTS))
    assert [peer.tokenize(*arguments) for _, *arguments in calls] == expected
    assert in_4_57(calls) == expected


def test_a_marker_for_eos_is_kept_and_its_price_is_told(tmp_path, capsys):
    ours = example("bytes", tmp_path, special_markers=["<|end|>=</s>"])
    target = folders.write_files(tmp_path / "out", hf_export.files(ours, add_bos=True))
    assert "other ids than training did for some text, such as 'a<s>b'" in capsys.readouterr().err
    again = tokenizer.load(kit.config(tokenizer_path=str(target)).tokenizer)
    assert again.encode(["a<|end|>"])[0].tolist() == [97, 257]


def test_a_marker_that_no_tokenizer_json_can_have_is_refused(tmp_path, capsys):
    keys = {"load_parameters_path": folders.write(tmp_path / "in"), "export_path": tmp_path / "out"}
    folders.run("export", 2, special_markers=["<br>=w7"], **keys)
    assert "for the marker <br>" in capsys.readouterr().err
