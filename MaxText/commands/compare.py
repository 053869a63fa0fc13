"""Say whether one run, or one folder of seeds, is better than another by more than noise.

  maxloom compare 'compare_runs=[ideas/base,ideas/opt_type=muon]' compare_output_file=verdict.json

The runs are scored as they were in training, unless eval_sets or grain_eval_files names other data.
"""

from MaxText.experiments.compare import compare
from MaxText.pyconfig import Request

MAIN_KEYS = ("compare_runs", "compare_output_file", "base_output_directory", "eval_sets", "grain_eval_files")


def run(request: Request) -> None:
    compare(request)
