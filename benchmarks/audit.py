"""The audit on real text: python benchmarks/audit.py [--megabytes 3]

It plants copies, near copies and evaluation texts in pieces of Python's standard library, and counts what is found.
Then it times `audit_data` beside building the token cache, on that much text and on ten times as much.
"""

import argparse
import contextlib
import io
import json
import random
import re
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

from MaxText import api, cli

_PIECE_CHARS = 1500
_PLANTED = 200
_CHANGED_SHARE = 0.05


def pieces_of_library() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(file for file in library.rglob("*.py") if "site-packages" not in file.parts)
    texts = [file.read_text(errors="replace") for file in files]
    pieces = [text[start : start + _PIECE_CHARS] for text in texts for start in range(0, len(text), _PIECE_CHARS)]
    random.Random(0).shuffle(pieces)
    return [piece for piece in pieces if len(piece) == _PIECE_CHARS]


def runs_of(text: str, size: int) -> set[tuple[str, ...]]:
    words = re.findall(r"[^\W_]+", text.lower())
    return {tuple(words[start : start + size]) for start in range(len(words) - size + 1)}


def unrelated(pieces: list[str], count: int) -> list[str]:
    """Returns pieces that plain sets show to share under a fifth of their runs of five words with those before."""
    seen: set[tuple[str, ...]] = set()
    kept = []
    for piece in pieces:
        runs = runs_of(piece, 5)
        if len(runs) > 100 and len(runs & seen) < len(runs) / 5 and len(kept) < count:
            kept.append(piece)
            seen |= runs
    return kept


def edited(text: str, rng: random.Random) -> str:
    words = list(re.finditer(r"[^\W_]+", text))
    for word in sorted(rng.sample(words, round(_CHANGED_SHARE * len(words))), key=lambda word: -word.start()):
        text = f"{text[: word.start()]}changed{text[word.end() :]}"
    return text


def write(path: Path, texts: list[str]) -> str:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def quietly(work: Any, *arguments: Any, **keys: Any) -> tuple[Any, float]:
    """Returns the result and the seconds."""
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        result = work(*arguments, **keys)
    return result, time.perf_counter() - started


def count_findings(folder: Path, pieces: list[str], keys: dict[str, Any]) -> None:
    rng = random.Random(0)
    clean = unrelated(pieces[:6000], 3000 + 2 * _PLANTED)
    evaluation, clean = clean[: 2 * _PLANTED], clean[2 * _PLANTED :]
    planted = clean[:_PLANTED] + [edited(text, rng) for text in clean[_PLANTED : 2 * _PLANTED]]
    holding = [f"{clean[-1 - index][:700]}\n{text}" for index, text in enumerate(evaluation[:_PLANTED])]
    keys = keys | {"grain_eval_files": write(folder / "held.jsonl", evaluation)}
    for name, texts in (("clean", clean), ("planted", clean + planted + holding)):
        result, _ = quietly(api.audit_data, grain_train_files=write(folder / f"{name}.jsonl", texts), **keys)
        source = result["sources"]["train"]
        print(
            f"{name}: {source['documents']:,} documents, {source['exact_duplicates']} copies, "
            f"{source['near_duplicates']} near copies, {result['contaminated']['eval']} evaluation texts"
        )
    print(f"{_PLANTED} of each were planted, and {len(evaluation)} texts are evaluated.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=3)
    count = int(parser.parse_args().megabytes * 1e6 / _PIECE_CHARS)
    pieces = pieces_of_library()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        text = write(folder / "text.jsonl", pieces[:1000])
        arguments = [f"grain_train_files={text}", "vocab_size=8192", f"tokenizer_path={folder}/t.model"]
        quietly(cli.main, ["train_tokenizer", *arguments])
        keys = {"tokenizer_path": str(folder / "t.model"), "base_output_directory": str(folder)}
        count_findings(folder, pieces, keys)

        seconds = []
        for size in (count, 10 * count):
            files = write(folder / f"{size}.jsonl", (pieces * (size // len(pieces) + 1))[:size])
            own = keys | {"grain_train_files": files}
            code, tokenizing = quietly(cli.main, ["pretokenize", *(f"{key}={value}" for key, value in own.items())])
            assert code == 0
            seconds.append(quietly(api.audit_data, grain_eval_files=str(folder / "held.jsonl"), **own)[1])
            print(
                f"{size * _PIECE_CHARS / 1e6:.0f} MB: tokenizing {tokenizing:.2f} s, audit {seconds[-1]:.2f} s, "
                f"so {tokenizing / seconds[-1]:.2f} of its speed"
            )
        print(f"Ten times the data takes {seconds[1] / seconds[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
