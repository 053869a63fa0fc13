# Supervised fine-tuning on conversations. Add run_name, load_parameters_path and grain_train_files.
# For LoRA, add enable_lora=true and a rate about ten times as high.
# Unless you set max_target_length, it is 1,024, or as much as the longest conversation needs.
use_sft: true
per_device_batch_size: 2
learning_rate: 2.0e-5
adam_weight_decay: 0.0
steps: 1000
checkpoint_period: 200
