"""From keys to devices, and from a job to its compiled step."""

from typing import Any

from MaxText.parallel import runtime
from MaxText.pyconfig import Config
from MaxText.run.assemble import Job


def start_for_training(config: Config) -> tuple[Config, list[Any]]:
    """Joins the other processes. Returns the keys as settled for this hardware, and the devices of all hosts."""
    return config, runtime.start(config.runtime)


def compiled_step(job: Job) -> Any:
    return job.lower().compile()
