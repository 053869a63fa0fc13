"""Build the token cache, on all cores. If it is interrupted, the same command goes on where it stopped.

maxloom pretokenize grain_train_files='corpus/*.jsonl.zst' tokenizer_path=my.model token_cache_dir=/data/cache

`train` with the same data, tokenizer and token_cache_dir then reads the cache.
"""

from MaxText import console
from MaxText.data.batch import BatchPlan
from MaxText.data.build.loaders import open_splits
from MaxText.data.build.spec import DataSpec, has_loss_evaluation
from MaxText.errors import Refusal
from MaxText.pyconfig import Request, phases
from MaxText.run.config import config_for_training

MAIN_KEYS = ("grain_train_files", "data_mixture", "tokenizer_path", "token_cache_dir", "grain_worker_count")


def run(request: Request) -> None:
    config = config_for_training(request, has_demo=False)
    keys = config.data
    if keys.token_cache is False:
        raise Refusal("token_cache=false, so training would not read the cache. Leave it unset.")
    has_evaluation = keys.grain_eval_files or keys.hf_eval_files or keys.hf_eval_split or keys.eval_holdout_fraction
    evaluated = bool(has_evaluation) or has_loss_evaluation(config)
    specs = DataSpec.of_phases([phase.config for phase in phases.listed(config)])
    any_batch = BatchPlan(1, 1, 1, config.batch.max_target_length)
    splits = open_splits(specs, [any_batch], evaluated)
    for training, evaluation in splits:
        training.indexed()
        if evaluation:
            evaluation.indexed()
    if all(corpus.has_token_files for training, _ in splits for corpus in training.corpora):
        console.say("The training files are tokens with an index already, and need no cache.")
    else:
        console.say(f"The token cache is ready in {specs[0].cache_root}")
