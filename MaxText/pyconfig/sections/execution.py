"""How the model is run: kernels, and what stays in memory."""

from typing import Literal

from MaxText.errors import Refusal
from MaxText.pyconfig.section import AutoBool, Positive, Section
from MaxText.pyconfig.traits import Trait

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


class AttentionKeys(Section):
    """The attention kernel and its tuning."""

    traits = {Trait.COMPILED}

    attention: Literal[
        "autoselected", "flash", "dot_product", "blockwise", "splash", "sage", "cudnn_flash_te", "tokamax"
    ]
    context_parallel_strategy: Literal["auto", "all_gather", "ulysses", "ring"]
    sa_block_q: Positive
    sa_block_kv: Positive
    sa_block_kv_compute: Positive
    sa_block_q_dkv: Positive
    sa_block_kv_dkv: Positive
    sa_block_kv_dkv_compute: Positive
    sa_block_q_dq: Positive
    sa_block_kv_dq: Positive
    sa_use_fused_bwd_kernel: bool
    sa_q_layout: SplashLayout
    sa_k_layout: SplashLayout
    sa_v_layout: SplashLayout


class ExpertKernelKeys(Section):
    """How the routed experts are stored on the mesh and multiplied."""

    traits = {Trait.COMPILED}

    grouped_matmul: Literal["auto", "loop", "batched", "pallas", "tokamax"]
    expert_exchange: Literal["auto", "padded", "ragged"]
    shard_exp_on_fsdp: bool


class MemoryKeys(Section):
    """What the backward pass keeps, computes again, or offloads to the host."""

    scan_layers: AutoBool
    remat_policy: RematPolicy
    decoder_layer_input: Literal["device", "offload"]
    context: Placement
    mlpwi: Placement
    mlpwi_0: Placement
    mlpwi_1: Placement
    mlpwo: Placement
    query_proj: Placement
    key_proj: Placement
    value_proj: Placement
    qkv_proj: Placement
    out_proj: Placement
    optimizer_memory_host_offload: bool

    def placements(self) -> dict[str, str]:
        """The tensors that `remat_policy=custom` is asked to treat specially."""
        usual = {"decoder_layer_input": "device"}
        return {
            name: place
            for name, place in self
            if name != "remat_policy" and place in ("device", "offload") and place != usual.get(name)
        }

    def check(self) -> None:
        if self.remat_policy != "custom" and (placed := self.placements()):
            listed = " ".join(f"{name}={place}" for name, place in placed.items())
            raise Refusal(f"{listed} has no effect under remat_policy={self.remat_policy}. Add remat_policy=custom.")
