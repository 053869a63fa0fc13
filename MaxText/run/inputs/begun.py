"""What the data needs to know of a run that has begun."""

from typing import Any

from MaxText.pyconfig import Config
from MaxText.run.folder import RunFolder


def newest_checkpoint(config: Config) -> dict[str, Any]:
    """Returns the metadata of the checkpoint that the run would resume. It is empty for a new run."""
    if not config.run.run_name:
        return {}
    run = RunFolder.named(config.run)
    return run.metadata_at(str(run.path))
