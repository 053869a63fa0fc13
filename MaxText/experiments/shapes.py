"""Models of the user's architecture at other sizes. One dial, the width, sets all the others."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from MaxText import console
from MaxText.errors import Refusal
from MaxText.model import cost
from MaxText.model.architecture import build_spec
from MaxText.model.build import build_model
from MaxText.model.pattern import shortest_period
from MaxText.model.spec import ModelSpec
from MaxText.pyconfig import Config

_NARROWEST = 16
_WIDEST = 2**15
_WIDTHS_IN_A_DOUBLING = 8
_DEPTH_POWER = 0.5  # The depth grows as this power of the width.
_FEWEST_WHOLE_HEADS = 4  # With fewer, one head more would be a jump, so the heads' size takes up the difference.
_HIDDEN_SIZES = (
    "base_mlp_dim",
    "base_moe_mlp_dim",
    "base_shared_mlp_dim",
    "moe_latent_dim",
    "q_lora_rank",
    "kv_lora_rank",
)
# Each mixer's heads, and the key of which those have to be a multiple.
_OTHER_HEADS = {"gdn_num_value_heads": "gdn_num_key_heads", "mamba_num_heads": "mamba_num_groups", "kda_num_heads": ""}
_FLOPS_PER_WEIGHT = 6


@dataclasses.dataclass(frozen=True)
class Shape:
    """One size of the architecture."""

    keys: dict[str, Any]
    config: Config
    spec: ModelSpec

    @classmethod
    def of(cls, config: Config, keys: dict[str, Any]) -> "Shape":
        with console.showing_only(lambda line: False):
            own = config.replace(**keys)
        return cls(keys, own, build_spec(own, warns=False))

    @property
    def flops_per_token(self) -> float:
        return cost.weight_flops(self.spec) + cost.attention_flops(self.spec, self.config.batch.max_target_length)

    @property
    def working_size(self) -> float:
        """The parameters of a plain model with as many FLOPs. Looked-up embeddings and idle experts do not count."""
        return self.flops_per_token / _FLOPS_PER_WEIGHT

    @functools.cached_property
    def parameters(self) -> int:
        on_one_device = dict.fromkeys((key for key in self.config.flat("mesh") if key.endswith("_parallelism")), 1)
        config = self.config.replace(**on_one_device, num_slices=-1, custom_mesh="")
        return build_model(config, jax.local_devices()[:1]).parameter_count


def family(config: Config) -> list[Shape]:
    """Returns the architecture at every width, narrowest first. Widths that it cannot have are left out."""
    if config.model.global_parameter_scale != 1:
        raise Refusal("forecast sizes the model itself. Leave global_parameter_scale out, and set the base_* keys.")
    own = Shape.of(config, {})
    keys = config.flat()
    in_use = [key for key in (*_HIDDEN_SIZES, *_OTHER_HEADS) if _shapes_the_model(own, key)]
    shapes = []
    for width in _widths():
        scale = width / own.spec.embed
        sized = {"base_emb_dim": width, "base_num_decoder_layers": _depth(own, scale)} | _heads(keys, scale)
        for key in in_use:
            sized |= _mixer_heads(keys, key, scale) if key in _OTHER_HEADS else {key: _rounded(keys[key] * scale)}
        with contextlib.suppress(Refusal):
            shapes.append(Shape.of(config, sized))
    return shapes


def nearest(shapes: Sequence[Shape], wanted: float, size_of: Callable[[Shape], float]) -> Shape:
    return min(shapes, key=lambda shape: abs(math.log(size_of(shape) / wanted)))


def _widths() -> Iterator[int]:
    width = _NARROWEST
    while width <= _WIDEST:
        yield width
        width += max(8, 2 ** (width.bit_length() - 1) // _WIDTHS_IN_A_DOUBLING)


def _rounded(size: float) -> int:
    """Returns a size near this one that matmuls and meshes divide well."""
    unit = max(8, min(2 ** int(math.log2(size)) // 16, 256)) if size >= 1 else 8
    return max(round(size / unit), 1) * unit


def _shapes_the_model(own: Shape, key: str) -> bool:
    value = own.config.flat()[key]
    return value > 0 and Shape.of(own.config, {key: 2 * value}).spec != own.spec


def _depth(own: Shape, scale: float) -> int:
    """Returns a depth that keeps the leading dense layers, and the pattern of the others whole."""
    config = own.config
    layers = config.model.base_num_decoder_layers
    if config.model.nope_layers or config.experts.mlp_only_layers or config.mesh.ici_pipeline_parallelism != 1:
        return layers
    blocks_per_layer = len(own.spec.blocks) // layers
    leading = config.experts.first_num_dense_layers if config.experts.num_experts > 1 else 0
    period = shortest_period(own.spec.blocks[leading * blocks_per_layer :], blocks_per_layer) // blocks_per_layer
    wanted = max(layers * scale**_DEPTH_POWER, min(layers, 2)) - leading
    return layers if scale == 1 else leading + period * max(round(wanted / period), 1)


def _heads(keys: dict[str, Any], scale: float) -> dict[str, int]:
    """Keeps the heads' size and the query heads of each KV head, as far as a narrow model can."""
    wanted = keys["base_num_query_heads"] * scale
    group = min(keys["base_num_query_heads"] // keys["base_num_kv_heads"], max(round(wanted), 1))
    if keys["base_num_kv_heads"] == 1:  # Multi-query attention stays so.
        group = max(round(wanted), 1)
    kv_heads = max(round(wanted / group), 1)
    heads = kv_heads * group
    head_dim = keys["head_dim"]
    has_fixed_size = keys["attention_type"] == "mla" or keys["rope_type"] == "longrope"
    if heads < _FEWEST_WHOLE_HEADS and heads != wanted and not has_fixed_size:
        head_dim = max(round(head_dim * wanted / heads / 4), 2) * 4
    return {"base_num_query_heads": heads, "base_num_kv_heads": kv_heads, "head_dim": head_dim}


def _mixer_heads(keys: dict[str, Any], key: str, scale: float) -> dict[str, int]:
    if not (groups_key := _OTHER_HEADS[key]):
        return {key: max(round(keys[key] * scale), 1)}
    groups = max(round(keys[groups_key] * scale), 1)
    return {groups_key: groups, key: groups * max(round(keys[key] * scale / groups), 1)}
