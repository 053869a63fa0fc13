base_config: mistral-7b.yml
num_experts: 8
num_experts_per_tok: 2
