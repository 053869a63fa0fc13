"""Writes SentencePiece models and byte-level vocabularies in the form of a tokenizer.json."""

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any

from MaxText.tokenizer.protocol import Tokenizer
from MaxText.tokenizer.sentence_piece import ESCAPES, ESCAPING_RULES

SPACE = "▁"  # SentencePiece's sign for a space.

Json = dict[str, Any]


def replace(pattern: str, content: str) -> Json:
    """Returns a normalizer or decoder that replaces each match of a regular expression."""
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def split(pattern: str, behavior: str = "Isolated") -> Json:
    """Returns a pre-tokenizer that cuts the text at each match of a regular expression."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def normalizers(steps: Sequence[Json]) -> Json | None:
    return {"type": "Sequence", "normalizers": list(steps)} if steps else None


def pre_tokenizers(steps: Sequence[Json]) -> Json | None:
    return {"type": "Sequence", "pretokenizers": list(steps)} if steps else None


def byte_level(use_regex: bool, add_prefix_space: bool = False) -> Json:
    """Returns the pre-tokenizer and decoder that write each byte as one printable character, as GPT-2 does."""
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": False, "use_regex": use_regex}


def metaspace(prepend_scheme: str) -> Json:
    """Returns the pre-tokenizer that writes spaces as SentencePiece does. The scheme is always, first or never."""
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend_scheme, "split": False}


def added_token(content: str, special: bool, **flags: Any) -> Json:
    """Returns an entry of `added_tokens`, without its id. A flag that is left out has the library's default."""
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"content": content} | {name: flags.get(name, value) for name, value in usual.items()} | {"special": special}


def vocabulary(spec: Json) -> dict[str, int]:
    """Returns the ids of the model's own tokens, without the added ones."""
    tokens = spec["model"]["vocab"]
    if isinstance(tokens, list):  # A Unigram model lists its pieces with their scores.
        return {piece: token_id for token_id, (piece, _) in enumerate(tokens)}
    return dict(tokens)


def rename(spec: Json, token_id: int, name: str) -> None:
    """Gives another text to one of the model's own tokens, which no merge may make or use."""
    tokens = spec["model"]["vocab"]
    if isinstance(tokens, list):
        tokens[token_id][0] = name
    else:
        spec["model"]["vocab"] = {name if i == token_id else token: i for token, i in tokens.items()}


def template(before: Mapping[str, int], after: Mapping[str, int]) -> Json:
    """Returns a post-processor that puts these tokens, given with their ids, around each text."""

    def around(sequence: str) -> list[Json]:
        start = [{"SpecialToken": {"id": name, "type_id": 0}} for name in before]
        end = [{"SpecialToken": {"id": name, "type_id": 0}} for name in after]
        return [*start, {"Sequence": {"id": sequence, "type_id": 0}}, *end]

    specials = {name: {"id": name, "ids": [i], "tokens": [name]} for name, i in {**before, **after}.items()}
    pair = around("A") + around("B")
    return {"type": "TemplateProcessing", "single": around("A"), "pair": pair, "special_tokens": specials}


