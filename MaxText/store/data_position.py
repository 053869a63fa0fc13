"""Where in its data a model stopped training, for a run that goes on from its grown weights."""

from typing import Any

from MaxText.store import trees
from MaxText.store.checkpoints import data_states_of
from MaxText.store.source import ModelSource

_ENTRY = "data_position"  # In a checkpoint's metadata.


def to_pass_on(source: ModelSource) -> dict[str, Any]:
    """Returns the metadata with which weights that are made from these keep their position, if they have one."""
    metadata = source.metadata
    if "keys" not in metadata:
        return {_ENTRY: metadata[_ENTRY]} if _ENTRY in metadata else {}
    states = data_states_of(trees.find_items(source.path).parent)
    return {_ENTRY: {"states": states} | {name: metadata[name] for name in ("keys", "identity", "global_batch")}}


def passed_on_by(source: ModelSource) -> dict[str, Any] | None:
    """Returns each host's `states`, with the `keys`, `identity` and `global_batch` of the run that saved them."""
    return source.metadata.get(_ENTRY)
