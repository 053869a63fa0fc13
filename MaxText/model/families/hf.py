"""How a family describes its Hugging Face form: the fields of its config.json, and the names of its tensors."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from MaxText.errors import Refusal
from MaxText.model.families.files import FileNames
from MaxText.model.mixers.attention import CHUNKED, FULL, HF_PARTS, SLIDING
from MaxText.model.pattern import shortest_period
from MaxText.model.spec import ModelSpec
from MaxText.model.weights import Joined
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.sections.model import ExpertKeys

Fields = Mapping[str, Any]  # The content of a config.json.
Keys = dict[str, Any]
# For fields of a config.json: our key for each, and the value that `transformers` takes if the field is absent.
FieldTable = dict[str, tuple[str, Any]]

_KEYS = {
    "n_routed_experts": "num_experts",
    "num_local_experts": "num_experts",
    "moe_intermediate_size": "base_moe_mlp_dim",
    "n_shared_experts": "shared_experts",
    "first_k_dense_replace": "first_num_dense_layers",
    "n_group": "n_routing_groups",
    "topk_group": "topk_routing_group",
}
BIAS: FieldTable = {"attention_bias": ("attention_bias", False)}
EXPERT_INPUTS = ("MoeBlock_0/wi_0", "MoeBlock_0/wi_1")
_REACHES = {FULL: "global", SLIDING: "local_sliding", CHUNKED: "chunk"}


def sizes(vocab: int, width: int, mlp: int, layers: int, heads: int, tied: bool = False) -> FieldTable:
    return {
        "vocab_size": ("vocab_size", vocab),
        "hidden_size": ("base_emb_dim", width),
        "intermediate_size": ("base_mlp_dim", mlp),
        "num_hidden_layers": ("base_num_decoder_layers", layers),
        "num_attention_heads": ("base_num_query_heads", heads),
        "tie_word_embeddings": ("logits_via_embedding", tied),
        "attention_dropout": ("attention_dropout_rate", 0.0),
    }


def gqa(kv_heads: int | None, head_dim: int | None, epsilon: float = 1e-6) -> FieldTable:
    return {
        "num_key_value_heads": ("base_num_kv_heads", kv_heads),
        "head_dim": ("head_dim", head_dim),
        "rms_norm_eps": ("normalization_layer_epsilon", epsilon),
    }


def window(size: int | None) -> FieldTable:
    return {"sliding_window": ("sliding_window_size", size)}


def named(**defaults: Any) -> FieldTable:
    """Returns these fields. Each has the key of its own name, unless `_KEYS` has another."""
    return {field: (_KEYS.get(field, field), value) for field, value in defaults.items()}


def feed_forward(ours: str, theirs: str) -> dict[str, str]:
    """Returns the names of a gated feed-forward layer's three matrices."""
    return {
        f"{ours}/{part}": f"{theirs}.{name}_proj" for part, name in (("wi_0", "gate"), ("wi_1", "up"), ("wo", "down"))
    }


def stacked_experts(module: str) -> dict[str, str]:
    return {
        **dict.fromkeys(EXPERT_INPUTS, f"{module}.experts.gate_up_proj"),
        "MoeBlock_0/wo": f"{module}.experts.down_proj",
        "MoeBlock_0/gate": f"{module}.router",
    }


