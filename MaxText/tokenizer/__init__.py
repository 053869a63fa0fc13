"""Text to ids and back, behind one protocol."""

import json

from etils import epath

from MaxText.errors import Refusal
from MaxText.pyconfig.sections.data import TokenizerKeys
from MaxText.tokenizer import sentence_piece
from MaxText.tokenizer.protocol import Tokenizer
from MaxText.tokenizer.utf8 import ByteTokenizer

__all__ = ["Tokenizer", "is_named", "load", "load_saved", "save"]

_FORMAT = 1
_MANIFEST = "manifest.json"


def is_named(keys: TokenizerKeys) -> bool:
    return bool(keys.tokenizer_path) or keys.tokenizer_type != "auto"


def load(keys: TokenizerKeys) -> Tokenizer:
    if keys.tokenizer_type == "bytes":
        return ByteTokenizer()
    if not keys.tokenizer_path:
        raise Refusal("Text needs a tokenizer. Set tokenizer_path, or tokenizer_type=bytes.")
    return _from_file(epath.Path(keys.tokenizer_path))


def save(tokenizer: Tokenizer, folder: epath.Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
    (folder / _MANIFEST).write_text(json.dumps({"format": _FORMAT, "kind": tokenizer.kind}))


def load_saved(folder: epath.Path) -> Tokenizer | None:
    if not (folder / _MANIFEST).exists():
        return None
    manifest = json.loads((folder / _MANIFEST).read_text())
    if manifest["format"] > _FORMAT:
        raise Refusal(f"{folder} has format {manifest['format']}, which a newer maxloom wrote. Upgrade maxloom.")
    return ByteTokenizer() if manifest["kind"] == "bytes" else _from_file(folder / sentence_piece.FILE)


def _from_file(path: epath.Path) -> Tokenizer:
    if not path.exists() or path.is_dir():
        advice = "Check the path, or make one with `maxloom train_tokenizer`."
        if "llama" in path.name:
            advice = "The Llama tokenizers are not ours to ship: get one from llama.com, and set tokenizer_path to it."
        raise Refusal(f"There is no tokenizer file {path}.\n{advice}")
    try:
        return sentence_piece.SentencePieceTokenizer(path.read_bytes())
    except RuntimeError:
        raise Refusal(f"{path} is not a SentencePiece model. Check tokenizer_path.") from None
