"""Write the mean of several checkpoints' weights as the parameters of a new run.

maxloom average run_name=mean 'average_checkpoints=[runs/demo/checkpoints/800,runs/demo/checkpoints/900]'

They are added in float32, a tensor at a time. Hugging Face folders and adapters may be among them.
The new run opens in eval, decode and export as any other.
"""

from MaxText.export.average import average
from MaxText.pyconfig import Request
from MaxText.store.quiet import mute_echoes_of_failed_writes

MAIN_KEYS = ("average_checkpoints", "run_name", "base_output_directory", "use_ema", "weight_dtype")


def run(request: Request) -> None:
    mute_echoes_of_failed_writes()
    average(request)
