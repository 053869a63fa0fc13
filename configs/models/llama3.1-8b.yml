base_config: llama3-8b.yml
rope_type: llama3.1
