"""tiktoken's files of ranks, and its named encodings."""

import base64
import json
from collections.abc import Mapping, Sequence

import numpy as np

from MaxText.errors import Refusal
from MaxText.tokenizer.protocol import Piece, decode_known

FILE = "tokenizer.tiktoken"
_SETTINGS = "tiktoken.json"
_OPENAI_SIZES = {50256: "r50k_base", 50280: "p50k_base", 100256: "cl100k_base", 199998: "o200k_base"}
# A file of ranks states neither how text is split nor its special tokens. Both are then Llama 3's.
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_NAMED = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}


class TiktokenTokenizer:
    """A `Tokenizer` that the `tiktoken` library runs."""

    kind = "tiktoken"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        import tiktoken

        lines = (line.split() for line in files[FILE].splitlines() if line.strip())
        self._ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        settings = files.get(_SETTINGS) or _llama3_settings(max(self._ranks.values()) + 1)
        self._files = {FILE: files[FILE], _SETTINGS: settings}
        stated = json.loads(settings)
        self.pattern: str = stated["pattern"]
        self._specials: dict[str, int] = stated["specials"]
        self._encoding = tiktoken.Encoding(
            "maxloom", pat_str=self.pattern, mergeable_ranks=self._ranks, special_tokens=self._specials
        )
        self.vocab_size: int = self._encoding.n_vocab
        self._used = {*self._ranks.values(), *self._specials.values()}  # Some encodings have gaps.
        either = self._specials.get("<|endoftext|>")
        self.bos_id = self._specials.get("<|begin_of_text|>", either)
        self.eos_id = self._specials.get("<|end_of_text|>", either)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._encoding.encode_to_numpy(text, disallowed_special=()).astype(np.int32) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        def piece(i: int) -> bytes:
            return self._encoding.decode_single_token_bytes(i) if i in self._used else b"<%d>" % i

        return decode_known(self, ids, lambda run: b"".join(map(piece, run)).decode(errors="replace"))

    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    def pieces(self) -> dict[int, Piece]:
        return {rank: token for token, rank in self._ranks.items()}

    def specials(self) -> dict[str, int]:
        return dict(self._specials)


def named_files(name: str) -> dict[str, bytes] | None:
    """Returns the files of an encoding such as cl100k_base, which tiktoken downloads. None for any other name."""
    import tiktoken

    if name not in tiktoken.list_encoding_names():
        return None
    try:
        encoding = tiktoken.get_encoding(name)
    except OSError as error:
        raise Refusal(f"tiktoken cannot download {name}: {error}\nPoint TIKTOKEN_CACHE_DIR at a copy.") from None
    ranks = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in encoding._mergeable_ranks.items())
    settings = {"pattern": encoding._pat_str, "specials": encoding._special_tokens}
    return {FILE: ranks, _SETTINGS: json.dumps(settings).encode()}


def openai_name(files: Mapping[str, bytes]) -> str | None:
    """Returns which of OpenAI's encodings a bare file of ranks is, by its size. Llama 3's rules do not fit those."""
    return None if _SETTINGS in files else _OPENAI_SIZES.get(len(files[FILE].split()) // 2)


def _llama3_settings(size: int) -> bytes:
    reserved = (f"reserved_special_token_{n}" for n in range(256))
    specials = {f"<|{_LLAMA3_NAMED.get(n) or next(reserved)}|>": size + n for n in range(256)}
    return json.dumps({"pattern": LLAMA3_PATTERN, "specials": specials}).encode()
