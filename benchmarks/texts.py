"""The corpora of `time_to_loss.py`, as files of token ids that both sides read."""

import json
import random
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import sentencepiece

VOCABULARY = 4096
HELD_OUT_TOKENS = 2**16
_LINUX = Path("/usr/share/doc/linux-doc-6.1/html/_sources")
_PIECE_CHARS = 4000  # Files are cut into such pieces and shuffled, so that the held-out tokens come from many files.


def linux() -> list[Path]:
    if not _LINUX.exists():
        sys.exit(f"{_LINUX} is missing. Install Debian's linux-doc-6.1.")
    return sorted(_LINUX.rglob("*.rst.txt"))


def python() -> list[Path]:
    library = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "test", "tests", "encodings"}
    return sorted(file for file in library.rglob("*.py") if not left_out & set(file.relative_to(library).parts))


CORPORA = {"linux": linux, "python": python}


def prepare(name: str, folder: Path) -> None:
    """Trains a tokenizer on the corpus, and writes train.npy and held_out.npy."""
    texts = [file.read_text(encoding="utf-8") for file in CORPORA[name]()]
    pieces = [text[start : start + _PIECE_CHARS] for text in texts for start in range(0, len(text), _PIECE_CHARS)]
    random.Random(0).shuffle(pieces)
    records = folder / "text.jsonl"
    records.write_text("".join(json.dumps({"text": piece}) + "\n" for piece in pieces))
    model = folder / "tokenizer.model"
    keys = [f"grain_train_files={records}", f"vocab_size={VOCABULARY}", f"tokenizer_path={model}"]
    subprocess.run([sys.executable, "-m", "MaxText", "train_tokenizer", *keys], check=True)
    encoded = sentencepiece.SentencePieceProcessor(str(model)).encode(pieces, add_eos=True)
    ids = np.concatenate(encoded).astype(np.uint16)
    np.save(folder / "held_out.npy", ids[: HELD_OUT_TOKENS + 1])
    np.save(folder / "train.npy", ids[HELD_OUT_TOKENS + 1 :])
