"""Show what the model would be fed: decoded sequences, packing, the sources' shares and the loader's speed.

maxloom inspect_data grain_train_files='corpus/*.jsonl' tokenizer_path=my.model
maxloom inspect_data grain_train_files=corpus.csv num_epoch=1 batches_file=rows.jsonl
maxloom inspect_data run_name=mine

It takes the keys of `train`, or else those of a run.
With batches_file, each sequence until `steps` or the data's end is a line of JSON.
"""

from MaxText.pyconfig import Request
from MaxText.run import inspection
from MaxText.run.config import config_for_training

MAIN_KEYS = (
    "grain_train_files",
    "data_mixture",
    "tokenizer_path",
    "max_target_length",
    "packing",
    "phases",
    "batches_file",
)


def run(request: Request) -> None:
    inspection.inspect(config_for_training(inspection.with_keys_of_run(request)))
