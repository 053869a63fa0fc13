"""Small tokenizers of each kind, made by their own libraries or written out in their formats."""

import base64
import json

from MaxText.tokenizer.hugging_face import _BYTE_OF

_LETTER_OF = {byte: letter for letter, byte in _BYTE_OF.items()}


def _merges(words):
    """Each word is built from the left, a byte at a time."""
    return list(
        dict.fromkeys(
            (word[:end], word[end : end + 1]) for word in map(str.encode, words) for end in range(1, len(word))
        )
    )


def write_byte_level(folder, words, specials=("<s>", "</s>", "[BOC]")):
    def spelt(content):
        return "".join(_LETTER_OF[byte] for byte in content)

    tokens = [
        *specials,
        *(_LETTER_OF[byte] for byte in range(256)),
        *(spelt(left + right) for left, right in _merges(words)),
    ]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    spec = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": i, "content": name} | flags for i, name in enumerate(specials)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": [[spelt(left), spelt(right)] for left, right in _merges(words)],
        },
    }
    folder.mkdir(parents=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return str(folder)


def write_tiktoken(path, words):
    tokens = [*(bytes([byte]) for byte in range(256)), *(left + right for left, right in _merges(words))]
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)))
    return str(path)
