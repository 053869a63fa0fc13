# Preference tuning. Add run_name, load_parameters_path and grain_train_files.
# Unless you set max_target_length, it is 512, or as much as the longest pair needs.
use_dpo: true
train_data_columns: [chosen, rejected]  # Texts or messages. The usual columns of a prompt are read too.
dpo_beta: 0.1
per_device_batch_size: 2  # Pairs.
learning_rate: 5.0e-7
enable_dropout: false
steps: 1000
checkpoint_period: 200
