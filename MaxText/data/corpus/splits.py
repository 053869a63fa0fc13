"""Takes one split from a folder that holds several, such as train and validation."""

import dataclasses
import os
import re
from collections.abc import Sequence

from MaxText import console
from MaxText.data.formats import tfds
from MaxText.data.formats.files import File, Listing, named
from MaxText.errors import Refusal

ALL = "all"
_SPLITS = {  # By the words that name them.
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_MORE_SPLITS = _SPLITS | dict.fromkeys(["heldout", "holdout", "evaluation"], "validation")
_FILLERS = {"data", "dataset", "set", "split", "shard", "part", "chunk", "of", "file", "tokens", "ids", "text"}
_EVERYDAY_WORDS = ("test", "testing", "dev", "evaluation", "valid")  # In the title of a text, these mean nothing.
_PROSE = re.compile(r"[^.]*|.*\.(txt|text|raw|tokens)(\.\w+)?", re.I)
_DATASET_DICT = "dataset_dict.json"  # `save_to_disk` puts each split into a folder beside it.
_UNCLEAR = "?"  # Stands for the split of a file whose name may be that of held-out data, or may not.


@dataclasses.dataclass(frozen=True)
class WantedSplit:
    """The value of `train_split` or `eval_split`."""

    name: str = ALL
    key: str = "train_split"
    is_default: bool = True
    rules: int = 2  # The run's `data_rules`.

    @property
    def names(self) -> list[str]:
        return [_SPLITS.get(name.strip().lower(), name.strip()) for name in self.name.split("+")]


def choose(files: Sequence[File], listing: Listing, wanted: WantedSplit, pattern: str) -> list[File]:
    """Returns the files of the wanted split, or all if they are not divided into splits."""
    if wanted.name == ALL or not files:
        return list(files)
    if "[" in wanted.name:
        raise Refusal(f"{wanted.key}={wanted.name} is a slice, which only dataset_path takes. Name a whole split.")
    root = os.path.commonprefix([file.path for file in files]).rfind("/") + 1
    stated = [_stated_split(file, listing) for file in files]
    splits = [own or _split_in_path(file.path[root:], wanted) for file, own in zip(files, stated, strict=True)]
    present = sorted(set(filter(None, splits)))
    is_training = wanted.key == "train_split"

    is_plainly_divided = len(present) > 1 and (
        any(stated) or ("train" in present and 2 * splits.count(None) <= len(files))
    )
    if wanted.is_default and not is_plainly_divided:
        if wanted.rules == 1:
            return list(files)
        splits = _held_out_by_name(files, root)
        if len(set(splits)) == 1:
            return list(files)
        if unclear := [file for file, split in zip(files, splits, strict=True) if split == _UNCLEAR]:
            raise Refusal(
                f"{pattern} has files whose names may or may not mean held-out data: {named(unclear, root)}.\n"
                f"Set {wanted.key}={wanted.name} to go by those names, or {wanted.key}={ALL} to read every file."
            )
        present = sorted(set(filter(None, splits)))
    if wanted.rules > 1 and present and None in splits:
        present = sorted({*present, "train"})
    if missing := [name for name in wanted.names if name not in present]:
        if len(present) < 2:
            if wanted.names != ["train" if is_training else "validation"]:
                console.warn_once(f"{wanted.key} has no effect on {pattern}, which is not divided into splits.")
            return list(files)
        raise Refusal(
            f"{pattern} has no split {missing[0]}. Its splits: {', '.join(present)}.\n"
            f"Set {wanted.key} to one of them, or to {ALL}."
        )

    # What belongs to no split is more training data.
    takes_unnamed = "train" in wanted.names and (is_training or wanted.rules > 1)
    kept = [*wanted.names, None] if takes_unnamed else wanted.names
    if others := [file for file, split in zip(files, splits, strict=True) if split not in kept]:
        console.say_once(
            f"data: {pattern} has the splits {', '.join(present)}. {wanted.key}={wanted.name} leaves out "
            f"{named(others, root)}; {wanted.key}={ALL} reads them too."
        )
    return [file for file, split in zip(files, splits, strict=True) if split in kept]


def _stated_split(file: File, listing: Listing) -> str | None:
    """Returns the split that TFDS or `datasets` has put the file into, whatever that is called."""
    parent, folder = os.path.split(os.path.dirname(file.path))
    name = folder if os.path.join(parent, _DATASET_DICT) in listing else tfds.split_of(file)
    return _SPLITS.get(name, name) if name else None


def _split_in_path(path: str, wanted: WantedSplit) -> str | None:
    """A folder that is named as a split comes first. Then the last such word counts, as in test_corpus_train.bin."""
    for name in wanted.names:
        if name not in _SPLITS and re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", path):
            return name
    known = _SPLITS if wanted.rules == 1 else _MORE_SPLITS
    folders = path.lower().split("/")[:-1]
    return next((known[word] for word in [*folders, *reversed(_words(path))] if word in known), None)


def _held_out_by_name(files: Sequence[File], root: int) -> list[str | None]:
    """Returns the split of each file that is held out, where the others are not named as a training split.

    Code, books and topics have such words in their names for other reasons, so a name must be plain to count.
    """
    if 2 * sum(file.format == "text" and not _PROSE.fullmatch(file.name) for file in files) >= len(files):
        return [None] * len(files)  # A folder of code.
    titles = [[_title(name) for name in file.path[root:].split("/")] for file in files]
    every_title = {tuple(title) for own in titles for title in own}

    def split_of(title: list[str], is_text: bool) -> str | None:
        words = [word for word in title if word in _MORE_SPLITS]
        if not words or _MORE_SPLITS[words[-1]] == "train":
            return None
        rest = tuple(word for word in title if word != words[-1])
        if not rest or rest in every_title or (title[-1] == words[-1] and not is_text):
            return _MORE_SPLITS[words[-1]]
        return None if is_text and words[-1] in _EVERYDAY_WORDS else _UNCLEAR

    return [
        next(filter(None, (split_of(title, file.format == "text") for title in own)), None)
        for file, own in zip(files, titles, strict=True)
    ]


def _title(name: str) -> list[str]:
    """Returns the words of a name that say something, without its extensions: `c4-val.00-of-08.json.gz` is c, val."""
    stem = re.sub(
        r"\.(?!(?:val|dev|test|eval|valid|validation|train)\b)[a-z]\w*(-\d+-of-\d+)?(?=\.|$)", "", name.lower()
    )
    return [word for word in _words(re.sub(r"held[-_ ]out", "heldout", stem)) if word not in _FILLERS]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", text.lower())
