# Preference tuning. Add run_name, load_parameters_path and grain_train_files.
use_dpo: true
train_data_columns: [chosen, rejected]  # Texts or messages. A prompt column is read too, if there is one.
dpo_beta: 0.1
per_device_batch_size: 2  # Pairs.
max_target_length: 512
learning_rate: 5.0e-7
enable_dropout: false
steps: 1000
checkpoint_period: 200
