"""Hugging Face's tokenizer.json, with BOS and EOS from the files beside it."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from MaxText.tokenizer.protocol import Piece, decode_known

FILE = "tokenizer.json"
SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
MODEL_CONFIG = "config.json"
SPECIALS_ARE_TEXT = "split_special_tokens"  # An empty file. With it, no special token is matched in text.
FOR_EXPORT = "for_export/"  # Holds the files that change no id.
_USUAL_NAMES = {
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]", "<|startoftext|>", "[CLS]", "<|endoftext|>"),
    "eos": ("</s>", "<|end_of_text|>", "<eos>", "[EOS]", "<|endoftext|>", "[SEP]"),
}


class HuggingFaceTokenizer:
    """A `Tokenizer` that the `tokenizers` library runs."""

    kind = "huggingface"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        import tokenizers

        self._files = {name: files[name] for name in (FILE, *SETTINGS, SPECIALS_ARE_TEXT) if name in files}
        self._files |= {name: content for name, content in files.items() if name.startswith(FOR_EXPORT)}
        specials_are_text = SPECIALS_ARE_TEXT in files
        loaded: Any = tokenizers.Tokenizer.from_str(files[FILE].decode("utf-8-sig"))
        # A file's own truncation would lose text, and its own dropout cannot be seeded.
        if getattr(loaded.model, "dropout", None):
            loaded.model.dropout = None
        if hasattr(loaded, "compile"):  # From tokenizers 1.0 on.
            loaded.padding = None
            loaded.truncation = None
            loaded = loaded.compile()
            self._encode = functools.partial(loaded.encode_batch, encode_special_tokens=specials_are_text)
        else:
            loaded.no_padding()
            loaded.no_truncation()
            loaded.encode_special_tokens = specials_are_text
            self._encode = getattr(loaded, "encode_batch_fast", loaded.encode_batch)
        self._tokenizer = loaded
        self.vocab_size: int = max(loaded.get_vocab().values()) + 1
        self.bos_id = self._special_id("bos", files)
        self.eos_id = self._special_id("eos", files)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [_ids(encoding) for encoding in self._encode(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return decode_known(self, ids, functools.partial(self._tokenizer.decode, skip_special_tokens=False))

    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    def pieces(self) -> dict[int, Piece]:
        spec = json.loads(self._files[FILE])
        model = spec["model"]
        added = {token["id"] for token in spec.get("added_tokens") or ()}
        byte_level = '"ByteLevel"' in json.dumps([spec.get(part) for part in ("normalizer", "pre_tokenizer")])

        def piece(token: str) -> Piece:
            if byte_level and set(token) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[character] for character in token)
            if model.get("byte_fallback") and len(token) == 6 and token.startswith("<0x"):
                return bytes.fromhex(token[3:5])
            if prefix := model.get("continuing_subword_prefix"):
                return token.removeprefix(prefix) if token.startswith(prefix) else " " + token
            return token.replace("▁", " ")

        return {i: piece(token) for token, i in self._tokenizer.get_vocab().items() if i not in added}

    def specials(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in json.loads(self._files[FILE]).get("added_tokens") or ()}

    def _special_id(self, role: str, files: Mapping[str, bytes]) -> int | None:
        """Returns the id of bos or eos: from the tokenizer's settings, the model's config, or else its usual names."""
        key = f"{role}_token"
        for name in SETTINGS:
            if token := json.loads(files.get(name, b"{}")).get(key):
                return self._tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)

        stated = json.loads(files.get(MODEL_CONFIG, b"{}")).get(f"{key}_id")
        if isinstance(stated, list):  # A chat model may stop at several.
            stated = stated[0] if stated else None
        if stated is not None and 0 <= stated < self.vocab_size:
            # config.json describes a model and is not kept, so what it says moves to the tokenizer's own settings.
            settings = json.loads(self._files.get(SETTINGS[0], b"{}")) | {key: self._tokenizer.id_to_token(stated)}
            self._files[SETTINGS[0]] = json.dumps(settings, indent=2).encode()
            return stated

        usual = (self._tokenizer.token_to_id(name) for name in _USUAL_NAMES[role])
        return next((token_id for token_id in usual if token_id is not None), None)


def _ids(encoding: Any) -> np.ndarray:
    """Returns an encoding's ids. From tokenizers 1.0 on, a list of integers would cost more than the tokenizing."""
    exported = getattr(encoding, "ids_dlpack", None) if len(encoding) else None
    return np.array(encoding.ids, np.int32) if exported is None else np.from_dlpack(exported).astype(np.int32)


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


_BYTE_OF = _byte_alphabet()
