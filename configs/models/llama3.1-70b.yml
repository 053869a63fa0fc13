base_config: llama3-70b.yml
rope_type: llama3.1
