base_config: llama3.1-70b.yml
