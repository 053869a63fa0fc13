"""Train a grid or a list of variants, times seeds, or search for a data mixture. The same command resumes it.

  maxloom sweep run_name=rates 'sweep={learning_rate: [1e-3, 3e-3, 1e-2]}' sweep_seeds=2
  maxloom sweep run_name=ideas 'sweep=[{}, {opt_type: muon}, {use_qk_norm: true}]'
  maxloom sweep mine.yml run_name=mix sweep_mixtures=12 target_tokens=1e9

It takes the keys of train, and writes results.csv and report.html into the folder run_name.
"""

from MaxText.experiments.sweep import sweep
from MaxText.pyconfig import Request
from MaxText.store.quiet import mute_echoes_of_failed_writes

MAIN_KEYS = ("run_name", "sweep", "sweep_seeds", "sweep_mixtures", "target_tokens", "mixture_max_epochs", "sweep_trial")


def run(request: Request) -> None:
    mute_echoes_of_failed_writes()
    sweep(request)
