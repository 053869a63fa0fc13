"""Read all the data once: each source's size, epochs and duplicates, and its overlap with what is evaluated.

maxloom audit_data grain_train_files='corpus/*.jsonl' tokenizer_path=my.model grain_eval_files=test.jsonl
maxloom audit_data run_name=mine audit_output_file=audit.json

It takes the keys of `train`, or else those of a run.
In training, deduplicate and decontaminate leave out what it finds.
"""

from MaxText.pyconfig import Request
from MaxText.run.audit import audit_data

MAIN_KEYS = (
    "grain_train_files",
    "data_mixture",
    "tokenizer_path",
    "grain_eval_files",
    "eval_sets",
    "eval_tasks",
    "deduplicate",
    "decontaminate",
    "audit_output_file",
)


def run(request: Request) -> None:
    audit_data(request)
