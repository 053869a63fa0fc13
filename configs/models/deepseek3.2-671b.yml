# DeepSeek-V3 with sparse attention. The indexer's default sizes are this model's.
base_config: deepseek3-671b.yml
use_indexer: true
