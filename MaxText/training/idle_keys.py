"""Says which changed keys a training run has no use for. `model/idle_keys.py` does so for the architecture."""

from collections.abc import Iterable, Iterator

from MaxText import console, tokenizer
from MaxText.data.build.phases import Data
from MaxText.pyconfig import Config
from MaxText.training.job import Job

Reasons = Iterator[tuple[Iterable[str], str]]  # Some keys, and why they have no effect.


def announce(job: Job, data: Data) -> None:
    config = job.config
    changed = config.changed()
    for names, reason in _of_data(config, data):
        if idle := [name for name in names if name in changed]:
            console.warn_once(f"{', '.join(idle)} has no effect: {reason}.")


def _of_data(config: Config, data: Data) -> Reasons:
    if tokenizer.is_named(config.tokenizer) or data.tokenizer is None:
        yield ["max_corpus_chars"], "no tokenizer is trained"
    formats = {file.format for corpus in data.corpora for file in corpus.files}
    if formats and formats <= {"text", "tokens", "megatron", "litdata"}:
        yield ["train_data_columns"], "the training files have no columns"
    names_files = config.data.grain_eval_files or config.evaluation.eval_sets
    if (config.data.hf_path or config.data.dataset_path) and not config.data.grain_train_files and not names_files:
        yield ["grain_file_type"], "hf_path and dataset_path know their own formats"
