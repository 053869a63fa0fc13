"""Softmax self-attention. `softmax.py` has what grouped-query and multi-head latent attention share."""

from MaxText.model.mixers.attention import grouped, latent
from MaxText.model.mixers.attention.grouped import HF_PARTS, QKV
from MaxText.model.mixers.attention.latent import HF_LATENT_PARTS
from MaxText.model.mixers.attention.softmax import CHUNKED, FULL, SLIDING, AttentionSpec, must_scale_queries
from MaxText.model.pattern import Layer

__all__ = ["CHUNKED", "FULL", "HF_LATENT_PARTS", "HF_PARTS", "QKV", "SLIDING", "must_scale_queries"]


def build(layer: Layer, borrows: bool = False) -> AttentionSpec:
    """With `borrows`, the layer takes its keys and values, or its choice of keys, from an earlier one."""
    variant = latent if layer.keys.attention_type == "mla" else grouped
    return variant.build(layer, borrows)


MIXERS = {"attention": build}