# Their module's name for each of ours. Those with a layer's index or an expert's have `{}` in its place.
# An entry for one weight of a module, such as `MoeBlock_0/gate/bias`, has its tensor's whole name.
LLAMA_PARTS = HF_PARTS | {
    "embedding": "model.embed_tokens",
    "decoder_norm": "model.norm",
    "logits_dense": "lm_head",
    "layer": "model.layers.{}",
    "pre_self_attention_layer_norm": "input_layernorm",
    "post_self_attention_layer_norm": "post_attention_layernorm",
    "mlp/wi_0": "mlp.gate_proj",
    "mlp/wi_1": "mlp.up_proj",
    "mlp/wo": "mlp.down_proj",
}
ROUTED_PARTS = LLAMA_PARTS | feed_forward("MoeBlock_0", "mlp.experts.{}") | {"MoeBlock_0/gate": "mlp.gate"}
MIXTRAL_EXPERTS = {
    "MoeBlock_0/gate": "block_sparse_moe.gate",
    "MoeBlock_0/wi_0": "block_sparse_moe.experts.{}.w1",
    "MoeBlock_0/wi_1": "block_sparse_moe.experts.{}.w3",
    "MoeBlock_0/wo": "block_sparse_moe.experts.{}.w2",
}
POST_NORMS = {"post_self_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}


def require(supported: Any, fields: Fields, field: str) -> None:
    if not supported:
        raise Refusal(f"config.json has {field}={fields.get(field)!r:.80}, which is not supported.")


def layers(keys: Keys) -> range:
    return range(keys["base_num_decoder_layers"])


def every(interval: int, keys: Keys) -> list[int]:
    """Returns the last layer of each interval."""
    return list(layers(keys)[interval - 1 :: interval])


def interval(fields: Fields, field: str, usual: int) -> int:
    value = fields.get(field, usual)
    require(isinstance(value, int) and value > 0, fields, field)
    return value


def numbers(fields: Fields, field: str) -> list[int]:
    values = fields.get(field) or []
    require(isinstance(values, list) and all(isinstance(each, int) for each in values), fields, field)
    return values


def without(keys: Keys, *prefixes: str) -> Keys:
    return {key: value for key, value in keys.items() if not key.startswith(prefixes)}


def uniform_layers(fields: Fields, keys: Keys) -> Keys:
    """Reads a model whose layers all have a sliding window, or all have none."""
    has_window = keys.get("sliding_window_size")
    types = [SLIDING if has_window else FULL for _ in layers(keys)]
    require((fields.get("layer_types") or types) == types, fields, "layer_types")
    if has_window:
        return keys | {"attention_type": "local_sliding"}
    return keys


def layer_pattern(fields: Fields, keys: Keys, other_type: str, usually_full: Sequence[int]) -> list[str]:
    """Returns one repeat of `layer_types`. If that is absent, the layers `usually_full` have full attention."""
    types = fields.get("layer_types") or [FULL if layer in usually_full else other_type for layer in layers(keys)]
    has_each_layer = isinstance(types, list) and len(types) == len(layers(keys))
    require(has_each_layer and all(each in (FULL, other_type) for each in types), fields, "layer_types")
    return types[: shortest_period(types)]


def with_windows(fields: Fields, keys: Keys, usually_full: Sequence[int], other_type: str = SLIDING) -> Keys:
    """Adds the `attention_pattern` of a model in which some layers have windows or chunks."""
    pattern = layer_pattern(fields, keys, other_type, usually_full)
    if SLIDING in pattern:
        require(keys.get("sliding_window_size"), fields, "sliding_window")
    elif CHUNKED in pattern:
        require(keys["chunk_attn_window_size"], fields, "attention_chunk_size")
    else:
        keys = without(keys, "sliding_window_size", "chunk_attn_window_size")
    return keys | {"attention_pattern": [_REACHES[each] for each in pattern]}


def unrotated_layers(fields: Fields, keys: Keys) -> list[int]:
    is_rotary = numbers(fields, "no_rope_layers")  # Despite the name, 1 marks a rotary layer.
    if not is_rotary:
        return every(interval(fields, "no_rope_layer_interval", 4), keys)
    require(len(is_rotary) >= len(layers(keys)), fields, "no_rope_layers")
    return [layer for layer in layers(keys) if not is_rotary[layer]]


def with_unrotated(keys: Keys, unrotated: list[int]) -> Keys:
    if not unrotated:
        return keys
    if unrotated == every(unrotated[0] + 1, keys):
        return keys | {"nope_layer_interval": unrotated[0] + 1}
    return keys | {"nope_layers": unrotated}


def with_experts(fields: Fields, keys: Keys, sparse: Sequence[int], count_field: str) -> Keys:
    """Adds the keys that give experts to the layers `sparse` alone, and drops those that no layer has a use for."""
    if not sparse:
        return {key: value for key, value in keys.items() if key not in ExpertKeys.model_fields}
    require(keys["num_experts"] > 1, fields, count_field)
    if len(sparse) == len(layers(keys)):
        return keys | {"base_mlp_dim": defaults()["base_mlp_dim"]}
    if list(sparse) == list(layers(keys)[sparse[0] :]):
        return keys | {"first_num_dense_layers": sparse[0]}
    if sparse == every(sparse[0] + 1, keys):
        return keys | {"interleave_moe_layer_step": sparse[0] + 1}
    return keys | {"mlp_only_layers": [layer for layer in layers(keys) if layer not in sparse]}


def with_routing_groups(keys: Keys) -> Keys:
    """One group of experts is none."""
    if keys["n_routing_groups"] > 1:
        return keys
    return keys | {"n_routing_groups": -1, "topk_routing_group": -1}


def layer_types(spec: ModelSpec, other_type: str) -> list[str]:
    """Returns the `layer_types` that come closest to the model, of full attention and one other type."""
    return [other_type if mixer.hf_layer_type == other_type else FULL for mixer in spec.mixers]


def write_windows(fields: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """Adds `layer_types` for a class that makes a sliding mask even if no layer has a window."""
    types = layer_types(spec, SLIDING)
    if SLIDING not in types:
        fields = fields | {"sliding_window": 4096}
    return fields | {"layer_types": types}


class Multimodal(NamedTuple):
    """A multimodal model that has an architecture as its text model."""

    model_type: str
    prefix: str = "model.language_model."  # What stands for `model.` in the names of the text model's modules.
    outer_fields: tuple[str, ...] = ()  # Fields beside `text_config` that apply to the text model.


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One `model_type` of `transformers`, described in our terms."""

    name: str  # The model's class in `transformers`.
    fields: FieldTable
    keys: dict[str, Any]  # Our keys that no field settles.
    parts: dict[str, str] = dataclasses.field(default_factory=LLAMA_PARTS.copy)
    only: dict[str, Any] = dataclasses.field(default_factory=dict)  # Fields of which one value is supported.
    activation: tuple[str, str] = ("hidden_act", "silu")  # The field, and its value if it is absent.
    gated: bool = True  # The feed-forward layer has a gate beside its up projection.
    rope_theta: float | None = 10_000.0  # The value if the field is absent. None: it has no rotary positions.
    context: int = 2048  # The longest sequence, if the config does not say.
    whole_heads: bool = False  # `transformers` wants the heads to divide the width.
    zero_centered: bool = False  # Norms scale by 1 + weight.
    scales_embeddings: bool = False  # By the root of the width.
    interleaved: bool = False  # RoPE pairs neighbouring channels.
    local_rope_theta: float | None = None  # Where sliding layers have a rotation of their own: its base if absent.
    local_rope_field: str = ""  # Where `transformers` 4 keeps that base.
    rope_types: dict[str, str] | None = None  # If it has only some: the usual name for each of its spellings.
    yarn_by_halves: bool = False  # Under YaRN, imported weights keep their order. Otherwise neighbours are paired.
    query_scalar_field: str = ""  # Scales the scores in place of head_dim. The query weights make up for it.
    score_scale_field: str = ""  # The same for a field that multiplies the scores.
    idle_rope_fields: tuple[str, ...] = ()  # Rotary settings that change nothing for text.
    has_padding_idx: bool = True  # The embedding of `pad_token_id` gets no gradient.
    has_balance_loss: bool = False
    inputs_first: bool = False  # A block's matrices are [inputs, outputs].
    joined: tuple[Joined, ...] = ()
    stacks_experts: bool = False  # One tensor [experts, inputs, outputs] holds a matrix of all experts.
    stacks_outputs_first: bool = False  # That tensor is [experts, outputs, inputs] instead.
    shapes: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)  # By part: `Link.vector_shape`.
    files: FileNames = dataclasses.field(default_factory=FileNames)
    peft_refuses: tuple[str, ...] = ()  # The `parts` for which PEFT takes no adapter.
    peft_swaps_experts: bool = False  # PEFT takes the inputs of those for their outputs.
    usual: dict[str, Any] = dataclasses.field(default_factory=dict)  # If absent, the values of fields outside `fields`.
    also_read: tuple[str, ...] = ()  # Further fields that `prepare` or `read` understands.
    spellings: dict[str, str] = dataclasses.field(default_factory=dict)  # Other names of fields, with the usual one.
    aliases: tuple[str, ...] = ()  # Other model_types with the same config and tensors.
    multimodal: Multimodal | None = None
    # What the tables cannot say. `read` takes a config and the keys from the tables, checks them and returns all keys.
    read: Callable[[Fields, Keys], Keys] = uniform_layers
    # `write` takes the fields from the tables and the model, and returns all fields.
    write: Callable[[dict[str, Any], ModelSpec], dict[str, Any]] = lambda fields, spec: fields
    # For a class that keeps settings in unusual places. `prepare` moves them to where the tables and `hf_rope` look,
    # and changes nothing the second time. `restore` moves them back, for the file.
    prepare: Callable[[dict[str, Any]], dict[str, Any]] = lambda fields: fields
    restore: Callable[[dict[str, Any]], dict[str, Any]] = lambda fields: fields

    @property
    def is_latent(self) -> bool:
        """Whether its attention is multi-head latent attention (MLA)."""
        return self.keys.get("attention_type") == "mla"

    def with_usual(self, fields: Fields) -> dict[str, Any]:
        """Returns a config's fields, with the `usual` value of each that is absent or null."""
        return dict(fields) | {field: value for field, value in self.usual.items() if fields.get(field) is None}

    def usual_names(self, stored_names: Iterable[str]) -> dict[str, str]:
        """Returns the name in the files for each usual name.

        A model that was saved without its head has no prefix, and the text part of a multimodal one has a longer one.
        """
        prefix = self.parts["embedding"].partition(".")[0] + "."
        head = self.parts["logits_dense"] + ".weight"
        names = {}
        for stored in stored_names:
            name = self.files.in_class(stored).removeprefix(prefix).removeprefix("language_model.").removeprefix(prefix)
            names[head if name in (head, "lm_head.weight") else prefix + name] = stored
        return names
