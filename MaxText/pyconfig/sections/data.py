"""Text, tokenizers and the order of the data."""

import os
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from MaxText.errors import Refusal
from MaxText.pyconfig.section import (
    FREE_ON_RESUME,
    AutoBool,
    Count,
    CountOrUnset,
    NonNegative,
    Positive,
    PositiveOrUnset,
    Rate,
    Section,
    Share,
    Trait,
    Without,
)
from MaxText.pyconfig.sections.preference import WITHOUT_DPO
from MaxText.pyconfig.sections.run import EVALUATING
from MaxText.pyconfig.usage import Condition, only_with

# `data/build` decides these, once it has found the data.
REAL_DATA = Condition("on synthetic data")
FROM_FILES = Condition("under this dataset_type")
FROM_TFDS = Condition("unless dataset_path names the data")
FROM_HF = Condition("unless hf_path names the data")
FROM_MIXTURE = Condition("unless data_mixture names the data")
FROM_LINGUA = Condition("unless load_lingua_state_path names the data")
TRAIN_SPLITS = Condition("on data that has no splits")
EVAL_SPLITS = Condition("without dataset_path or grain_eval_files")
NAMED_FILES = Condition("on hf_path and dataset_path, which know their own formats")
COLUMNS = Condition("on files that have no columns")
CSV_FILES = Condition("without a CSV file")
FLAT_TOKEN_FILES = Condition("without a flat file of token ids")
UNTYPED_IDS = Condition("without a flat file of token ids, or an MDS file")
TEXT = Condition("on training data that is token ids already")
NEW_TOKENIZER = Condition("when no tokenizer is trained")
SOURCE_TOKENIZERS = Condition("unless a source in data_mixture names a tokenizer")
STREAMED = Condition("on tokens with an index, which are shuffled as a whole")
CACHED = Condition("on streamed data; token_cache=true builds a cache")

_WITHOUT_SFT = Condition(
    "with use_sft=true, where each conversation stands alone", lambda keys: not keys["use_sft"], "Leave it out."
)

_EVAL_DATA_IS_READ = Condition(
    "without eval_interval", lambda keys: keys["eval_interval"] > 0 or keys["eval_tasks"] or keys["decontaminate"]
)
_WITHOUT_LINGUA = Condition(
    "on a lingua run's data, which is read as lingua did",
    lambda keys: not keys["load_lingua_state_path"],
    "Leave it out.",
)


class TokenizerKeys(Section):
    """How text becomes token ids."""

    traits = {Trait.DATA_ORDER}

    tokenizer_path: str
    tokenizer_type: Literal["auto", "bytes", "sentencepiece", "huggingface", "tiktoken", "super"]
    add_bos: bool
    add_eos: bool
    lowercase: Annotated[bool, TEXT]
    special_markers: Annotated[tuple[str, ...], TEXT]
    tokenizer_dropout: Annotated[Rate, TEXT, _WITHOUT_SFT, WITHOUT_DPO]
    superset_tokenizers: tuple[str, ...]
    suitable_tokenizer_probability: Annotated[Share, SOURCE_TOKENIZERS]
    max_corpus_chars: Annotated[Positive, FREE_ON_RESUME, NEW_TOKENIZER]

    def check(self) -> None:
        for entry in self.special_markers:
            if not all(entry.rpartition("=")):
                raise Refusal(f"special_markers has {entry!r}. Write each as TEXT=TOKEN, such as '<|BOC|>=[BOC]'.")


def _joined_paths(value: Any) -> Any:
    paths = value if isinstance(value, list | tuple) else [value]
    return ",".join(map(os.fspath, paths)) if all(isinstance(path, str | os.PathLike) for path in paths) else value


Paths = Annotated[str, BeforeValidator(_joined_paths)]  # Globs or folders: a list, or a text with commas.


