"""Takes one split from a folder that holds several, such as train and validation."""

import dataclasses
import os
import re
from collections.abc import Sequence

from MaxText import console
from MaxText.data.corpus.files import File, Listing, named
from MaxText.data.formats import tfds
from MaxText.errors import Refusal

ALL = "all"
_SPLITS = {  # By the words that name them.
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_DATASET_DICT = "dataset_dict.json"  # `save_to_disk` puts each split into a folder beside it.


@dataclasses.dataclass(frozen=True)
class WantedSplit:
    """The value of `train_split` or `eval_split`."""

    name: str = ALL
    key: str = "train_split"
    is_default: bool = True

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

    if wanted.is_default and not (len(present) > 1 and any(stated)):
        has_few_splits = 2 * splits.count(None) > len(files)
        if "train" not in present or len(present) < 2 or has_few_splits:
            if is_training:
                _warn_of_held_out(files, splits, pattern)
            return list(files)
    if missing := [name for name in wanted.names if name not in present]:
        if len(present) < 2:
            console.warn_once(f"{wanted.key} has no effect on {pattern}, which is not divided into splits.")
            return list(files)
        raise Refusal(
            f"{pattern} has no split {missing[0]}. Its splits: {', '.join(present)}.\n"
            f"Set {wanted.key} to one of them, or to {ALL}."
        )

    # What belongs to no split is more training data.
    kept = [*wanted.names, None] if is_training and "train" in wanted.names else wanted.names
    if others := [file for file, split in zip(files, splits, strict=True) if split not in kept]:
        console.say(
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
    folders = path.lower().split("/")[:-1]
    words = re.findall(r"[^\W\d_]+", path.lower())
    return next((_SPLITS[word] for word in [*folders, *reversed(words)] if word in _SPLITS), None)


def _warn_of_held_out(files: Sequence[File], splits: Sequence[str | None], pattern: str) -> None:
    """Code and prose have such words in their names for other reasons, so they count only beside a training split."""
    held_out = [file for file, split in zip(files, splits, strict=True) if split not in (None, "train")]
    is_text = all(file.format == "text" for file in held_out)
    if held_out and len(set(splits)) > 1 and ("train" in splits or not is_text):
        console.warn_once(
            f"All of {pattern} is trained on, though some names suggest held-out data: {named(held_out)}. "
            f"Narrow the glob, or set train_split={ALL} if that is meant."
        )
