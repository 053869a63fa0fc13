"""Text, tokenizers and the order of the data."""

import os
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from MaxText.errors import Refusal
from MaxText.pyconfig.section import (
    AutoBool,
    Count,
    CountOrUnset,
    NonNegative,
    Positive,
    PositiveOrUnset,
    Rate,
    Section,
    Share,
)
from MaxText.pyconfig.sections.run import EVALUATING
from MaxText.pyconfig.traits import FREE_ON_RESUME, Trait, Without


class TokenizerKeys(Section):
    """How text becomes token ids."""

    traits = {Trait.DATA_ORDER}

    tokenizer_path: str
    tokenizer_type: Literal["auto", "bytes", "sentencepiece", "huggingface", "tiktoken", "super"]
    add_bos: bool
    add_eos: bool
    lowercase: bool
    special_markers: tuple[str, ...]
    tokenizer_dropout: Rate
    superset_tokenizers: tuple[str, ...]
    suitable_tokenizer_probability: Share
    max_corpus_chars: Annotated[Positive, FREE_ON_RESUME]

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


class DataKeys(Section):
    """Which data is read, and how it is shuffled, mixed and packed."""

    traits = {Trait.DATA_ORDER}

    dataset_type: Annotated[Literal["auto", "synthetic", "grain", "tfds", "hf"], Trait.NAMES_DATA]
    grain_train_files: Annotated[str, Trait.NAMES_DATA]
    grain_eval_files: Annotated[str, FREE_ON_RESUME, EVALUATING]
    grain_file_type: str  # Plug-ins add formats, so the loader checks it.
    token_file_dtype: Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"]
    token_file_separator: CountOrUnset | Literal["auto"]
    csv_header_line: Count
    csv_quoting: AutoBool
    text_encoding: str
    grain_worker_count: Annotated[Count, FREE_ON_RESUME]
    train_data_columns: tuple[str, ...]
    eval_data_columns: Annotated[tuple[str, ...], FREE_ON_RESUME, EVALUATING]
    tokenize_train_data: bool
    tokenize_eval_data: Annotated[bool, FREE_ON_RESUME, EVALUATING]
    dataset_path: Annotated[str, Trait.NAMES_DATA]
    dataset_name: str
    train_split: str
    eval_dataset_name: Annotated[str, FREE_ON_RESUME, EVALUATING]
    eval_split: Annotated[str, FREE_ON_RESUME, EVALUATING]
    hf_path: Annotated[str, Trait.NAMES_DATA]
    hf_name: str
    hf_revision: str
    hf_data_dir: str
    hf_train_files: str
    hf_eval_split: Annotated[str, FREE_ON_RESUME, EVALUATING]
    hf_eval_files: Annotated[str, FREE_ON_RESUME, EVALUATING]
    hf_access_token: Annotated[str, FREE_ON_RESUME]
    enable_data_shuffling: bool
    data_shuffle_seed: Count
    shuffle_buffer_size: Positive
    packing: bool
    mask_across_documents: bool
    use_truncation: bool
    num_epoch: Annotated[Count, FREE_ON_RESUME]
    max_eval_tokens: Annotated[Count, FREE_ON_RESUME, EVALUATING]
    eval_holdout_fraction: Rate
    token_cache: Annotated[AutoBool, FREE_ON_RESUME]
    token_cache_dir: Annotated[str, FREE_ON_RESUME]
    rebuild_token_cache: Annotated[bool, FREE_ON_RESUME]
    data_mixture: Annotated[tuple[MixtureEntry, ...], Trait.NAMES_DATA]
    data_mixture_unit: Literal["document", "token"]
    # A branch may have other rules than the run that it starts from. The sources' digests then decide their places.
    data_rules: Annotated[int, Field(ge=1, le=2), Without(Trait.DATA_ORDER), Trait.GUARDED]
    data_streams: Count
    expansion_factor_real_data: Annotated[PositiveOrUnset, FREE_ON_RESUME]
    load_lingua_state_path: Annotated[str, Trait.NAMES_DATA]
    lingua_data_root: Annotated[str, FREE_ON_RESUME]

    secrets = ("hf_access_token",)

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
    """What `inspect_data` writes."""

    batches_file: str
