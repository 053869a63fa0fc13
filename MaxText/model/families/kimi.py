"""Kimi Linear: Kimi Delta Attention among MLA layers without positions, with the experts of DeepSeek-V3."""

from typing import Any

from MaxText.model.families import Family, hf, hybrids
from MaxText.model.families.files import FileNames, Pieces
from MaxText.model.mixers.attention import FULL, HF_LATENT_PARTS
from MaxText.model.mixers.recurrent import LINEAR
from MaxText.model.spec import ModelSpec
from MaxText.model.weights import Joined

FAMILIES = {
    "kimi_linear": Family(
        {"use_rope": False},
        token_mixers=("kda",) * 3 + ("attention",),
        fine_experts=True,
        shares_experts=True,
        routed_score_func="sigmoid",
    ),
}

# The published files have these fields under other names, and the mixer's within one of their own.
_PUBLISHED = {
    "max_position_embeddings": "model_max_length",
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}
_NEST = "linear_attn_config"
_NESTED = {"linear_head_dim": "head_dim", "linear_num_heads": "num_heads"}
_NESTED |= {"linear_conv_kernel_dim": "short_conv_kernel_size"}
_NUMBERED = {FULL: "full_attn_layers", LINEAR: "kda_layers"}  # They count the layers from 1.


def _prepare(fields: dict[str, Any]) -> dict[str, Any]:
    nest = fields.get(_NEST) or {}
    hf.require(isinstance(nest, dict), fields, _NEST)
    fields = hf.without(fields, _NEST) | {field: nest[inner] for field, inner in _NESTED.items() if inner in nest}
    if not fields.get("layer_types") and nest.keys() >= set(_NUMBERED.values()):
        types = {number: kind for kind, inner in _NUMBERED.items() for number in hf.numbers(nest, inner)}
        numbers = list(range(1, hf.interval(fields, "num_hidden_layers", 27) + 1))
        hf.require(sorted(types) == numbers, {_NEST: nest}, _NEST)
        fields["layer_types"] = [types[number] for number in numbers]
    return fields


def _restore(fields: dict[str, Any]) -> dict[str, Any]:
    nest = {inner: fields[field] for field, inner in _NESTED.items() if field in fields}
    if types := hybrids.stated_types(fields, "layer_types"):
        for kind, inner in _NUMBERED.items():
            nest[inner] = [number for number, each in enumerate(types, 1) if each == kind]
    return {_PUBLISHED.get(field, field): value for field, value in fields.items()} | {_NEST: nest}


def _read(fields: hf.Fields, keys: hf.Keys) -> hf.Keys:
    prefix = fields.get("first_k_dense_replace", 1)
    hf.require(isinstance(prefix, int), fields, "first_k_dense_replace")
    usual = ["dense" if layer < prefix else "sparse" for layer in hf.layers(keys)]
    types = hybrids.stated_types(fields, "mlp_layer_types") or usual
    hf.require(len(types) == len(usual) and set(types) <= {"dense", "sparse"}, fields, "mlp_layer_types")
    sparse = [layer for layer, each in enumerate(types) if each == "sparse"]
    keys = hf.with_experts(fields, hf.with_routing_groups(keys), sparse, "num_local_experts")
    return hybrids.with_layer_types(fields, keys, "kda", usually_full=hf.layers(keys)[4::4])


def _write(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    types = ["sparse" if block.moe else "dense" for block in spec.blocks]
    prefix = [*types, "sparse"].index("sparse")
    return hybrids.write_layer_types(fields, spec) | {"mlp_layer_types": types, "first_k_dense_replace": prefix}


_CONVOLUTIONS = tuple(f"delta_attention/{name}_conv" for name in ("query", "key", "value"))
_KDA_PARTS = {
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "strength": "b_proj",
    "decay_down": "forget_gate.f_a_proj",
    "decay_up": "forget_gate.f_b_proj",
    "decay_bias": "forget_gate.dt_bias",
    "log_decay_rate": "forget_gate.A_log",
    "output_gate_down": "g_a_proj",
    "output_gate_up": "g_b_proj",
    "output_norm": "o_norm",
    "out": "o_proj",
}
ARCHITECTURES = {
    "kimi_linear": hf.Architecture(
        name="KimiLinearForCausalLM",
        fields=hf.sizes(vocab=163840, width=2304, mlp=9216, layers=27, heads=32)
        | hf.named(q_lora_rank=None, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
        | hf.named(num_local_experts=256, num_experts_per_tok=8, moe_intermediate_size=1024, n_shared_experts=1)
        | hf.named(routed_scaling_factor=2.446, n_group=1, topk_group=1, norm_topk_prob=True, attention_bias=False)
        | {
            "rms_norm_eps": ("normalization_layer_epsilon", 1e-5),
            "linear_num_heads": ("kda_num_heads", 32),
            "linear_head_dim": ("kda_head_dim", 128),
            "linear_conv_kernel_dim": ("kda_conv_kernel_dim", 4),
        },
        # The class never ties its head, whatever the config says.
        keys={"decoder_block": "kimi_linear", "attention_type": "mla", "routed_bias": True}
        | {"logits_via_embedding": False},
        parts=hf.LLAMA_PARTS
        | HF_LATENT_PARTS
        | hf.feed_forward("shared_experts", "mlp.shared_experts")
        | hf.stacked_experts("mlp")
        | {"MoeBlock_0/gate": "mlp.gate"}
        | {f"delta_attention/{ours}": f"self_attn.{theirs}" for ours, theirs in _KDA_PARTS.items()}
        | dict.fromkeys(_CONVOLUTIONS, "self_attn.conv1d.weight"),
        joined=(Joined(_CONVOLUTIONS), Joined(hf.EXPERT_INPUTS)),
        stacks_experts=True,
        stacks_outputs_first=True,
        shapes={"delta_attention/log_decay_rate": (1, 1, -1, 1)},
        files=FileNames(
            read_as={r"\.block_sparse_moe\.": ".mlp.", r"self_attn\.(f_|dt_bias|A_log)": r"self_attn.forget_gate.\1"},
            written_as={r"\.mlp\.(gate|experts|shared_experts)\.": r".block_sparse_moe.\1.", r"\.forget_gate": ""},
            pieces=(hybrids.QKV_CONVOLUTIONS, *Pieces.of_experts("w1", "w3", "w2")),
        ),
        # Its convolution has the MLP's activation. The model's own code, though not `transformers`, reads the others.
        only={"hidden_act": "silu", "mla_use_nope": True, "moe_router_activation_func": "sigmoid", "moe_layer_freq": 1},
        rope_theta=None,
        context=1048576,
        spellings={published: field for field, published in _PUBLISHED.items()},
        also_read=(_NEST, "mlp_layer_types", "first_k_dense_replace", "num_key_value_heads"),
        prepare=_prepare,
        restore=_restore,
        read=_read,
        write=_write,
    ),
}
