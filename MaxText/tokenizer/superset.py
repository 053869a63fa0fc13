"""Several tokenizers that share one vocabulary. The files have the form of lingua's supertokenizer."""

import codecs
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from MaxText import console
from MaxText.errors import Refusal
from MaxText.tokenizer.protocol import Piece, Tokenizer, decode_known

VOCABULARY = "super_vocab.json"
MEMBERS = "members.json"
_BOS = "~SPECIAL~ALIGNED~BOS~SYMBOL~"
_EOS = ("<|end_of_text|>", "</s>")


def mapping_file(name: str) -> str:
    """Returns the name of the file with a member's ids in the union."""
    return f"{name.replace('/', '--')}_super_mapping.json"


class SupersetTokenizer:
    """A `Tokenizer` whose members' ids are mapped into one vocabulary. `encode` uses the first member."""

    kind = "super"

    def __init__(
        self, members: Mapping[str, Tokenizer], vocabulary: Mapping[str, int], mappings: Sequence[Mapping[str, int]]
    ) -> None:
        """`mappings` has, for each member, the shared id of each of its own ids. Those are strings, as in JSON."""
        self.names = list(members)
        self.members = list(members.values())
        self._vocabulary = vocabulary
        self._mappings = mappings
        self._texts = {i: text for text, i in vocabulary.items()}
        self.vocab_size = max(self._texts) + 1
        self.bos_id = vocabulary.get(_BOS)
        self.eos_id = next((vocabulary[name] for name in _EOS if name in vocabulary), None)
        self._tables = [np.full(member.vocab_size, -1, np.int32) for member in self.members]
        for name, table, mapping in zip(self.names, self._tables, mappings, strict=True):
            own = np.array([int(own_id) for own_id in mapping])
            shared = np.array(list(mapping.values()))
            if not mapping or own.max() >= len(table) or shared.max() >= self.vocab_size:
                raise Refusal(f"The mapping of {name} does not fit that tokenizer and {VOCABULARY}. Check the files.")
            table[own] = shared

    @classmethod
    def union(cls, members: Mapping[str, Tokenizer]) -> "SupersetTokenizer":
        """Returns a new superset. Tokens with the same text share an id, and ids follow the order of the texts."""
        texts = [_canonical(member) for member in members.values()]
        union = {_BOS}.union(*(own.values() for own in texts))
        if union.isdisjoint(_EOS):
            union.add(_EOS[1])
        ordered = sorted(union, key=str.encode)
        vocabulary = {text: i for i, text in enumerate(ordered)}
        return cls(members, vocabulary, [{str(i): vocabulary[own[i]] for i in sorted(own)} for own in texts])

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.mapped(0, ids) for ids in self.members[0].encode(texts)]

    def mapped(self, member: int, ids: np.ndarray) -> np.ndarray:
        """Returns a member's own ids as ids of the superset."""
        shared = self._tables[member][ids]
        if len(shared) and shared.min() < 0:
            console.warn_once(f"The mapping of {self.names[member]} lacks some ids; those tokens are left out.")
            return shared[shared >= 0]
        return shared

    def decode(self, ids: Sequence[int]) -> str:
        def raw(i: int) -> bytes:
            text = self._texts.get(i, f"<{i}>")
            return text.encode("latin-1" if max(text, default="") <= "\xff" else "utf-8")

        return decode_known(self, ids, lambda run: b"".join(map(raw, run)).decode(errors="maxloom_latin"))

    def files(self) -> dict[str, bytes]:
        listed = [{"name": name, "kind": member.kind} for name, member in zip(self.names, self.members, strict=True)]
        files = {VOCABULARY: json.dumps(self._vocabulary).encode(), MEMBERS: json.dumps(listed).encode()}
        for index, (member, mapping) in enumerate(zip(self.members, self._mappings, strict=True)):
            own = member.files() | {"super_mapping.json": json.dumps(mapping).encode()}
            files |= {f"member-{index}.{name}": content for name, content in own.items()}
        return files

    def pieces(self) -> dict[int, Piece]:
        special = set(self.specials().values())
        return {i: text for i, text in self._texts.items() if i not in special}

    def specials(self) -> dict[str, int]:
        return {
            name: int(table[i])
            for member, table in zip(self.members, self._tables, strict=True)
            for name, i in member.specials().items()
            if table[i] >= 0
        }


def _canonical(member: Tokenizer) -> dict[int, str]:
    """Returns the text by which each of a member's tokens is known in the union."""
    texts = {i: piece.decode("latin-1") if isinstance(piece, bytes) else piece for i, piece in member.pieces().items()}
    texts |= {i: name for name, i in member.specials().items()}
    return texts if member.bos_id is None else texts | {member.bos_id: _BOS}


def _as_letter(error: Any) -> tuple[str, int]:
    """The vocabulary does not tell the byte 0xE9 from the letter é. Where it is no part of a character, it is é."""
    return chr(error.object[error.start]), error.start + 1


codecs.register_error("maxloom_latin", _as_letter)
