"""A model of each Hugging Face type grows, and `transformers` gets the same logits from the export."""

import numpy as np
import pytest

from MaxText import api
from MaxText.interop import hf_config
from tests import kit
from tests.interop import (
    folders,
    saved_by_transformers,
    test_against_transformers,
    test_attention_families,
    test_families,
    test_hybrids,
)

MAKERS = {
    name: module.random_model
    for module in (test_against_transformers, test_families, test_hybrids, test_attention_families)
    for name in module.MODELS
    if " " not in name
}
SIZES = ("base_emb_dim", "base_mlp_dim", "base_moe_mlp_dim", "base_num_decoder_layers")
HEADS = ("base_num_query_heads", "base_num_kv_heads", "global_num_kv_heads")
# The keys that a type cannot double.
FIXED = dict.fromkeys(("olmo3", "olmo_hybrid", "minimax_m2"), HEADS)
FIXED["olmoe"] = (*HEADS, "base_emb_dim")  # Its class has no other width than that of its heads.
FIXED |= {"gemma4_text": ("base_emb_dim", "base_num_decoder_layers"), "glm_moe_dsa": ("base_num_decoder_layers",)}


@pytest.mark.peer
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MAKERS)
def test_twice_the_sizes_give_the_same_logits(name, tmp_path):
    MAKERS[name](name, tmp_path / "small")
    own = hf_config.read(folders.read(tmp_path / "small" / "config.json")).keys
    larger = {key: 2 * own[key] for key in (*SIZES, *HEADS) if own.get(key) and key not in FIXED.get(name, ())}
    with kit.on_devices(1):
        keys = {"load_parameters_path": tmp_path / "small", "base_output_directory": tmp_path, "run_name": "big"}
        big = api.grow(**keys | larger, jax_cache_dir=kit.JAX_CACHE)
    folders.export(big, tmp_path / "large")
    tokens = [list(range(3, 90, 4))]
    before, after = (np.array(saved_by_transformers.logits(tmp_path / each, tokens)) for each in ("small", "large"))
    np.testing.assert_allclose(after, before, rtol=0, atol=1e-4 * np.abs(before).max())
