"""Compute a past step again, and list its documents by loss and the gradient norm of each layer.

maxloom replay run_name=mine replay_step=4321
maxloom replay run_name=mine replay_step=4321 replay_output_file=step.json

It starts from the checkpoint before that step, with the run's own keys, and changes nothing in the run.
If the same devices give another loss than the logged one, that is silent data corruption, and the exit code is 1.
"""

from MaxText.pyconfig import Request
from MaxText.run.replay import replay

MAIN_KEYS = ("run_name", "base_output_directory", "replay_step", "replay_output_file", "plugins")


def run(request: Request) -> None:
    replay(request)
