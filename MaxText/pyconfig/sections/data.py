"""Text, tokenizers and the order of the data."""

from typing import Any, Literal

from MaxText.pyconfig.section import (
    AutoBool,
    Count,
    Positive,
    PositiveOrUnset,
    Rate,
    Section,
    Share,
    unbuilt,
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

    refused = unbuilt("lowercase special_markers tokenizer_dropout superset_tokenizers suitable_tokenizer_probability")


class DataKeys(Section):
    dataset_type: Literal["auto", "synthetic", "grain", "tfds", "hf"]
    grain_train_files: str
    grain_eval_files: str
    grain_file_type: Literal["auto", "text", "jsonl"]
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
    data_mixture: tuple[dict[str, Any], ...]
    data_mixture_unit: Literal["document", "token"]
    data_streams: Count
    expansion_factor_real_data: PositiveOrUnset
    load_lingua_state_path: str
    lingua_data_root: str

    refused = unbuilt(
        "tokenize_train_data tokenize_eval_data dataset_path dataset_name eval_dataset_name eval_split "
        "hf_path hf_data_dir hf_train_files hf_eval_split hf_eval_files hf_access_token shuffle_buffer_size "
        "packing use_truncation max_eval_tokens eval_holdout_fraction token_cache token_cache_dir "
        "rebuild_token_cache data_mixture data_mixture_unit data_streams expansion_factor_real_data "
        "load_lingua_state_path lingua_data_root"
    )
    secrets = ("hf_access_token",)


class InspectKeys(Section):
    batches_file: str

    refused = unbuilt("batches_file")
