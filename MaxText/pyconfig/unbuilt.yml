# Keys of today's MaxText that maxloom does not build, with MaxText's defaults. unbuilt.py reads this file.
# A key at its default is accepted quietly. Any other value gets its group's verdict: a `hint` is a note at start-up,
# and `refused` is an error. A key that a section or a plug-in defines is not looked up here.

# Keys for which the default is not, or not the only, value that describes what maxloom does. These values are accepted
# quietly instead. MaxText's default is never refused: where it is missing here, it gets a note.
already_done:
  override_model_config: [false, true]
  override_logical_axis_rules: [false, true]
  enable_autocheckpoint: [false, true]
  save_checkpoint_on_start: [false]
  generate_padding_batch_train: [false, true]
  generate_padding_batch_eval: [false, true]
  use_stream_chunking: [null, true]
  grain_packing_type: [concat_then_split]
  prng_impl: [threefry2x32]
  quantize_router_proj: [false]
  float32_gate_logits: [true]
  rope_attention_scaling: [false, true]
  source_checkpoint_layout: [orbax, safetensors]

groups:
  - verdict: hint
    reason: the loss is always computed in chunks, whose size follows the hardware
    defaults: {
      num_vocab_tiling: 1, vocab_tiling_ag_once: false,
    }
  - verdict: hint
    reason: quantization alone chooses how to quantize, and there is one implementation of each kind
    defaults: {
      use_qwix_quantization: false,
    }
  - verdict: hint
    reason: keys set beside or above model_name always win over the preset, and replace its values whole
    defaults: {
      override_model_config: false, override_logical_axis_rules: false,
    }
  - verdict: hint
    reason: the experts' outputs are weighted and added in one way, whatever this says
    defaults: {
      float32_weight_sum: true,
    }
  - verdict: hint
    reason: random numbers always come from threefry, so that they do not depend on the mesh
    defaults: {
      prng_impl: unsafe_rbg,
    }
  - verdict: hint
    reason: it describes the engine's cache, which has one design here
    defaults: {
      mla_naive_kvcache: true, inference_microbenchmark_num_samples: [1, 2, 3, 4, 5], prefill_slice: "v5e-16",
      generate_slice: "v5e-16", enable_llm_inference_pool: false, prefill_chunk_size: 256, use_chunked_prefill: false,
      enable_prefix_caching: false, prefix_caching_hbm_byte: 10000000000, prefix_caching_dram_byte: 100000000000,
    }
  - verdict: hint
    reason: >-
      a checkpoint is written by checkpoint_period and checkpoint_period_seconds, at the end, and on a signal
    defaults: {
      save_checkpoint_on_start: true, save_checkpoint_on_completion: true, enable_continuous_checkpointing: false,
      enable_autocheckpoint: false,
    }
  - verdict: hint
    reason: it tunes checkpoint machinery that maxloom does not use
    defaults: {
      async_checkpointing_timeout_secs: null, standalone_checkpointer_per_step_interval: 0.0,
      standalone_checkpointer_drop_page_cache_before_restore: false,
      standalone_checkpointer_enable_restore_in_loop: true, standalone_checkpointer_start_from_checkpoint: false,
      checkpoint_storage_concurrent_gb: 96, checkpoint_storage_device_host_concurrent_gb: 8, enable_orbax_v1: false,
      source_checkpoint_layout: orbax, safetensors_dynamic_streaming: false, colocated_python_checkpointing: false,
      enable_multi_tier_checkpointing: false, multi_tier_checkpointing_backup_interval_minutes: null,
      multi_tier_checkpointing_backup_interval_steps: null, mtc_data_parallelism: 0,
    }
  - verdict: hint
    reason: it tunes a data loader that maxloom does not use; see grain_worker_count and token_cache
    defaults: {
      grain_per_worker_buffer_size: 1, grain_num_threads: 16, grain_prefetch_buffer_size: 500,
      grain_worker_count_eval: 1, grain_per_worker_buffer_size_eval: 1, grain_ram_budget_mb: 1024,
      grain_num_threads_eval: 16, grain_prefetch_buffer_size_eval: 500, grain_data_source_max_workers: 16,
      grain_index_storage_option: null, grain_use_elastic_iterator: false, blend_cache_dir: "", blend_index_dir: "",
      colocated_python_data_input: false, eval_cache_prefill_in_background: false,
    }
  - verdict: hint
    reason: it is for a profiler, log or hosted service that maxloom does not have
    defaults: {
      wandb_run_name: "", moe_log_max_load_ratio: false, log_required_ragged_buffer_factor: false,
      log_step_diagnostics: false, enable_mllog: false, mllog_file: "", internal_compile: false,
      internal_compile_num_devices: -1, hide_profiler_step_metric: false, enable_continuous_profiling: false,
      enable_tpu_profiling_options: false, tpu_num_chips_to_profile_per_task: 1, enable_pipeline_stage_profiling: true,
      tpu_num_sparse_core_tiles_to_trace: 1, tpu_num_sparse_cores_to_trace: 2, managed_mldiagnostics: false,
      managed_mldiagnostics_on_demand_profiling: true, managed_mldiagnostics_run_group: "",
      managed_mldiagnostics_region: "", managed_mldiagnostics_storage_path: "",
      managed_mldiagnostics_metric_only_run: false, dump_step: -1, dump_hlo_local_module_name: jit_train_step,
      dump_jaxpr: false, dump_jaxpr_local_dir: "", dump_jaxpr_delete_local_after: true, dump_jaxpr_gcs_dir: "",
      dcn_bandwidth_limit: "", dcn_bandwidth_burst: "10mb", dcn_bandwidth_latency: "50ms",
      dcn_bandwidth_interface: eth0, write_estimator_result: false, goodput_job_name: "",
      enable_gcp_goodput_metrics: true, enable_gcp_step_deviation_metrics: true,
      rolling_windows_seconds: [3600, 86400, 259200, 432000], enable_rolling_window_goodput: true,
      xprof_tpu_power_trace_level: 0, xprof_e2e_enable_fw_throttle_event: false,
      xprof_e2e_enable_fw_power_level_event: false, xprof_e2e_enable_fw_thermal_event: false,
      profile_power_events: false, debug_sharding: false,
    }
  - verdict: hint
    reason: remat_policy=custom has no such tensor, so it is computed again
    defaults: {
      indexer_cutoff_threshold: remat, ulysses_qkv: remat, moe_mlpwi_0: remat, moe_mlpwi_1: remat, moe_mlpwo: remat,
      te_moe_dispatch_remat_location: remat, moe_x_sorted: remat, moe_routed_output: remat, moe_routing_maps: remat,
      moe_packed_routing_maps: remat, moe_tc_routing_checkpoint: remat, kv_proj: remat, query_wa_proj: remat,
      kv_wa_proj: remat, mla_q: remat, mla_kv: remat, attention_out: remat, engram: remat, gdn: remat,
      gdn_states: remat, gdn_cp_state: remat,
    }
  - verdict: hint
    reason: >-
      weights stay on the devices, and the optimizer's state is sharded as they are; to save memory, see
      ici_fsdp_parallelism and optimizer_memory_host_offload
    defaults: {
      parameter_memory_host_offload: false, shard_optimizer_over_data: false,
    }
  - verdict: hint
    reason: it tunes attention kernels that maxloom does not have; see attention and the sa_* keys
    defaults: {
      mla_qk_head_chunk_size: 0, csa_qk_head_chunk_size: 0, csa_teacher_two_pass: false, use_fused_qkv_kernel: false,
      use_fused_out_kernel: false, fused_out_early_dw_rs: false, use_sliced_mla_proj: false,
      use_mla_absorbed_mqa: false, use_csa_streamindex_kernel: false, use_csa_vmap_selection_mask: false,
      rope_direct_position_freqs: false, rope_dot_pairwise: false, eval_sa_block_q: 512, eval_sa_block_kv: 512,
      eval_sa_block_kv_compute: 512, sa_bwd_dkv_megacore: false, eval_sa_q_layout: "HEAD_DIM_MINOR",
      eval_sa_k_layout: "HEAD_DIM_MINOR", eval_sa_v_layout: "HEAD_DIM_MINOR", sa_gqa_head_stacking: false,
      use_splash_scheduler: false, ring_scan_unroll: 1, sa_fuse_reciprocal: true, sa_use_base2_exp: true,
      sa_qk_diag_skip: false, sa_sv_diag_skip: false, sa_qk_diag_grid: 2, sa_diag_band_skip: false,
      sa_num_stacked_q_heads: 1, local_sa_block_q: null, local_sa_block_kv: null, local_sa_block_kv_compute: null,
      eval_local_sa_block_q: null, eval_local_sa_block_kv: null, eval_local_sa_block_kv_compute: null,
      local_sa_block_q_dkv: null, local_sa_block_kv_dkv: null, local_sa_block_kv_dkv_compute: null,
      local_sa_block_q_dq: null, local_sa_block_kv_dq: null, local_sa_use_fused_bwd_kernel: null,
      local_sa_q_layout: null, local_sa_k_layout: null, local_sa_v_layout: null, eval_local_sa_q_layout: null,
      eval_local_sa_k_layout: null, eval_local_sa_v_layout: null, local_use_splash_scheduler: null,
      local_sa_fuse_reciprocal: null, local_sa_use_base2_exp: null, sa_dkv_reuse_scaled_q: false,
      sa_q_prescaled_log2e: false, sa_dq_transposed: false, sa_compact_residuals: false, sa_bwd_vmem_dkv_gqa: false,
      sa_context_split_device_heads: 0, use_max_logit_estimate: -1, cost_estimate_flops_fwd: -1,
      cost_estimate_flops_bwd: -1, dq_reduction_steps: 0, context_parallel_load_balance: true,
      context_parallel_attention_load_balance: false, context_parallel_attention_load_balance_hoist_ids: false,
      context_parallel_attention_load_balance_order: dual_chunk_swap,
      local_context_parallel_strategy: "", context_parallel_reorder_strategy: auto, enable_padding_causal_mask: true,
      gdn_cp_mode: auto, use_tokamax_gdn: false, use_tokamax_splash: false, use_jax_splash: false,
      force_q_layout: false, ulysses_pin_row_major_layout: auto,
    }
  - verdict: hint
    reason: it tunes mixture-of-experts kernels that maxloom does not have; see megablox and sparse_matmul
    defaults: {
      num_moe_token_chunks: 1, moe_accumulate_chunk_wgrad: false, moe_accumulate_wi_dlhs: false,
      moe_gmm_v2_dlhs_transpose_rhs: false, moe_gmm_v2_tail_chunks: false, moe_flat_fsdp_weights: false,
      moe_combine_bwd_direct_qarray: false, moe_3d_dlhs_partial_sum: false, moe_chunk_barrier: false,
      expert_replicas_per_device: 0, expert_replica_max_send: 4, use_custom_sort_vjp: true,
      router_topk_matmul_vjp: false, use_ring_of_experts: false, moe_topk_before_ep_all_gather: false,
      moe_ring_pipeline_mode: "none", te_moe_block: false, te_moe_disable_cudnn_gmm_fusion: false,
      te_ep_overflow_check_every_n_steps: 20, num_moe_emb_chunks: 0, moe_dispatch_no_expert_sharding: false,
      use_ragged_sort: false, moe_routing_index_math: sort, moe_tc_ragged_sort: false,
      moe_tc_ragged_gather_block_size: 1024, moe_tc_ragged_reduce_block_size: 896, moe_tc_ragged_mask_padding: true,
      moe_tc_ragged_weights_on_activation: false, moe_fold_expert_scale_into_wo: false,
      moe_tc_ragged_flatten_block_size: 0, moe_tc_ragged_3d_gmm: false, moe_tc_ragged_3d_dispatch: false,
      moe_tc_window_routing: false, moe_use_direct_token_gather: false, moe_use_fused_gmm3d: false,
      moe_fused_gmm3d_gate_tile_m: 768, moe_fused_gmm3d_gate_tile_k: 1024, moe_fused_gmm3d_dgrad_tile_rows: 256,
      moe_fused_gmm3d_dgrad_bucket_rows: 128, moe_fused_gmm3d_dgrad_tile_n: 512, moe_fused_gmm3d_dx_tile_m: 512,
      moe_fused_gmm3d_dx_tile_k: 3072, moe_fused_gmm3d_dx_tile_n: 2048, moe_fused_gmm3d_dw_tile_k: 1024,
      moe_fused_gmm3d_gmm_combine: true, moe_fused_gmm3d_split_gate_bwd: true, moe_fused_gmm3d_split_dw_gate: true,
      moe_fused_gmm3d_dgrad_tile_k: 1024, moe_fused_gmm3d_early_dwo_rs: false, moe_fused_gmm3d_sc_routed_gather: false,
      moe_fused_gmm3d_exact_topk_combine: false, moe_fused_gmm3d_exact_topk_out_2d: false,
      moe_fused_gmm3d_wgrad_schedule_mode: 0, moe_fused_gmm3d_inv_perm_combine: false,
      moe_fused_gmm3d_relayout_x_2d_to_3d: false, moe_fused_gmm3d_fused_quant_relayout: false,
      moe_fused_gmm3d_overlap_dcoeffs_scatter: false, moe_packed_routing_sort: false,
      moe_tc_routing_offload_free: false, moe_wi_ag_latency_ns: 0, moe_unsliced_prefused_wi: false,
      moe_tc_combine: false, moe_tc_combine_block_tokens: 256, moe_tc_combine_expert_chunks: 1,
      moe_tc_combine_col_chunks: 1, moe_tc_permute: false, moe_tc_permute_block_tokens: 512,
      moe_tc_permute_expert_chunks: 1, moe_tc_permute_col_chunks: 1, use_gather_mosaic_kernel: false,
      ragged_unsort_spread_masked_indices: false, moe_sc_gather_reduce: false, ragged_gather_fallback: false,
      ragged_gather_reduce_fallback: false, ragged_gather_cost_estimate_flops: -1,
      ragged_gather_reduce_cost_estimate_flops: -1, ragged_gather_cost_estimate_bytes_accessed: -1,
      ragged_gather_reduce_cost_estimate_bytes_accessed: -1, moe_pin_sparse_core_all_gathers: false,
      moe_pin_sparse_core_ep_all_gathers: false, moe_pin_sparse_core_fsdp_all_gathers: false,
      moe_pin_sparse_core_fsdp_all_gathers_fwd_only: false, moe_fsdp_all_gather_sparse_core_id: 0,
      moe_ep_all_gather_sparse_core_id: 1, wi_tile_fwd_batch_seq: 512, wi_tile_fwd_embed_dim: 1024,
      wi_tile_fwd_mlp_dim: 1024, eval_wi_tile_fwd_batch_seq: 512, eval_wi_tile_fwd_embed_dim: 1024,
      eval_wi_tile_fwd_mlp_dim: 1024, wi_tile_dlhs_batch_seq: 512, wi_tile_dlhs_embed_dim: 1024,
      wi_tile_dlhs_mlp_dim: 1024, wi_tile_drhs_batch_seq: 512, wi_tile_drhs_embed_dim: 1024, wi_tile_drhs_mlp_dim: 1024,
      wo_tile_fwd_batch_seq: 512, wo_tile_fwd_embed_dim: 1024, wo_tile_fwd_mlp_dim: 1024,
      eval_wo_tile_fwd_batch_seq: 512, eval_wo_tile_fwd_embed_dim: 1024, eval_wo_tile_fwd_mlp_dim: 1024,
      wo_tile_dlhs_batch_seq: 512, wo_tile_dlhs_embed_dim: 1024, wo_tile_dlhs_mlp_dim: 1024,
      wo_tile_drhs_batch_seq: 512, wo_tile_drhs_embed_dim: 1024, wo_tile_drhs_mlp_dim: 1024, merge_gating_gmm: false,
      use_tokamax_gmm: false, use_gmm_v2: false, use_gmm_v2_heuristic_tiling: false,
      moe_fsdp_use_two_stage_all_gather: false, shard_embed_moe_on_fsdp: false, moe_wo_fsdp_on_mlp: false,
      use_batch_split_schedule: false, batch_split_factor: 1, use_lineage: false, lineage_expert_permutation: null,
      lineage_diag_band_skip: true, lineage_dq_reduction_steps: 1,
    }
  - verdict: hint
    reason: it tunes how work and communication are scheduled, which is left to the compiler here
    defaults: {
      te_comm_gemm_overlap: disabled, tie_lm_head_cotangents: false, lm_head_weight_grad_in_kernel_order: null,
      lm_head_fsdp_as_vocab_tp: false, warmup_programs_in_init: false, warmup_skip_train_dropless: false,
      defer_norm_grad_allreduce: false, use_2d_fsdp_sharding: false, defer_small_all_reduces: false,
      pipeline_fsdp_ag_per_repeat: false, pipeline_bsw_no_carry: true, pipeline_bsw_phase_split: false,
      pipeline_bsw_in_compute_dtype: false, pipeline_unreduced_weight_grads: false, scan_pipeline_repeats: false,
      scan_layers_per_stage: false, scan_remat_prevent_cse: false, decoder_layer_input_unalias: false,
      prefetch_fsdp_weights: false, prefetch_fsdp_defer_grad_reduce_scatter: false, prefetch_fsdp_two_stage_dcn: true,
      gather_scanned_kernels_once: false, query_proj_kernel_gather_once: false, shard_mode: auto,
      dense_grad_reduce: reduce_scatter, check_vma: false, dense_fsdp_use_two_stage_all_gather: false,
      dense_weight_grad_in_kernel_order: null, save_fsdp_gathered_weights: false, max_inflight_computations: 2,
      block_state_before_run_start: false, warm_input_reshard_before_run_start: false,
      warm_eval_input_reshard_before_run_start: false, muon_use_all_to_all: false, shardy: true,
      remove_size_one_mesh_axis_from_type: true, use_mhc_pallas_kernel: false, mhc_pallas_kernel_fwd_block_size: 256,
      mhc_pallas_kernel_bwd_block_size: 128, mhc_pallas_kernel_bwd_feature_block_size: 1024, te_mhc: false,
    }
  - verdict: refused
    reason: maxloom has no vision or audio models
    defaults: {
      train_image_column: image, eval_image_column: image, train_audio_column: audio, eval_audio_column: audio,
      default_prompt: "", use_multimodal: false, use_audio: false, freeze_vision_encoder_params: true,
      freeze_audio_encoder_params: true, dtype_mm: float32, remat_policy_for_vit: minimal, image_size_for_vit: 896,
      image_path: "", video_path: "", audio_path: "", image_placeholder: "<|image|>", video_placeholder: "<|video|>",
      audio_placeholder: "<|audio|>", use_audio_in_video: false, audio_max_mel_frames: 3000, video_max_grid_t: null,
      video_max_grid_h: null, video_max_grid_w: null, posemb_type_for_vit: learn, max_num_images_per_example: -1,
      synthetic_image_height_range: [224, 2160], synthetic_image_width_range: [224, 3840],
      synthetic_num_images_per_example_range: [1, 1], vision_output_length: -1, hidden_size_for_vit: 1408,
      intermediate_size_for_vit: 5632, num_attention_heads_for_vit: 16, num_channels_for_vit: 3, tile_size_for_vit: 336,
      patch_size_for_vit: 14, conv_stride_for_vit: 14, num_hidden_layers_for_vit: 34, projector_input_dim_for_vit: 4096,
      projector_output_dim_for_vit: 4096, rope_theta_for_vit: 10000, vision_output_dim_for_vit: 4096,
      pixel_shuffle_ratio_for_vit: 0.5, projector_dropout_for_vit: 0.0, spatial_merge_size_for_vit: 2,
      out_hidden_size_for_vit: 512, temporal_patch_size_for_vit: 2, num_position_embeddings_for_vit: 1024,
      deepstack_visual_indexes_for_vit: [], d_model_for_audio: 256, encoder_attention_heads_for_audio: 4,
      encoder_ffn_dim_for_audio: 512, encoder_layers_for_audio: 2, attention_dropout_for_audio: 0.0,
      activation_dropout_for_audio: 0.0, activation_function_for_audio: gelu, num_mel_bins_for_audio: 128,
      max_source_positions_for_audio: 1500, scale_embedding_for_audio: true, n_window_for_audio: 50,
      n_window_infer_for_audio: 800, conv_chunksize_for_audio: 500, downsample_hidden_size_for_audio: 256,
      output_dim_for_audio: 512, num_conv_layers_for_audio: 3, max_timescale_for_audio: 10000.0,
      max_sample_len_for_audio: 10000, use_mrope: false, mrope_section: [24, 20, 20], position_id_per_seconds: 25,
    }
  - verdict: refused
    reason: Gated DeltaNet always gives its queries and keys unit length, which keeps its state bounded
    defaults: {
      use_qk_norm_in_gdn: true,
    }
  - verdict: refused
    reason: maxloom's one kind of sparse attention is use_indexer, with an exact top-k
    defaults: {
      moba: false, moba_chunk_size: 1024, moba_topk: 8, indexer_use_approx_top_k: false,
      indexer_approx_top_k_recall: 0.95, indexer_mask_exact_topk: true,
      prune_shared_indexers: null, o_lora_rank: 0, o_groups: 0, compress_ratios: [],
      compressed_rope_max_timescale: 160000, ds41_kv_source_layers: [], ds41_index_source_layers: [],
      ds41_candidate_source_layer: -1, ds41_candidate_topk_blocks: 0, ds41_candidate_block_size: 0,
      ds41_compressed_rope_yarn: false, ds41_hc_sinkhorn_iters: 20, ds41_hc_eps: 1.0e-06, ds41_engram_layers: [],
      ds41_engram_vocab_size: 0, ds41_engram_max_ngram_size: 1, ds41_engram_n_heads: 0, ds41_engram_head_dim: 0,
      ds41_engram_pad_id: 2, ds41_engram_compressed_vocab_size: 0,
    }
  - verdict: refused
    reason: maxloom has no hyper-connections or Engram layers
    defaults: {
      mhc_expansion_rate: 1, sinkhorn_iterations: 20, enable_mhc_lite: false, engram_layers: [],
      engram_max_ngram_size: 3, engram_num_heads: 8, engram_head_dim: 1280, engram_vocab_bases: [],
      engram_kernel_size: 4, engram_seed: 0,
    }
  - verdict: refused
    reason: no decoder_block here has this option
    defaults: {
      use_m3_model: false, dense_init_scale: 1.0, attention_output_dim: -1,
      mtp_eval_target_module: 0, mtp_reuse_input_embedding: false,
      mtp_norm_main_hidden_state: false, moe_expert_input_dim: -1, moe_router_input_dim: -1, first_num_hash_layers: 0,
      v_norm_with_scale: true, qk_norm_with_scale: true,
    }
  - verdict: refused
    reason: rope_type chooses among the rotary variants, and none of them has this option
    defaults: {
      rope_use_scale: true, global_rope_max_timescale: -1, max_position_embeddings: 163840,
      rope_attention_scaling: false, rope_pairwise: false,
    }
  - verdict: refused
    reason: the router has no such option, and only capacity_factor drops tokens
    defaults: {
      gate_matmul_precision: "", float32_gate_logits: false, ragged_buffer_factor: -1.0,
      eval_ragged_buffer_factor: -1.0, moe_exclude_padding_from_routing: false, moe_dropless_fallback: null,
      retry_dropless_first_steps: 0, first_phase_ragged_buffer_factor: 0.0, moe_use_megatron_seq_aux_loss: false,
      moe_dropless_buffer_factor: -1.0, return_routed_experts: false,
    }
  - verdict: refused
    reason: quantization has no such option here, and it would change the numbers
    defaults: {
      jax_mx_gradient_mode: "", constant_bound_config: "", quantize_mtp: false, quantize_router_proj: true,
      quantize_logits_proj: false, logits_proj_quant_calibration_method: "",
      logits_proj_bwd_quant_calibration_method: "", sa_qproj_bwd_bf16: false, qwix_disable_channelwise_axes: false,
      use_manual_quantization: false,
      drhs_grad_quantization_calibration_method: null, qwix_bwd_weight_grad_tile_count: 1, qwix_multipass_mode: "",
      qwix_dlhs_multipass_mode: "", qwix_drhs_multipass_mode: "", qwix_multipass_tile_size: null,
      unquantized_modules: [], weight_block_size: null, ce_bf16_logits_residual: false, fp8_moe: false,
      fp8_moe_fake_quant: false, moe_bwd_prequant_before_unsort: false, te_moe_quantize_before_fsdp_all_gather: false,
      te_gmm_quantization: "", moe_quantize_token_all_gather: false, moe_quantize_combine_bwd_method: "",
      moe_quantize_dispatch_fwd_method: "", moe_quantize_combine_fwd_method: "", moe_quantize_dispatch_bwd_method: "",
      moe_fused_gmm3d_prequant_dy: false, moe_weight_quantization_granularity: per_channel,
      lineage_quantization: "none", experimental_sa_quant_q_fp8: false, experimental_sa_quant_k_fp8: false,
      sa_bwd_fp8_ds: false, sa_bwd_fp8_dov: false, sa_fwd_pv_fp8: false, sa_context_offload_fp8: false,
      sa_context_device_fp8: false,
    }
  - verdict: refused
    reason: maxloom does not prune weights
    defaults: {
      weight_sparsity_n: null, weight_sparsity_m: null, weight_sparsity_update_step: 10, weight_sparsity_start_step: 50,
    }
  - verdict: refused
    reason: maxloom has no such option for the gradients, the optimizer or its schedule
    defaults: {
      cast_grads_after_all_reduce: false,
      param_update_stochastic_rounding: false,
      muon_type: optax_muon, muon_include_routers: true, muon_per_head_qkv: false,
    }
  - verdict: refused
    reason: a loss that is not finite is never applied, and skip_step_on_spikes has fixed limits
    defaults: {
      skip_step_interval: 128, skip_step_scaling_factor: 6.0, abort_on_nan_loss: true, abort_on_inf_loss: true,
    }
  - verdict: refused
    reason: the built-in objectives are next-token prediction, DPO and distillation from logits
    defaults: {
      causal_block_size: 32, training_objective: causal_lm, block_diffusion_mask_id: -1,
      block_diffusion_min_noise: 0.001, block_diffusion_logit_alignment: same_position,
      block_diffusion_canvas_policy: all_masked, distill_beta: 0.0,
      distill_feature_loss_type: cosine, distill_layer_indices: null, distill_alpha_end: null,
      distill_alpha_schedule: constant, distill_temperature_end: null, distill_temperature_schedule: constant,
      distill_beta_end: null, distill_beta_schedule: constant,
    }
  - verdict: refused
    reason: one adapter is served at a time, which load_parameters_path or hf_lora_adapter_path names
    defaults: {lora_input_adapters_path: ""}
  - verdict: refused
    reason: maxloom has no DiLoCo; replicas agree after every step
    defaults: {
      dcn_diloco_parallelism: 1, ici_diloco_parallelism: 1, enable_diloco: false, diloco_sync_period: 36,
      diloco_outer_lr: 0.3, diloco_outer_momentum: 0.9, enable_streaming_diloco: false, num_diloco_fragments: null,
      use_sequential_layers: false, diloco_bucketize_non_scanned: false, num_communication_overlapping_steps: 0,
      communication_overlapping_alpha: 0.0,
    }
  - verdict: refused
    reason: the mesh has no such axis or rule set; use the ici_* and dcn_* keys and logical_axis_rules
    defaults: {
      pipeline_parallel_layers: -1, custom_mesh_and_rule: "",
      input_data_sharding_logical_axes: ["activation_embed_and_logits_batch", "activation_norm_length"],
      context_sharding: context, ulysses_context_sharding: context_usp_ulysses, custom_mesh_and_rule_for_eval: "",
      logical_axis_rules_for_eval: [], dcn_context_usp_ulysses_parallelism: 1,
      dcn_context_autoregressive_parallelism: 1, ici_context_usp_ulysses_parallelism: 1,
      ici_context_autoregressive_parallelism: 1, subslice_shape: "",
    }
  - verdict: refused
    reason: >-
      a sequence is filled with documents in their order, and a long one continues in the next; see packing,
      use_truncation and mask_across_documents
    defaults: {
      use_stream_chunking: null, generate_padding_batch_train: false, generate_padding_batch_eval: false,
      max_segments_per_seq: -1, grain_packing_type: first_fit, reset_attention_mask: true, eod_mask_loss: false,
      packing_max_segments_per_sample: 25, sa_ignore_segment_ids: false,
    }
  - verdict: refused
    reason: it would change which data is read, or its order; see data_mixture and shuffle_buffer_size
    defaults: {
      num_data_replicas_per_process: 1, data_replica_index: 0,
      grain_train_mixture_config_path: "", grain_shuffle_buffer_size: 100, mmap_eod_id: 0, mmap_split_sentences: false,
      mmap_npy_split: "", olmo_index_path: "", olmo_path_remap_from: "", olmo_path_remap_to: "",
      olmo_apply_ngram_filter: true, train_shard_in_read: false, train_interleave_cycle_length: -1,
    }
  - verdict: refused
    reason: maxloom runs no code that comes with a tokenizer or a checkpoint
    defaults: {
      checkpoint_conversion_fn: "none", tokenizer_trust_remote_code: false,
    }
  - verdict: refused
    reason: it belongs to MaxText's reinforcement learning and vLLM serving
    defaults: {
      multi_sampling: false, return_log_prob: false, vllm_hf_config_path: "", vllm_hf_overrides: {},
      vllm_additional_config: {}, use_weight_converter: true, use_weight_planner: false,
      weight_sync_manifest_check: false, rollout_tensor_parallelism: -1, rollout_backend: maxtext,
      rollout_weight_dtype: "", kv_tp_size: 1, moe_mlp_tp_size: 1, weight_sync_debug: false, use_raiden_ffi: null,
      vllm_load_format: dummy, rollout_fp8_moe: false,
    }
  - verdict: refused
    reason: a job keeps its devices until it ends, and a restart may resume on another number of them
    defaults: {
      elastic_enabled: false, elastic_backup_kind: snapshot, elastic_snapshot_interval: 10,
      elastic_timeout_seconds: 300, elastic_max_retries: 10, elastic_min_slice_count: -1,
      elastic_global_batch_size_mode: scaled, elastic_max_per_device_batch_size: -1, elastic_hbm_budget_fraction: 0.9,
    }
  - verdict: refused
    reason: evaluation follows eval_interval from the first step
    defaults: {
      eval_start_step: 0,
    }
  - verdict: refused
    reason: old checkpoints are removed, not moved; raise max_num_checkpoints_to_keep to keep them
    defaults: {
      checkpoint_todelete_subdir: null, checkpoint_todelete_full_path: null,
    }
  - verdict: refused
    reason: use_dpo trains with plain DPO, on prompts of any length that fits
    defaults: {dpo.algo: dpo, dpo.orpo_lambda: 0.1, dpo.max_prompt_length: null}
