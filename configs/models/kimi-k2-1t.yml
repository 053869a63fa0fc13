# The rotary scaling is that of the first release.
base_config: deepseek3-671b.yml
base_num_query_heads: 64
base_num_kv_heads: 64
vocab_size: 163_840
rope_theta: 50000
rope_factor: 32
beta_fast: 1
first_num_dense_layers: 1
num_experts: 384
routed_scaling_factor: 2.827
n_routing_groups: -1
topk_routing_group: -1
