"""The model families. Each module here holds one, or a close group, in up to two dicts.

`FAMILIES` has a `Family` for each value of `decoder_block`, and `ARCHITECTURES` an `hf.Architecture` for each
`model_type` of Hugging Face. A family only chooses among the options of the one decoder block.
"""

import dataclasses
from typing import Any, Literal

from MaxText.errors import Refusal
from MaxText.model import registry
from MaxText.model.families.hf import Architecture
from MaxText.pyconfig.sections.model import ModelKeys, Reach

# An export takes the first architecture that fits. These are tried first, so that a new one changes no export.
_EXPORT_ORDER = (
    "llama", "mistral", "mixtral", "qwen3", "gemma", "gemma2", "gpt2", "gpt_neox", "deepseek_v2", "deepseek_v3",
    "qwen2", "qwen3_moe", "qwen3_next", "olmo2", "olmo3", "smollm3", "phi3", "glm4_moe", "gemma3_text", "gpt_oss",
    "llama4_text",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Family:
    """What sets a family apart from Llama."""

    auto: dict[str, Any] = dataclasses.field(default_factory=dict)  # What `auto` means, by key.
    residual: Literal["sequential", "parallel", "parallel_shared_norm"] = "sequential"
    attention_pattern: tuple[Reach, ...] = ()
    token_mixers: tuple[str, ...] = ()  # A hybrid's pattern. `inhomogeneous_layer_cycle_interval` repeats its first.
    counts_pairs: bool = False  # Its depth counts pairs of layers.
    chunks_rotary_layers: bool = False
    fine_experts: bool = False  # Experts have a width of their own.
    shares_experts: bool = False
    ungated_experts: bool = False  # A lone activation leaves the experts without a gate.
    separates_experts: bool = False  # See `BlockSpec.separate_moe_norms`. Each expert also has a learned scale.
    scales_layers: bool = False  # A stored factor multiplies each block's output.
    has_rope_proportions: bool = False  # Otherwise every rotary pair turns, whatever those two keys say.
    drops_embeddings: bool = True
    routed_score_func: str = ""
    learns_routed_bias: bool = False  # `routed_bias` stands for `router_logit_bias`.
    activations: dict[tuple[str, ...], tuple[str, ...]] = dataclasses.field(default_factory=dict)  # Replacements.
    stored_names: dict[str, str] = dataclasses.field(default_factory=dict)  # MaxText's, where not as in Llama.


def family_of(keys: ModelKeys) -> Family:
    """Returns the family that `decoder_block` names."""
    families = registry.collect(__name__, "FAMILIES")
    if keys.decoder_block not in families:
        raise Refusal(f"decoder_block={keys.decoder_block!r:.120}: should be one of {', '.join(sorted(families))}.")
    return families[keys.decoder_block]


def architectures() -> dict[str, Architecture]:
    """Returns every architecture by its `model_type`, in the order in which an export tries them."""
    found = registry.collect(__name__, "ARCHITECTURES")
    return {kind: found[kind] for kind in _EXPORT_ORDER} | dict(found)