class MixtureEntry(BaseModel):
    """One source of `data_mixture`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True)

    name: Annotated[str, Field(min_length=1)]
    files: Paths
    weight: NonNegative = 1.0
    tokenizer: str = ""
    fim_rate: Share | None = Field(None, exclude_if=lambda rate: rate is None)  # None: that of the key.


class DataKeys(Section):
    """Which data is read, and how it is shuffled, mixed and packed."""

    traits = {Trait.DATA_ORDER}
    conditions = (REAL_DATA,)

    dataset_type: Annotated[Literal["auto", "synthetic", "grain", "tfds", "hf"], Trait.NAMES_DATA, Without(REAL_DATA)]
    grain_train_files: Annotated[str, Trait.NAMES_DATA, FROM_FILES]
    grain_eval_files: Annotated[str, FREE_ON_RESUME, _EVAL_DATA_IS_READ]
    grain_file_type: Annotated[str, NAMED_FILES]  # Plug-ins add formats, so the loader checks it.
    token_file_dtype: Annotated[Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"], UNTYPED_IDS]
    token_file_separator: Annotated[CountOrUnset | Literal["auto"], FLAT_TOKEN_FILES]
    csv_header_line: Annotated[Count, CSV_FILES]
    csv_quoting: Annotated[AutoBool, CSV_FILES]
    text_encoding: str
    grain_worker_count: Annotated[Count, FREE_ON_RESUME]
    train_data_columns: Annotated[tuple[str, ...], COLUMNS]
    eval_data_columns: Annotated[tuple[str, ...], FREE_ON_RESUME, _EVAL_DATA_IS_READ]
    tokenize_train_data: Annotated[bool, WITHOUT_DPO]
    tokenize_eval_data: Annotated[bool, FREE_ON_RESUME, _EVAL_DATA_IS_READ, WITHOUT_DPO]
    dataset_path: Annotated[str, Trait.NAMES_DATA, FROM_TFDS]
    dataset_name: Annotated[str, FROM_TFDS]
    train_split: Annotated[str, TRAIN_SPLITS]
    eval_dataset_name: Annotated[str, FREE_ON_RESUME, EVALUATING, FROM_TFDS]
    eval_split: Annotated[str, FREE_ON_RESUME, EVALUATING, EVAL_SPLITS]
    hf_path: Annotated[str, Trait.NAMES_DATA, FROM_HF]
    hf_name: Annotated[str, FROM_HF]
    hf_revision: Annotated[str, FROM_HF]
    hf_data_dir: Annotated[str, FROM_HF]
    hf_train_files: Annotated[str, FROM_HF]
    hf_eval_split: Annotated[str, FREE_ON_RESUME, _EVAL_DATA_IS_READ, FROM_HF]
    hf_eval_files: Annotated[str, FREE_ON_RESUME, _EVAL_DATA_IS_READ, FROM_HF]
    hf_access_token: Annotated[str, FREE_ON_RESUME]
    enable_data_shuffling: bool
    data_shuffle_seed: Annotated[Count, Without(REAL_DATA)]
    shuffle_buffer_size: Annotated[Positive, STREAMED]
    packing: bool
    mask_across_documents: Annotated[bool, _WITHOUT_SFT]
    use_truncation: bool
    num_epoch: Annotated[Count, FREE_ON_RESUME]
    max_eval_tokens: Annotated[Count, FREE_ON_RESUME, EVALUATING, WITHOUT_DPO]
    eval_holdout_fraction: Rate
    eval_holdout_seed: Annotated[CountOrUnset, only_with("eval_holdout_fraction")]
    fim_rate: Annotated[Share, TEXT, _WITHOUT_SFT, WITHOUT_DPO, _WITHOUT_LINGUA]
    deduplicate: Annotated[Literal["none", "exact", "near"], _WITHOUT_LINGUA]
    decontaminate: Annotated[bool, _WITHOUT_LINGUA]
    token_cache: Annotated[AutoBool, FREE_ON_RESUME]
    token_cache_dir: Annotated[str, FREE_ON_RESUME]
    rebuild_token_cache: Annotated[bool, FREE_ON_RESUME, CACHED]
    data_mixture: Annotated[tuple[MixtureEntry, ...], Trait.NAMES_DATA, FROM_FILES]
    data_mixture_unit: Annotated[Literal["document", "token"], Without(REAL_DATA), FROM_MIXTURE]
    # A branch may have other rules than the run that it starts from. The sources' digests then decide their places.
    data_rules: Annotated[int, Field(ge=1, le=2), Without(Trait.DATA_ORDER), Trait.GUARDED, Without(REAL_DATA)]
    data_streams: Annotated[Count, STREAMED]
    expansion_factor_real_data: Annotated[PositiveOrUnset, FREE_ON_RESUME]
    load_lingua_state_path: Annotated[str, Trait.NAMES_DATA, FROM_LINGUA, _WITHOUT_SFT, WITHOUT_DPO]
    lingua_data_root: Annotated[str, FREE_ON_RESUME, FROM_LINGUA]

    secrets = ("hf_access_token",)

    @property
    def holdout_seed(self) -> int:
        return self.data_shuffle_seed if self.eval_holdout_seed == -1 else self.eval_holdout_seed

    @property
    def names_eval_data(self) -> bool:
        """Whether the keys name data for `eval/avg_loss`. A TFDS data set has its own by default."""
        naming = (self.grain_eval_files, self.hf_eval_files, self.hf_eval_split, self.eval_holdout_fraction)
        return any(naming) or bool(self.dataset_path) or self.dataset_type == "synthetic"

    def check(self) -> None:
        try:
            "".encode(self.text_encoding or "utf-8")
        except (LookupError, ValueError):
            raise Refusal(
                f"text_encoding={self.text_encoding} is not known. Use Python's name for it, such as cp1251 or gbk."
            ) from None
        names = [entry.name for entry in self.data_mixture]
        if len(set(names)) < len(names):
            raise Refusal(f"data_mixture has the names {', '.join(names)}. Give each source its own.")
        if names and not any(entry.weight for entry in self.data_mixture):
            raise Refusal("Every weight in data_mixture is 0. Make one positive.")


class InspectKeys(Section):
    """What `inspect_data`, `audit_data` and `replay` look at, and write."""

    batches_file: str
    audit_output_file: str
    replay_step: CountOrUnset
    replay_output_file: str
