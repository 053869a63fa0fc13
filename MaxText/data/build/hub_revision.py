"""Keeps a run on the commit of a hub data set that it began with. Any later commit would give other addresses."""

import re
from collections.abc import Sequence

from MaxText.data.corpus.corpus import Corpus
from MaxText.pyconfig import Config
from MaxText.store import trees
from MaxText.store.records import Record
from MaxText.store.run_store import RunStore


class _KeptCommit(Record):
    """The commit that these two keys named when the run began."""

    FILE = "hub_revision.json"
    IF_REMOVED = "set hf_revision to the commit that the run began with"

    commit: str
    hf_path: str
    hf_revision: str


def to_read(config: Config) -> str:
    """Returns the commit that the run has kept for these keys, or else `hf_revision`."""
    keys = config.data
    folder = RunStore.named(config.run) if config.run.run_name else None
    kept = _KeptCommit.read(folder.path) if folder and trees.has_steps(folder.checkpoints) else None
    if kept and (kept.hf_path, kept.hf_revision) == (keys.hf_path, keys.hf_revision):
        return kept.commit
    return keys.hf_revision


def keep(folder: RunStore, config: Config, corpora: Sequence[Corpus]) -> None:
    paths = [corpus.files[0].path for corpus in corpora if corpus.files[0].format == "hf"]
    if paths and (found := re.search(r"hf://datasets/[^@]+@([0-9a-f]{40})/", paths[0])):
        _KeptCommit(commit=found[1], hf_path=config.data.hf_path, hf_revision=config.data.hf_revision).write(
            folder.path
        )