def ids_around_text(processor: Json | None) -> tuple[list[int], list[int]]:
    """Returns the ids that a post-processor puts before a text, and those that it puts after it."""
    before: list[int] = []
    after: list[int] = []
    if not processor:
        return before, after
    if processor["type"] == "Sequence":
        for inner in processor["processors"]:
            inner_before, inner_after = ids_around_text(inner)
            before = inner_before + before
            after += inner_after
    elif processor["type"] == "TemplateProcessing":
        side = before
        for item in processor["single"]:
            if "Sequence" in item:
                side = after
            else:
                side += processor["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    elif "cls" in processor:  # BERT's and RoBERTa's.
        return [processor["cls"][1]], [processor["sep"][1]]
    return before, after


def from_ranks(tokenizer: Tokenizer, pattern: str = "") -> Json:
    """Returns the byte-level BPE of a tokenizer whose ids are its merges' ranks, without its special tokens.

    `pattern` is tiktoken's, which splits the text into words.
    """
    unprintable = [byte for byte in range(256) if chr(byte) == " " or not chr(byte).isprintable()]
    stand_ins = {byte: 256 + rank for rank, byte in enumerate(unprintable)}
    tokens = {}
    for token_id, piece in tokenizer.pieces().items():
        piece_bytes = piece.encode() if isinstance(piece, str) else piece
        tokens[piece_bytes.decode("latin-1").translate(stand_ins)] = token_id
    merges = _merges({token: -token_id for token, token_id in tokens.items()})  # A lower id merges first.
    # For tiktoken {1,3}+ is possessive; here it would repeat.
    splits = [split(re.sub(r"(\d})\+", r"\1", pattern))] if pattern else []
    return {
        "pre_tokenizer": pre_tokenizers([*splits, byte_level(use_regex=False)]),
        # tiktoken takes a whole word as one token where it can.
        "model": {"type": "BPE", "vocab": tokens, "merges": merges, "ignore_merges": bool(pattern)},
        "decoder": byte_level(use_regex=False),
    }


def from_sentencepiece(proto: Any, space_after_added_tokens: bool = True) -> Json:
    """Returns the parts that split text as a SentencePiece model does. No control token is matched in text."""
    rules = proto.normalizer_spec
    steps: list[Json] = []
    splits: list[Json] = []
    decoder = sentencepiece_decoder(rules.add_dummy_prefix)
    if rules.name == ESCAPING_RULES:
        steps += [replace(plain, escaped) for plain, escaped in ESCAPES.items()]
        decoder["decoders"] += [replace(escaped, plain) for plain, escaped in reversed(ESCAPES.items())]
    elif rules.precompiled_charsmap:
        charsmap = base64.b64encode(rules.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
    if rules.remove_extra_whitespaces:
        steps += [replace(r"\A +| +\z", ""), replace(" +", " ")]
    if rules.add_dummy_prefix and space_after_added_tokens:
        steps.append({"type": "Prepend", "prepend": SPACE})
    elif rules.add_dummy_prefix:
        splits.append(metaspace("first"))

    model = sentencepiece_model(proto)
    user_defined = [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]
    if user_defined:  # No merge makes these, so each is cut out and looked up whole.
        splits.append(split("|".join(map(re.escape, sorted(user_defined, key=len, reverse=True)))))
        if model["type"] == "BPE":
            model["ignore_merges"] = True
    if user_defined or model["type"] == "Unigram":
        splits += _cuts_in_control_names(proto)
    return {
        "normalizer": normalizers([*steps, replace(" ", SPACE)]),
        "pre_tokenizer": pre_tokenizers(splits),
        "model": model,
        "decoder": decoder,
    }


def sentencepiece_model(proto: Any) -> Json:
    """Returns the `model` part of a SentencePiece model."""
    trainer = proto.trainer_spec
    pieces = proto.pieces
    if trainer.model_type == trainer.UNIGRAM:
        scored = [[piece.piece, piece.score] for piece in pieces]
        return {"type": "Unigram", "unk_id": trainer.unk_id, "vocab": scored, "byte_fallback": trainer.byte_fallback}
    return {
        "type": "BPE",
        "vocab": {piece.piece: token_id for token_id, piece in enumerate(pieces)},
        "merges": _merges({piece.piece: piece.score for piece in pieces if piece.type == piece.NORMAL}),
        "unk_token": pieces[trainer.unk_id].piece,
        "fuse_unk": True,
        "byte_fallback": trainer.byte_fallback,
    }


def sentencepiece_decoder(strips_space: bool) -> Json:
    """Returns the decoder of SentencePiece's pieces. `strips_space` removes the one that was put before the text."""
    strip = {"type": "Strip", "content": " ", "start": int(strips_space), "stop": 0}
    return {"type": "Sequence", "decoders": [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]}


def _cuts_in_control_names(proto: Any) -> list[Json]:
    """Returns a pre-tokenizer that cuts text such as `<s>` or `<0x41>` in two, so that the model cannot look it up.

    Each name is cut between two characters that no ordinary piece joins, so the cut changes no id.
    """
    ordinary = [piece.piece for piece in proto.pieces if piece.type in (piece.NORMAL, piece.USER_DEFINED)]
    joined = {piece[start : start + 2] for piece in ordinary for start in range(len(piece) - 1)}
    cuts = set()
    for name in {piece.piece for piece in proto.pieces}.difference(ordinary):
        pairs = [name[start : start + 2] for start in range(len(name) - 1)]
        cuts.update([pair for pair in pairs if pair not in joined][:1])
    pattern = "|".join(f"{re.escape(left)}(?={re.escape(right)})" for left, right in map(tuple, sorted(cuts)))
    return [split(pattern, "MergedWithPrevious")] if cuts else []


def _merges(scores: Mapping[str, float]) -> list[list[str]]:
    """Returns BPE's merges: every way to make a token of two others, those of the highest-scoring token first."""
    tokens = sorted(scores, key=lambda token: -scores[token])
    splits = ([token[:cut], token[cut:]] for token in tokens for cut in range(1, len(token)))
    return [[left, right] for left, right in splits if left in scores and right in scores]
