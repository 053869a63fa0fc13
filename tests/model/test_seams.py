"""The layer pattern, the weights' roles, and what every registered mixer, family and optimizer must keep."""

import math

import pytest

from MaxText.errors import Refusal
from MaxText.model.families import architectures, family_of
from MaxText.model.mixers import mixers
from MaxText.model.pattern import LayerKind, group_layers
from MaxText.pytrees import flat
from tests import kit


@pytest.mark.parametrize("layers", [range(0), range(2), range(6), range(7), range(1, 9), range(5, 6)], ids=str)
def test_a_pattern_gives_each_layer_its_block_in_at_most_two_groups(layers):
    groups = group_layers("layers", "abc" * 3, layers, str, fixed_suffixes=["_0", "_1", "_2"])
    blocks = [block for group in groups for _, block in group.pattern * group.repeats]
    assert blocks == ["abc"[layer % 3] for layer in layers]
    assert all(suffix == f"_{'abc'.index(block)}" for group in groups for suffix, block in group.pattern)
    assert len({group.name for group in groups}) == len(groups) <= 2


@pytest.mark.parametrize(
    ("pattern", "compiled"),
    [
        ("M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-", 13),
        ("MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", 14),
        ("GG*GG*GG*G*", 8),  # Released checkpoints hold such a pattern as runs.
    ],
)
def test_an_irregular_pattern_is_grouped_by_the_stretches_that_repeat(pattern, compiled):
    names = {"M": "mamba2", "G": "gated_delta_net", "*": "attention", "-": "none", "E": "none"}
    kinds = [LayerKind(names[letter], "global", False, has_experts=letter == "E") for letter in pattern]
    groups = group_layers("layers", kinds, range(len(kinds)), lambda kind: kind)
    assert [block for group in groups for _, block in group.pattern * group.repeats] == kinds
    assert sum(len(group.pattern) for group in groups) == compiled


@pytest.mark.parametrize("layer_axis", [0, 1])
def test_each_weight_knows_its_role_and_its_fan_in_and_fan_out(layer_axis):
    keys = {"fused_qkv": True, "fused_mlp": True, "base_num_kv_heads": 4, "head_dim": 6, "attention_bias": True}
    keys |= {"num_experts": 4, "first_num_dense_layers": 1, "routed_bias": True, "param_scan_axis": layer_axis}
    weights = flat(kit.job(**keys).model.weights)
    expected = {
        "token_embedder/embedding": ("embedding", 264, 32),
        "decoder/logits_dense/kernel": ("head", 32, 264),
        "decoder/dense_layers/self_attention/qkv_proj/kernel": ("matrix", 32, 24),
        "decoder/dense_layers/self_attention/out/kernel": ("matrix", 24, 32),
        "decoder/dense_layers/mlp/wi/kernel": ("matrix", 32, 48),
        "decoder/moe_layers/MoeBlock_0/wo": ("matrix", 48, 32),
        "decoder/moe_layers/MoeBlock_0/gate/kernel": ("router", 32, 4),
    }
    for name, description in expected.items():
        weight = weights[name]
        fan_in = math.prod(weight.stored_shape[axis] for axis in weight.stored_input_axes)
        fan_out = math.prod(weight.stored_shape[axis] for axis in weight.stored_output_axes)
        assert (weight.role, fan_in, fan_out) == description, name
    vectors = {name for name, weight in weights.items() if weight.role == "vector"}
    assert vectors == {name for name in weights if name.endswith(("scale", "bias"))}


@pytest.mark.parametrize("name", [name for name in mixers(kit.config()) if name != "none"])
def test_a_mixer_counts_the_weights_that_it_declares_and_has_one_kind_of_cache(name):
    model = kit.job(token_mixers=[name]).model
    mixer = model.spec.mixers[0]
    weights = flat(model.weights["decoder"]["layers"][mixer.stored_name]).values()
    assert mixer.name == name
    assert mixer.cost(32, 16).weights == sum(math.prod(weight.shape) for weight in weights if weight.role == "matrix")
    assert bool(mixer.state) != bool(mixer.cached_shapes)


def test_every_architecture_names_a_family_and_only_keys_that_exist():
    config = kit.config()
    for kind, architecture in architectures().items():
        keys = architecture.keys.keys() | {key for key, _ in architecture.fields.values()}
        family = family_of(config.model.model_copy(update=architecture.keys))
        assert keys | family.auto.keys() <= config.flat().keys(), kind


@pytest.mark.parametrize(("key", "known"), [("decoder_block", "llama2"), ("opt_type", "adamw")])
def test_an_unknown_name_is_refused_with_those_that_are_registered(key, known):
    with pytest.raises(Refusal, match=f"{key}='lama': should be one of .*{known}"):
        kit.job(**{key: "lama"})
