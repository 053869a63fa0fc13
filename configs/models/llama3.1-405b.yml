base_config: llama3-405b.yml
rope_type: llama3.1
