"""What the data needs to know of a run that has begun."""

from typing import Any

from MaxText import storage
from MaxText.pyconfig import Config
from MaxText.store.run_store import RunStore


def newest_checkpoint(config: Config) -> dict[str, Any]:
    """Returns the metadata of the checkpoint that the run would resume. It is empty for a new run."""
    if not config.run.run_name:
        return {}
    run = RunStore.named(config.run)
    return run.metadata_at(str(run.path))


def branching_step(config: Config) -> int:
    """Returns the first step of a run that branches from another by `load_full_state_path`, or else 0."""
    path = config.checkpoint.load_full_state_path
    if not path:
        return 0
    folder = storage.locate(path)
    run = RunStore.holding(path)
    is_whole_run = run and folder in (run.path, run.checkpoints)
    checkpoints = storage.children(run.checkpoints) if run and is_whole_run else [folder, folder.parent]
    return max((int(each.name) + 1 for each in checkpoints if each.name.isdecimal()), default=0)
