"""`deduplicate` and `decontaminate`: finds the records to leave out once, and keeps their list for later."""

import contextlib
import dataclasses
import functools
import io
import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import filelock
import numpy as np
import xxhash
from etils import epath

from MaxText import console, storage
from MaxText import tokenizer as tokenizers
from MaxText.data import benchmarks
from MaxText.data.audit.overlap import EvalText, Overlap
from MaxText.data.audit.scan import Scan, eval_texts
from MaxText.data.build.corpora import eval_corpora, set_corpora
from MaxText.data.build.spec import DataSpec
from MaxText.data.corpus.cache import describe_corpus
from MaxText.data.corpus.corpus import Corpus
from MaxText.data.corpus.left_out import LeftOut
from MaxText.errors import Refusal
from MaxText.tokenizer import Tokenizer

_FORMAT = 1
LONE_SET = "eval"


class Evaluated:
    """All that a run is evaluated on: its evaluation data, its sets and its benchmarks, each by its name."""

    def __init__(self, spec: DataSpec, training: Sequence[Corpus], tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._corpora = set_corpora(spec, training)
        has_named_holdouts = spec.keys.eval_holdout_fraction and training[0].name
        # A TFDS data set has a split for evaluation by default, which counts only if it is evaluated.
        is_default_split = spec.keys.dataset_path and spec.eval_interval <= 0
        if spec.keys.names_eval_data and not has_named_holdouts and not is_default_split:
            name = "grain_eval_files" if LONE_SET in self._corpora else LONE_SET
            self._corpora = {name: eval_corpora(spec, spec.source, training)[0]} | self._corpora
        self._questions = benchmarks.questions(spec.evaluation) if spec.evaluation.eval_tasks else {}

    def __bool__(self) -> bool:
        return bool(self._corpora or self._questions)

    @property
    def digest(self) -> str:
        described = [_described(corpus, self._tokenizer) for corpus in self._corpora.values()]
        return _digest_of([described, self._questions])

    @functools.cached_property
    def overlap(self) -> Overlap:
        sets: dict[str, Iterable[EvalText]] = {}
        for name, corpus in self._corpora.items():
            sets[name] = eval_texts(corpus, self._tokenizer)
        for task, texts in self._questions.items():
            name = f"tasks/{task}" if task in sets else task
            sets[name] = [EvalText(text, task, number) for number, text in enumerate(texts, 1)]
        return Overlap(sets)


def screened(spec: DataSpec, by_phase: Sequence[Sequence[Corpus]], tokenizer: Tokenizer | None) -> list[list[Corpus]]:
    """Returns each phase's corpora without the records that the keys leave out."""
    keys = spec.keys
    if keys.deduplicate == "none" and not keys.decontaminate:
        return [list(corpora) for corpora in by_phase]
    distinct = {(corpus.name, corpus.digest): corpus for corpora in by_phase for corpus in corpora}
    evaluated = Evaluated(spec, list(distinct.values()), tokenizer) if keys.decontaminate else None
    check_keys(spec, list(distinct.values()), evaluated)
    left_out = {name: _left_out(spec, corpus, tokenizer, evaluated) for name, corpus in distinct.items()}
    return [
        [
            dataclasses.replace(corpus, known_digest=corpus.digest, left_out=left_out[corpus.name, corpus.digest])
            for corpus in corpora
        ]
        for corpora in by_phase
    ]


def check_keys(spec: DataSpec, corpora: Sequence[Corpus], evaluated: Evaluated | None) -> None:
    if spec.keys.decontaminate and not evaluated:
        raise Refusal("decontaminate=true, but nothing is evaluated. Set grain_eval_files, eval_sets or eval_tasks.")
    if spec.keys.deduplicate == "near" and any(corpus.is_whole for corpus in corpora):
        raise Refusal("deduplicate=near would take conversations with one long prompt for copies. Use exact.")


def _left_out(
    spec: DataSpec, corpus: Corpus, tokenizer: Tokenizer | None, evaluated: Evaluated | None
) -> LeftOut | None:
    """Of the hosts and runs that share the folder, one makes the list and the others wait. Without locks, all do."""
    inputs = [_described(corpus, tokenizer), spec.keys.deduplicate, evaluated.digest if evaluated else None]
    path = spec.cache_root / "left_out" / f"v{_FORMAT}-{_digest_of(inputs)}.npz"
    found = _read(path)
    if found is None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(OSError):
                    stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), fallback_to_soft=False))
                found = _read(path) or _make_list(path, spec, corpus, tokenizer, evaluated)
        except OSError as error:
            raise Refusal(
                f"{path} cannot be written: {error.strerror}. Set token_cache_dir to another folder."
            ) from None

    files, keys, records = found["files"], found["keys"], int(found["records"])
    causes = [f"{key} leaves out {int(found[key]):,}" for key in ("deduplicate", "decontaminate") if key in found]
    console.say(
        f"data: of {records:,} records in {corpus.key}, {' and '.join(causes)}: {found['share']:.1%} of its text"
    )
    if records and len(keys) == records:
        raise Refusal(f"Every record of {corpus.key} has evaluation text in it. See which with `maxloom audit_data`.")
    if not len(keys):
        return None
    bounds = files.searchsorted(np.arange(len(corpus.files) + 1))
    by_file = {file.path: keys[bounds[index] : bounds[index + 1]] for index, file in enumerate(corpus.files)}
    return LeftOut(by_file, xxhash.xxh3_128_hexdigest(files.tobytes() + keys.tobytes()))


def _make_list(
    path: Path, spec: DataSpec, corpus: Corpus, tokenizer: Tokenizer | None, evaluated: Evaluated | None
) -> dict[str, np.ndarray]:
    console.say(f"data: reading {corpus.key} for the records to leave out")
    scan = Scan(corpus, tokenizer, spec.keys.deduplicate == "near", evaluated.overlap if evaluated else None)
    for _ in scan.entries():
        pass
    by_key = scan.findings().left_out(spec.keys.deduplicate, spec.keys.decontaminate)
    is_left_out = np.zeros(len(scan.keys), bool)
    found = {"records": np.array(len(scan.keys))}
    for key, chosen in by_key.items():
        found[key] = np.array(np.count_nonzero(chosen & ~is_left_out))
        is_left_out |= chosen
    sizes = np.array(scan.text_bytes)
    found["share"] = np.array(sizes[is_left_out].sum() / max(sizes.sum(), 1))
    found["files"] = np.array(scan.files, "<i8")[is_left_out]
    found["keys"] = np.array(scan.keys, "<i8")[is_left_out]
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **found)
    storage.write(epath.Path(path), content.getvalue())
    return found


def _read(path: Path) -> dict[str, np.ndarray] | None:
    """Returns a list, unless it is missing or fails the checksums of its archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            found = {name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()}
        if found.keys() > {"records", "share", "files", "keys"}:
            return found
    except FileNotFoundError:
        return None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, OSError, RuntimeError, ValueError):
        pass
    console.warn_once(f"{path} is damaged, and is made again.")
    return None


def _described(corpus: Corpus, tokenizer: Tokenizer | None) -> Mapping[str, object]:
    """Ids are compared as the text that they stand for."""
    if tokenizer and not corpus.is_text:
        return describe_corpus(corpus) | {"tokenizer": tokenizers.digest(tokenizer)}
    return describe_corpus(corpus)


def _digest_of(inputs: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True).encode())
