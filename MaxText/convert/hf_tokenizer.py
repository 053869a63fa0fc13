"""Any of our tokenizers as the two files that `transformers` loads."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

from MaxText import console
from MaxText.tokenizer import Tokenizer, hugging_face, sentence_piece

_PROBE = "The loom's 12 shuttles cost 3.50 € — naïve?\n\n  def weave(warp):\treturn 織"
_SPACE = "▁"


def files(tokenizer: Tokenizer, add_bos: bool) -> dict[str, bytes]:
    """Nothing, with a warning, where there is no equivalent."""
    own, specials = tokenizer.files(), tokenizer.specials()
    if tokenizer.kind == "huggingface":
        spec = json.loads(own[hugging_face.FILE]) | {"truncation": None, "padding": None}
    elif build := {"bytes": _bytes, "sentencepiece": _sentencepiece, "tiktoken": _tiktoken}.get(tokenizer.kind):
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        added = [{"id": i, "content": name} | flags for name, i in sorted(specials.items(), key=lambda item: item[1])]
        spec = {"version": "1.0", "added_tokens": added} | build(tokenizer)
    else:
        console.warn(f"transformers has no tokenizer of tokenizer_type={tokenizer.kind}, so none is written.")
        return {}

    settings = json.loads(own.get(hugging_face.SETTINGS[0], b"{}"))
    # The generic class follows tokenizer.json; a model's own class would rebuild parts of it.
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    settings = {name: value for name, value in settings.items() if name not in ("add_bos_token", "add_eos_token")}
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram's, of pieces with their scores.
        vocabulary = {piece: i for i, (piece, _) in enumerate(vocabulary)}
    names = {i: name for name, i in (vocabulary | specials).items()}
    settings |= {"bos_token": names.get(tokenizer.bos_id), "eos_token": names.get(tokenizer.eos_id)}
    spec["post_processor"] = (
        _template(settings["bos_token"], tokenizer.bos_id) if add_bos and settings["bos_token"] else None
    )
    made = {
        hugging_face.FILE: json.dumps(spec).encode(),
        hugging_face.SETTINGS[0]: json.dumps(settings, indent=2).encode(),
    }
    if hugging_face.HuggingFaceTokenizer(made).encode([_PROBE])[0].tolist() != tokenizer.encode([_PROBE])[0].tolist():
        console.warn("The exported tokenizer.json splits some text otherwise than the model's own tokenizer does.")
    return made


def _template(bos: str, bos_id: int | None) -> dict[str, Any]:
    first, second = (
        [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": name, "type_id": 0}}] for name in "AB"
    )
    special = {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": special}


def _merges(merit: Mapping[str, float]) -> list[list[str]]:
    """Every way to make a token of two others, the best token's first."""
    tokens = sorted(merit, key=lambda token: -merit[token])
    splits = ([token[:cut], token[cut:]] for token in tokens for cut in range(1, len(token)))
    return [pair for pair in splits if pair[0] in merit and pair[1] in merit]


def _bytes(tokenizer: Tokenizer) -> dict[str, Any]:
    return _byte_level(tokenizer, [])


def _tiktoken(tokenizer: Tokenizer) -> dict[str, Any]:
    settings = next(content for name, content in tokenizer.files().items() if name.endswith(".json"))
    # For tiktoken {1,3}+ is possessive; here it would repeat.
    pattern = re.sub(r"(\d})\+", r"\1", json.loads(settings)["pattern"])
    return _byte_level(
        tokenizer, [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]
    )


def _byte_level(tokenizer: Tokenizer, splits: list[dict[str, Any]]) -> dict[str, Any]:
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    shown = {byte: 256 + rank for rank, byte in enumerate(hidden)}
    pieces = {i: piece.encode() if isinstance(piece, str) else piece for i, piece in tokenizer.pieces().items()}
    vocabulary = {piece.decode("latin-1").translate(shown): i for i, piece in pieces.items()}
    merges = _merges({token: -i for token, i in vocabulary.items()})
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, level]},
        "model": {"type": "BPE", "vocab": vocabulary | tokenizer.specials(), "merges": merges, "ignore_merges": True},
        "decoder": level,
    }


def _sentencepiece(tokenizer: Tokenizer) -> dict[str, Any]:
    from sentencepiece import sentencepiece_model_pb2

    proto: Any = sentencepiece_model_pb2
    source = proto.ModelProto.FromString(tokenizer.files()[sentence_piece.FILE])
    rules, trained, pieces = source.normalizer_spec, source.trainer_spec, source.pieces

    def replace(pattern: str, content: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}

    steps: list[dict[str, Any]] = []
    if rules.precompiled_charsmap:
        steps += [
            {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(rules.precompiled_charsmap).decode()}
        ]
    if rules.remove_extra_whitespaces:
        steps += [replace(r"\A +| +\z", ""), replace(" +", " ")]
    steps += [*[{"type": "Prepend", "prepend": _SPACE}] * rules.add_dummy_prefix, replace(" ", _SPACE)]
    model = {"type": "Unigram", "unk_id": trained.unk_id, "vocab": [[piece.piece, piece.score] for piece in pieces]}
    if trained.model_type != trained.UNIGRAM:
        model = {
            "type": "BPE",
            "vocab": {piece.piece: i for i, piece in enumerate(pieces)},
            "merges": _merges({piece.piece: piece.score for piece in pieces if piece.type == piece.NORMAL}),
            "unk_token": pieces[trained.unk_id].piece,
            "fuse_unk": True,
        }
    strip = {"type": "Strip", "content": " ", "start": int(rules.add_dummy_prefix), "stop": 0}
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": model | {"byte_fallback": trained.byte_fallback},
        "decoder": {
            "type": "Sequence",
            "decoders": [replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
    }
