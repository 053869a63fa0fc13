"""Keeps a run on the commit of a hub data set that it began with. Any later commit would give other addresses."""

import json
import re
from collections.abc import Sequence

from MaxText import storage
from MaxText.checkpoint import trees
from MaxText.data.corpus.corpus import Corpus
from MaxText.pyconfig import Config
from MaxText.run.folder import RunFolder

_FILE = "hub_revision.json"
_FORMAT = 1


def to_read(config: Config) -> str:
    """Returns the commit that the run has kept for these keys, or else `hf_revision`."""
    keys = config.data
    folder = RunFolder.named(config.run) if config.run.run_name else None
    if folder and (content := storage.read(folder.path / _FILE)) and trees.has_steps(folder.checkpoints):
        kept = json.loads(content)
        if (kept["hf_path"], kept["hf_revision"]) == (keys.hf_path, keys.hf_revision):
            return kept["commit"]
    return keys.hf_revision


def keep(folder: RunFolder, config: Config, corpora: Sequence[Corpus]) -> None:
    paths = [corpus.files[0].path for corpus in corpora if corpus.files[0].format == "hf"]
    if paths and (found := re.search(r"hf://datasets/[^@]+@([0-9a-f]{40})/", paths[0])):
        asked = {"hf_path": config.data.hf_path, "hf_revision": config.data.hf_revision}
        storage.write(folder.path / _FILE, json.dumps({"format": _FORMAT, "commit": found[1]} | asked).encode())
