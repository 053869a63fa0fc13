"""Converts any of our tokenizers to the two files that `transformers` loads."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

from MaxText import console
from MaxText.tokenizer import Tokenizer, hugging_face, sentence_piece

# Both tokenizers encode this, as a check on the exported one.
_PROBE = "The loom's 12 shuttles cost 3.50 € — naïve?\n\n  def weave(warp):\treturn 織"
_SPACE = "▁"  # SentencePiece's sign for a space.

Json = dict[str, Any]


def files(tokenizer: Tokenizer, add_bos: bool) -> dict[str, bytes]:
    """Returns tokenizer.json and tokenizer_config.json by name; or nothing, with a warning, if none can match."""
    spec = _tokenizer_json(tokenizer)
    if spec is None:
        console.warn(f"transformers has no tokenizer of tokenizer_type={tokenizer.kind}, so none is written.")
        return {}
    settings = _settings(tokenizer, spec)
    bos = settings["bos_token"]
    spec["post_processor"] = _bos_template(bos, tokenizer.bos_id) if add_bos and bos else None
    made = {
        hugging_face.FILE: json.dumps(spec).encode(),
        hugging_face.SETTINGS[0]: json.dumps(settings, indent=2).encode(),
    }
    exported = hugging_face.HuggingFaceTokenizer(made)
    if exported.encode([_PROBE])[0].tolist() != tokenizer.encode([_PROBE])[0].tolist():
        console.warn("The exported tokenizer.json splits some text otherwise than the model's own tokenizer does.")
    return made


def _tokenizer_json(tokenizer: Tokenizer) -> Json | None:
    if tokenizer.kind == "huggingface":
        return json.loads(tokenizer.files()[hugging_face.FILE]) | {"truncation": None, "padding": None}
    convert = {"bytes": _bytes, "sentencepiece": _sentencepiece, "tiktoken": _tiktoken}.get(tokenizer.kind)
    if convert is None:
        return None
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    specials = sorted(tokenizer.specials().items(), key=lambda special: special[1])
    added_tokens = [{"id": token_id, "content": name} | flags for name, token_id in specials]
    return {"version": "1.0", "added_tokens": added_tokens} | convert(tokenizer)


def _settings(tokenizer: Tokenizer, spec: Json) -> Json:
    """Returns tokenizer_config.json: the tokenizer's own, if it has one, with what the export decides."""
    settings = json.loads(tokenizer.files().get(hugging_face.SETTINGS[0], b"{}"))
    # The generic class follows tokenizer.json; a model's own class would rebuild parts of it.
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    settings.pop("add_bos_token", None)
    settings.pop("add_eos_token", None)
    vocabulary = spec["model"]["vocab"]
    if isinstance(vocabulary, list):  # A Unigram model lists its pieces with their scores.
        vocabulary = {piece: token_id for token_id, (piece, _) in enumerate(vocabulary)}
    names = {token_id: name for name, token_id in (vocabulary | tokenizer.specials()).items()}
    return settings | {"bos_token": names.get(tokenizer.bos_id), "eos_token": names.get(tokenizer.eos_id)}


def _bos_template(bos: str, bos_id: int | None) -> Json:
    """Returns a post-processor that puts BOS before each text."""
    start = {"SpecialToken": {"id": bos, "type_id": 0}}
    first = [start, {"Sequence": {"id": "A", "type_id": 0}}]
    second = [start, {"Sequence": {"id": "B", "type_id": 0}}]
    special = {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": special}


def _merges(scores: Mapping[str, float]) -> list[list[str]]:
    """Returns BPE's merges: every way to make a token of two others, those of the highest-scoring token first."""
    tokens = sorted(scores, key=lambda token: -scores[token])
    splits = ([token[:cut], token[cut:]] for token in tokens for cut in range(1, len(token)))
    return [[left, right] for left, right in splits if left in scores and right in scores]


def _bytes(tokenizer: Tokenizer) -> Json:
    return _byte_level(tokenizer, splits=[])


def _tiktoken(tokenizer: Tokenizer) -> Json:
    settings = next(content for name, content in tokenizer.files().items() if name.endswith(".json"))
    # For tiktoken {1,3}+ is possessive; here it would repeat.
    pattern = re.sub(r"(\d})\+", r"\1", json.loads(settings)["pattern"])
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return _byte_level(tokenizer, [split])


def _byte_level(tokenizer: Tokenizer, splits: list[Json]) -> Json:
    """Returns a byte-level BPE, in which each byte is written as one printable character, as in GPT-2."""
    unprintable = [byte for byte in range(256) if chr(byte) == " " or not chr(byte).isprintable()]
    stand_ins = {byte: 256 + rank for rank, byte in enumerate(unprintable)}
    vocabulary = {}
    for token_id, piece in tokenizer.pieces().items():
        piece_bytes = piece.encode() if isinstance(piece, str) else piece
        vocabulary[piece_bytes.decode("latin-1").translate(stand_ins)] = token_id
    merges = _merges({token: -token_id for token, token_id in vocabulary.items()})  # A lower id merges first.
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
        "model": {"type": "BPE", "vocab": vocabulary | tokenizer.specials(), "merges": merges, "ignore_merges": True},
        "decoder": byte_level,
    }


def _sentencepiece(tokenizer: Tokenizer) -> Json:
    from sentencepiece import sentencepiece_model_pb2

    messages: Any = sentencepiece_model_pb2
    proto = messages.ModelProto.FromString(tokenizer.files()[sentence_piece.FILE])
    strip = {"type": "Strip", "content": " ", "start": 1 if proto.normalizer_spec.add_dummy_prefix else 0, "stop": 0}
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    return {
        "normalizer": {"type": "Sequence", "normalizers": _sentencepiece_normalizers(proto.normalizer_spec)},
        "model": _sentencepiece_model(proto) | {"byte_fallback": proto.trainer_spec.byte_fallback},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _sentencepiece_normalizers(rules: Any) -> list[Json]:
    steps: list[Json] = []
    if rules.precompiled_charsmap:
        charsmap = base64.b64encode(rules.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
    if rules.remove_extra_whitespaces:
        steps += [_replace(r"\A +| +\z", ""), _replace(" +", " ")]
    if rules.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": _SPACE})
    return [*steps, _replace(" ", _SPACE)]


def _sentencepiece_model(proto: Any) -> Json:
    trainer = proto.trainer_spec
    pieces = proto.pieces
    if trainer.model_type == trainer.UNIGRAM:
        return {"type": "Unigram", "unk_id": trainer.unk_id, "vocab": [[piece.piece, piece.score] for piece in pieces]}
    return {
        "type": "BPE",
        "vocab": {piece.piece: token_id for token_id, piece in enumerate(pieces)},
        "merges": _merges({piece.piece: piece.score for piece in pieces if piece.type == piece.NORMAL}),
        "unk_token": pieces[trainer.unk_id].piece,
        "fuse_unk": True,
    }


def _replace(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
