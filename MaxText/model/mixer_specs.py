"""Turns the keys of a layer's token mixer into its spec. The family has settled their `auto`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal

from MaxText.errors import Refusal
from MaxText.model.pattern import LayerKind
from MaxText.model.rope import rope_spec
from MaxText.model.spec import AttentionSpec, DeltaNetSpec, LatentSpec, MixerSpec, PluggedInSpec, TemperatureSpec
from MaxText.model.user_mixer import Mixer
from MaxText.pyconfig.sections.model import ModelKeys, PositionKeys

MixerMakers = Mapping[str, Callable[[int], Mixer]]  # By name, each plug-in's mixer as a function of the width.
BUILT_IN_MIXERS = ("attention", "gated_delta_net")


def mixer_spec(
    kind: LayerKind, keys: ModelKeys, positions: PositionKeys, plugged_in: MixerMakers, embed: int, head_scale: int
) -> MixerSpec:
    """Returns the mixer of a layer of this kind. `head_scale` multiplies the number of heads."""
    if kind.mixer == "attention":
        return _attention(kind, keys, positions, head_scale)
    if kind.mixer in plugged_in:
        return _plugged_in(kind.mixer, plugged_in[kind.mixer](embed), embed)
    if kind.mixer == "gated_delta_net":
        return _delta_net(keys, head_scale)
    raise Refusal(
        f"token_mixers names {kind.mixer}, but the mixers are: {', '.join([*BUILT_IN_MIXERS, *plugged_in])}. "
        "Add the plug-in that brings it to plugins."
    )


def _attention(kind: LayerKind, keys: ModelKeys, positions: PositionKeys, head_scale: int) -> AttentionSpec:
    heads = keys.base_num_query_heads * head_scale
    kv_heads = keys.base_num_kv_heads * head_scale
    head_dim = keys.head_dim
    latent = None
    if keys.attention_type == "mla":
        if keys.use_qk_norm or keys.fused_qkv:
            raise Refusal(
                "attention_type=mla has its own projections and norms. Set use_qk_norm and fused_qkv to false."
            )
        latent = LatentSpec(keys.q_lora_rank, keys.kv_lora_rank, keys.qk_rope_head_dim, keys.v_head_dim)
        head_dim = keys.qk_nope_head_dim + keys.qk_rope_head_dim
        kv_heads = heads
    if keys.fused_qkv and kv_heads != heads:
        raise Refusal(
            f"fused_qkv stores equally many query and kv heads, but there are {heads} and {kv_heads}. "
            "Set fused_qkv=false."
        )
    if keys.fold_query_scale and must_scale_queries(keys):
        raise Refusal(
            "QK norm, MLA and query_pre_attn_scalar scale their queries at run time. Set fold_query_scale=auto."
        )

    query_scale = (keys.query_pre_attn_scalar or head_dim) ** -0.5
    rope = None
    if positions.use_rope and kind.rotary:
        rope = rope_spec(positions, latent.rotary_dim if latent else head_dim, kind.reach == "local_sliding")
    if rope and latent:  # DeepSeek applies YaRN's correction to the whole head.
        query_scale *= rope.amplitude**2
        rope = dataclasses.replace(rope, amplitude=1.0)
    temperature = None
    if keys.temperature_tuning and not rope:
        temperature = TemperatureSpec(keys.temperature_tuning_scale, keys.temperature_tuning_interval)
    windows = {"global": 0, "local_sliding": keys.sliding_window_size, "chunk": keys.chunk_attn_window_size}
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=rope,
        query_scale=None if keys.fold_query_scale else query_scale,
        fused=keys.fused_qkv,
        bias=bool(keys.attention_bias),
        output_bias=bool(keys.attention_output_bias),
        qk_norm=_qk_norm(keys, is_rotary=rope is not None),
        window=windows[kind.reach],
        chunked=kind.reach == "chunk",
        sinks=keys.attention_sink,
        output_gate=bool(keys.attention_output_gate),
        temperature=temperature,
        soft_cap=keys.attn_logits_soft_cap,
        dropout_rate=keys.attention_dropout_rate,
        latent=latent,
    )


def must_scale_queries(keys: ModelKeys) -> bool:
    """Whether the scale of the scores cannot be kept in the query weights."""
    return bool(keys.use_qk_norm or keys.attention_type == "mla" or keys.query_pre_attn_scalar)


def _qk_norm(keys: ModelKeys, is_rotary: bool) -> Literal["", "head", "all_heads", "weightless"]:
    assert keys.qk_norm_type != "auto"
    if not keys.use_qk_norm or (keys.qk_norm_type == "weightless" and not is_rotary):
        return ""
    return keys.qk_norm_type


def _delta_net(keys: ModelKeys, head_scale: int) -> DeltaNetSpec:
    if keys.gdn_num_value_heads % keys.gdn_num_key_heads:
        raise Refusal(
            f"gdn_num_key_heads={keys.gdn_num_key_heads} does not divide "
            f"gdn_num_value_heads={keys.gdn_num_value_heads}. Set it to a divisor."
        )
    return DeltaNetSpec(
        key_heads=keys.gdn_num_key_heads * head_scale,
        value_heads=keys.gdn_num_value_heads * head_scale,
        key_dim=keys.gdn_key_head_dim,
        value_dim=keys.gdn_value_head_dim,
        convolution=keys.gdn_conv_kernel_dim,
        chunk=keys.gdn_chunk_size,
    )


def _plugged_in(name: str, mixer: Mixer, embed: int) -> PluggedInSpec:
    if not isinstance(mixer, Mixer):
        raise Refusal(f"The mixer {name} is {mixer!r:.60}. Make it an instance of a subclass of api.Mixer.")
    return PluggedInSpec(name, embed, mixer.window, mixer)
