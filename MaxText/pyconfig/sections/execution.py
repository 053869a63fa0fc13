"""How the model is run: kernels, and what stays in memory."""

from typing import Annotated, Literal

from MaxText.pyconfig.section import AutoBool, Positive, Section, Trait
from MaxText.pyconfig.usage import Condition

SplashLayout = Literal["HEAD_DIM_MINOR", "SEQ_MINOR"]
Placement = Literal["remat", "device", "offload"]
RematPolicy = Literal[
    "auto",
    "none",
    "full",
    "minimal",
    "minimal_offloaded",
    "save_dot_with_context_except_mlp",
    "save_dot_except_mlpwi",
    "save_dot_except_mlp",
    "save_qkv_proj",
    "qkv_proj_offloaded",
    "save_out_proj",
    "custom",
]

SPLASH = Condition("unless the attention kernel is splash")
CONTEXT_PARALLEL = Condition("without ici_context_parallelism or dcn_context_parallelism")
EXPERT_PARALLEL = Condition("without ici_expert_parallelism or dcn_expert_parallelism")
_CUSTOM = Condition(
    "under this remat_policy",
    lambda keys: keys["remat_policy"] == "custom",
    "Add remat_policy=custom.",
    in_any_command=True,
)


class AttentionKeys(Section):
    """The attention kernel and its tuning."""

    traits = {Trait.COMPILED}

    attention: Literal[
        "autoselected", "flash", "dot_product", "blockwise", "splash", "sage", "cudnn_flash_te", "tokamax"
    ]
    context_parallel_strategy: Annotated[Literal["auto", "all_gather", "ulysses", "ring"], CONTEXT_PARALLEL]
    sa_block_q: Annotated[Positive, SPLASH]
    sa_block_kv: Annotated[Positive, SPLASH]
    sa_block_kv_compute: Annotated[Positive, SPLASH]
    sa_block_q_dkv: Annotated[Positive, SPLASH]
    sa_block_kv_dkv: Annotated[Positive, SPLASH]
    sa_block_kv_dkv_compute: Annotated[Positive, SPLASH]
    sa_block_q_dq: Annotated[Positive, SPLASH]
    sa_block_kv_dq: Annotated[Positive, SPLASH]
    sa_use_fused_bwd_kernel: Annotated[bool, SPLASH]
    sa_q_layout: Annotated[SplashLayout, SPLASH]
    sa_k_layout: Annotated[SplashLayout, SPLASH]
    sa_v_layout: Annotated[SplashLayout, SPLASH]


class ExpertKernelKeys(Section):
    """How the routed experts are stored on the mesh and multiplied."""

    traits = {Trait.COMPILED}

    grouped_matmul: Literal["auto", "loop", "batched", "pallas", "tokamax"]
    expert_exchange: Annotated[Literal["auto", "padded", "ragged"], EXPERT_PARALLEL]
    shard_exp_on_fsdp: bool


class MemoryKeys(Section):
    """What the backward pass keeps, computes again, or offloads to the host."""

    scan_layers: AutoBool
    remat_policy: RematPolicy
    decoder_layer_input: Annotated[Literal["device", "offload"], _CUSTOM]
    context: Annotated[Placement, _CUSTOM]
    mlpwi: Annotated[Placement, _CUSTOM]
    mlpwi_0: Annotated[Placement, _CUSTOM]
    mlpwi_1: Annotated[Placement, _CUSTOM]
    mlpwo: Annotated[Placement, _CUSTOM]
    query_proj: Annotated[Placement, _CUSTOM]
    key_proj: Annotated[Placement, _CUSTOM]
    value_proj: Annotated[Placement, _CUSTOM]
    qkv_proj: Annotated[Placement, _CUSTOM]
    out_proj: Annotated[Placement, _CUSTOM]
    optimizer_memory_host_offload: bool

    def placements(self) -> dict[str, str]:
        """The tensors that `remat_policy=custom` is asked to treat specially."""
        usual = {"decoder_layer_input": "device"}
        return {
            name: place
            for name, place in self
            if name != "remat_policy" and place in ("device", "offload") and place != usual.get(name)
        }
