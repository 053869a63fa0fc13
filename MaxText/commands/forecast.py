"""Fit a scaling law to small runs, and forecast the size, the tokens, the loss and the command of a large one.

  maxloom forecast mine.yml run_name=ladder 'ladder_flops=[1e17,3e17,1e18,3e18]' target_flops=1e21
  maxloom forecast forecast_results_file=runs.csv target_parameters=7e9 target_tokens=1.4e11

A ladder takes the keys of train. With compile_topology, the forecast has the days too.
"""

from MaxText.experiments.forecast import forecast
from MaxText.pyconfig import Request
from MaxText.store.quiet import mute_echoes_of_failed_writes

MAIN_KEYS = (
    "run_name",
    "ladder_flops",
    "forecast_results_file",
    "target_flops",
    "target_parameters",
    "target_tokens",
    "compile_topology",
    "forecast_output_file",
    "report_path",
)


def run(request: Request) -> None:
    mute_echoes_of_failed_writes()
    forecast(request)
