"""All that decides what a command reads, settled once from the keys and from what the run has stored."""

import dataclasses
import datetime
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from MaxText import storage
from MaxText.data.corpus.corpus import Corpus, chat_encoder_in
from MaxText.data.formats.dataset import Dataset
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.pyconfig.extensions import KeyView
from MaxText.pyconfig.sections.data import DataKeys, TokenizerKeys
from MaxText.pyconfig.sections.evaluation import EvaluationKeys
from MaxText.pyconfig.sections.fine_tuning import ChatKeys
from MaxText.pyconfig.usage import Condition, report_idle_keys
from MaxText.store.run_store import Record, RunStore
from MaxText.store.tokenizers import TokenizerChoice

DATASET = "dataset"  # Stands where a key would, for the data set of `api.train` or of a plug-in.

# Each key that names training data, and its dataset_type.
_SOURCE_TYPES = {
    "grain_train_files": "grain",
    "data_mixture": "grain",
    "load_lingua_state_path": "grain",
    "dataset_path": "tfds",
    "hf_path": "hf",
}


@dataclasses.dataclass(frozen=True)
class DataSpec:
    """The data of a run, or of one of its phases. Pretraining, SFT and DPO differ only in how a record is read."""

    keys: DataKeys
    text: TokenizerKeys
    chat: ChatKeys
    are_pairs: bool  # Whether the records are preference pairs.
    length: int
    vocab_size: int
    eval_interval: int
    eval_steps: int
    evaluation: EvaluationKeys
    given: frozenset[str]  # As in `Config`.
    tokenizer_choice: TokenizerChoice
    runs: str  # The folder of all runs.
    resumed: RunStore | None  # The run, if it has checkpoints.
    dataset: Dataset | None  # A Grain `MapDataset`, or any other sequence, that takes the place of training files.

    @classmethod
    def of(cls, config: Config, dataset: Dataset | None = None) -> "DataSpec":
        return cls(
            keys=config.data,
            text=config.tokenizer,
            chat=config.chat,
            are_pairs=config.preference.use_dpo,
            length=config.batch.max_target_length,
            vocab_size=config.model.vocab_size,
            eval_interval=config.run.eval_interval,
            eval_steps=config.run.eval_steps,
            evaluation=config.evaluation,
            given=config.given,
            tokenizer_choice=TokenizerChoice(config),
            runs=config.run.base_output_directory,
            resumed=RunStore.resumed(config.run),
            dataset=dataset,
        )

    @classmethod
    def of_phases(cls, configs: Sequence[Config]) -> list["DataSpec"]:
        """Returns the spec of each phase of a run that trains, with the user's data set if there is one."""
        dataset = _users_dataset(configs[0])
        return [cls.of(config, dataset) for config in configs]

    def with_keys(self, **keys: Any) -> "DataSpec":
        return dataclasses.replace(self, keys=self.keys.model_copy(update=keys))

    def report_idle_keys(self, verdicts: Mapping[Condition, object]) -> None:
        report_idle_keys([self.keys, self.text, self.chat], verdicts)

    @functools.cached_property
    def checkpoint(self) -> Mapping[str, Any]:
        """The metadata of the checkpoint that the run would resume. It is empty for a new run."""
        return self.resumed.newest_metadata() if self.resumed else {}

    @property
    def source(self) -> str:
        """The key that names the training data, or `DATASET`."""
        kind = self.keys.dataset_type
        possible = [key for key, own_kind in _SOURCE_TYPES.items() if kind in ("auto", own_kind)]
        naming = [key for key in possible if getattr(self.keys, key)]
        if self.dataset is not None:
            if kind not in ("auto", "grain"):
                raise Refusal(f"dataset and dataset_type={kind} both name training data. Keep one.")
            naming.append(DATASET)
        if len(naming) > 1:
            raise Refusal(f"{' and '.join(naming)} both name training data. Keep one.")
        if naming:
            return naming[0]
        if kind == "auto":
            raise Refusal(
                "No data is named. Set grain_train_files, hf_path or dataset_path, or dataset_type=synthetic."
            )
        raise Refusal(f"dataset_type={kind} names no data. Set {possible[0] if possible else 'another dataset_type'}.")

    @property
    def cache_root(self) -> Path:
        """The folder of the token caches. It is always local, since they are mapped into memory."""
        folder = self.keys.token_cache_dir
        if storage.is_remote(folder):
            raise Refusal(f"token_cache_dir={folder} cannot be mapped into memory. Name a local or mounted folder.")
        if not folder:
            parent = "~/.cache/maxloom" if storage.is_remote(self.runs) else self.runs
            folder = f"{parent}/token_cache"
        return Path(folder).expanduser().resolve()

    def eval_target_limit(self, rows: int) -> int:
        """Returns the most targets that an evaluation takes from one set, in batches of `rows`. 0: all."""
        limits = [self.keys.max_eval_tokens, self.eval_steps * rows * self.length]
        return min((limit for limit in limits if limit > 0), default=0)


def has_loss_evaluation(config: Config) -> bool:
    """Returns whether training evaluates `eval/avg_loss` on data of its own, or else should, as it has nothing else."""
    keys = config.evaluation
    has_other = keys.eval_sets or keys.eval_tasks or keys.eval_prompts
    return config.run.eval_interval > 0 and (config.data.names_eval_data or not has_other)


def _users_dataset(config: Config) -> Dataset | None:
    replacement = config.extensions.replacements.get("dataset")
    if replacement is None:
        return None
    made = replacement.make(KeyView(config.flat()))
    if made is None:
        raise Refusal(f"The dataset of {replacement.origin} is None. Return a Grain MapDataset, or a sequence.")
    return made


class _KeptCommit(Record):
    """The commit that these two keys named when the run began."""

    FILE = "hub_revision.json"
    IF_REMOVED = "set hf_revision to the commit that the run began with"

    commit: str
    hf_path: str
    hf_revision: str


class _FirstDay(Record):
    """The date that a run's chat template sees."""

    FILE = "template_date.json"
    IF_REMOVED = "the chat template sees today's date, which changes the run's tokens"

    date: datetime.date


def hub_revision(spec: DataSpec) -> str:
    """Returns the commit that the run has kept for these keys, or else `hf_revision`."""
    kept = spec.resumed.read(_KeptCommit) if spec.resumed else None
    if kept and (kept.hf_path, kept.hf_revision) == (spec.keys.hf_path, spec.keys.hf_revision):
        return kept.commit
    return spec.keys.hf_revision


def template_date(spec: DataSpec) -> datetime.date:
    """Returns the day on which the run began."""
    kept = spec.resumed.read(_FirstDay) if spec.resumed else None
    return kept.date if kept else datetime.date.today()


def keep_records(run: RunStore, keys: DataKeys, corpora: Sequence[Corpus]) -> None:
    """Writes both records. With a later commit or another date, a resumed run would read other tokens."""
    paths = [corpus.files[0].path for corpus in corpora if corpus.files[0].format == "hf"]
    if paths and (found := re.search(r"hf://datasets/[^@]+@([0-9a-f]{40})/", paths[0])):
        run.write(_KeptCommit(commit=found[1], hf_path=keys.hf_path, hf_revision=keys.hf_revision))
    chat = chat_encoder_in(corpora)
    if chat and chat.template.today:
        run.write(_FirstDay(date=chat.template.today))
