"""Text, tokenizers and the order of the data."""

import os
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from MaxText.errors import Refusal
from MaxText.pyconfig.section import (
    AutoBool,
    Count,
    NonNegative,
    Positive,
    PositiveOrUnset,
    Rate,
    Section,
    Share,
)


class TokenizerKeys(Section):
    tokenizer_path: str
    tokenizer_type: Literal["auto", "bytes", "sentencepiece", "huggingface", "tiktoken", "super"]
    add_bos: bool
    add_eos: bool
    lowercase: bool
    special_markers: tuple[str, ...]
    tokenizer_dropout: Rate
    superset_tokenizers: tuple[str, ...]
    suitable_tokenizer_probability: Share
    max_corpus_chars: Positive

    def check(self) -> None:
        for entry in self.special_markers:
            if not all(entry.rpartition("=")):
                raise Refusal(f"special_markers has {entry!r}. Write each as TEXT=TOKEN, such as '<|BOC|>=[BOC]'.")


def _joined_paths(value: Any) -> Any:
    paths = value if isinstance(value, list | tuple) else [value]
    return ",".join(map(os.fspath, paths)) if all(isinstance(path, str | os.PathLike) for path in paths) else value


class MixtureEntry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True)

    name: Annotated[str, Field(min_length=1)]
    files: Annotated[str, BeforeValidator(_joined_paths)]
    weight: NonNegative = 1.0
    tokenizer: str = ""


class DataKeys(Section):
    dataset_type: Literal["auto", "synthetic", "grain", "tfds", "hf"]
    grain_train_files: str
    grain_eval_files: str
    grain_file_type: Literal[
        "auto", "text", "jsonl", "csv", "parquet", "arrayrecord", "tfrecord", "megatron", "litdata"
    ]
    grain_worker_count: Count
    train_data_columns: tuple[str, ...]
    eval_data_columns: tuple[str, ...]
    tokenize_train_data: bool
    tokenize_eval_data: bool
    dataset_path: str
    dataset_name: str
    eval_dataset_name: str
    eval_split: str
    hf_path: str
    hf_data_dir: str
    hf_train_files: str
    hf_eval_split: str
    hf_eval_files: str
    hf_access_token: str
    enable_data_shuffling: bool
    data_shuffle_seed: Count
    shuffle_buffer_size: Positive
    packing: bool
    mask_across_documents: bool
    use_truncation: bool
    num_epoch: Count
    max_eval_tokens: Count
    eval_holdout_fraction: Rate
    token_cache: AutoBool
    token_cache_dir: str
    rebuild_token_cache: bool
    data_mixture: tuple[MixtureEntry, ...]
    data_mixture_unit: Literal["document", "token"]
    data_streams: Count
    expansion_factor_real_data: PositiveOrUnset
    load_lingua_state_path: str
    lingua_data_root: str

    secrets = ("hf_access_token",)

    def check(self) -> None:
        names = [entry.name for entry in self.data_mixture]
        if len(set(names)) < len(names):
            raise Refusal(f"data_mixture has the names {', '.join(names)}. Give each source its own.")
        if names and not any(entry.weight for entry in self.data_mixture):
            raise Refusal("Every weight in data_mixture is 0. Make one positive.")


class InspectKeys(Section):
    batches_file: str
