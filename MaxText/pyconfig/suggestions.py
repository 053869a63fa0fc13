"""Finds the key that an unknown name may stand for: another trainer's word for it, or a misspelling."""

import difflib
import re
from collections.abc import Iterable

# Our keys, with the names that transformers, TRL, PEFT, axolotl, Megatron, torchtitan, lingua and nanoGPT use.
_OTHER_NAMES = {
    "adam_b1": "beta1 b1 adam_beta1",
    "adam_b1 and adam_b2": "betas adam_betas",
    "adam_b2": "beta2 b2 adam_beta2",
    "adam_eps": "eps epsilon adam_epsilon",
    "adam_weight_decay": "weight_decay wd",
    "attention": "attn_implementation flash_attention flash_attn use_flash_attn attention_backend",
    "base_emb_dim": "hidden_size hidden_dim d_model dim n_embd emb_dim embed_dim embedding_dim model_dim width",
    "base_mlp_dim": "intermediate_size ffn_hidden_size ffn_dim d_ff mlp_dim",
    "base_moe_mlp_dim": "moe_intermediate_size moe_ffn_hidden_size",
    "base_num_decoder_layers": "num_layers n_layers n_layer layers depth num_hidden_layers num_decoder_layers",
    "base_num_kv_heads": "num_key_value_heads num_kv_heads n_kv_heads kv_heads num_query_groups",
    "base_num_query_heads": "num_heads n_heads n_head heads num_attention_heads num_query_heads",
    "base_output_directory": "output_dir out_dir output_path output_directory save_dir checkpoint_dir dump_dir",
    "checkpoint_period": "save_steps save_interval save_every save_freq checkpoint_interval checkpoint_every",
    "cosine_learning_rate_final_fraction": "min_lr lr_min min_learning_rate lr_min_ratio min_lr_ratio",
    "decode_sampling_nucleus_p": "top_p",
    "decode_sampling_strategy": "do_sample",
    "decode_sampling_temperature": "temperature temp",
    "decode_sampling_top_k": "top_k",
    "decode_stop_strings": "stop stop_strings",
    "dpo_beta": "beta",
    "dropout_rate": "dropout hidden_dropout",
    "dtype": "bf16 fp16 precision mixed_precision torch_dtype",
    "enable_data_shuffling": "shuffle",
    "enable_lora": "lora use_lora use_peft adapter",
    "eval_holdout_fraction": "val_set_size val_ratio validation_split_percentage test_size",
    "eval_interval": "eval_every eval_freq eval_strategy evaluation_strategy val_check_interval",
    "eval_per_device_batch_size": "per_device_eval_batch_size eval_batch_size",
    "eval_steps": "eval_iters",
    "gradient_accumulation_steps": "grad_accum grad_accum_steps grad_acc_steps accumulate_grad_batches",
    "gradient_clipping_threshold": "max_grad_norm max_norm grad_clip clip clip_grad clip_grad_norm gradient_clip_val",
    "grain_eval_files": "eval_file eval_files eval_data eval_dataset validation_file val_data val_file valid_data_path",
    "grain_train_files or hf_path": "data dataset datasets data_path data_dir data_files train_file train_data",
    "grain_worker_count": "num_workers dataloader_num_workers",
    "hardware": "device accelerator",
    "ici_expert_parallelism": "ep expert_model_parallel_size expert_parallel_degree",
    "ici_fsdp_parallelism": "fsdp",
    "ici_pipeline_parallelism": "pp pipeline_model_parallel_size pipeline_parallel_size pipeline_parallel_degree",
    "ici_sequence_parallelism": "cp context_parallel_size context_parallel_degree",
    "ici_tensor_parallelism": "tp tp_size tensor_model_parallel_size tensor_parallel_size tensor_parallel_degree",
    "init_weights_seed and data_shuffle_seed": "seed random_seed",
    "learning_rate": "lr max_lr peak_lr",
    "load_full_state_path": "resume resume_from resume_from_checkpoint",
    "load_parameters_path": "model_name_or_path pretrained_model_name_or_path base_model model_path checkpoint weights",
    "load_parameters_path or model_name": "model",
    "log_period": "logging_steps log_interval log_every log_freq",
    "logits_via_embedding": "tie_word_embeddings tie_embeddings weight_tying",
    "lora_module_path": "target_modules lora_target_modules",
    "lora_rank": "r rank lora_r",
    "lr_schedule_type": "lr_scheduler_type lr_scheduler scheduler schedule lr_schedule lr_decay_style",
    "max_num_checkpoints_to_keep": "save_total_limit keep_latest_k max_to_keep",
    "max_new_tokens": "max_tokens",
    "max_target_length": "seq_len seq_length sequence_len max_length max_seq_len max_seq_length context_length "
    "sequence_length block_size cutoff_len",
    "normalization_layer_epsilon": "rms_norm_eps norm_eps layer_norm_eps",
    "num_epoch": "epochs num_epochs n_epochs num_train_epochs max_epochs",
    "num_experts": "num_local_experts n_routed_experts",
    "opt_type": "optim optimizer",
    "per_device_batch_size or global_batch_size": "batch_size bs batch train_batch_size",
    "per_device_batch_size": "micro_batch_size per_device_train_batch_size local_batch_size",
    "remat_policy": "gradient_checkpointing activation_checkpointing activation_checkpoint recompute_activations remat",
    "run_name": "name exp_name experiment_name",
    "serve_host": "host",
    "serve_port": "port",
    "steps": "max_steps num_steps train_steps num_train_steps total_steps max_iters train_iters iters",
    "tokenizer_path": "tokenizer tokenizer_name tokenizer_model",
    "train_data_columns": "dataset_text_field text_column text_field",
    "wandb_project": "report_to wandb",
    "warmup_steps": "warmup warmup_iters lr_warmup_iters lr_warmup_steps num_warmup_steps",
    "warmup_steps_fraction": "warmup_ratio lr_warmup_fraction",
}
_OURS = {name: ours for ours, names in _OTHER_NAMES.items() for name in names.split()}
_MISSPELT = 0.8  # Below this likeness, the nearest key is usually about something else.


def did_you_mean(name: str, keys: Iterable[str]) -> str:
    """Returns a question to put after a refusal, with its leading space. It is empty if no key is likely."""
    plain = re.sub(r"[-. ]", "_", name.lower().strip("- "))
    last_part = name.lower().rpartition(".")[2]  # Of a nested name, such as optimizer.lr.
    meanings = _OURS | {key: key for key in keys}
    matches = [each for each in (plain, last_part) if each in meanings]
    matches = matches or difflib.get_close_matches(plain, meanings, n=1, cutoff=_MISSPELT)
    return f" Did you mean {meanings[matches[0]]}?" if matches else ""
