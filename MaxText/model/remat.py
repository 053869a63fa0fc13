"""Which named tensors the backward pass keeps, and where."""

from collections.abc import Callable
from typing import Any

import jax

from MaxText.kernels.attention import indexing
from MaxText.model.spec import TensorCost
from MaxText.pyconfig.sections.execution import MemoryKeys

_QKV = ("query_proj", "key_proj", "value_proj")
_WI = ("mlpwi_0", "mlpwi_1")
_GROUPS = {"qkv_proj": _QKV, "mlpwi": _WI}
_KEPT = {
    "full": (),
    "save_out_proj": ("out_proj",),
    "save_qkv_proj": _QKV,
    "save_dot_except_mlp": (*_QKV, "out_proj"),
    "save_dot_except_mlpwi": (*_QKV, "out_proj", "mlpwo"),
    "save_dot_with_context_except_mlp": (*_QKV, "context", "out_proj"),
    "minimal": (*_QKV, "context", "out_proj", *_WI, "mlpwo"),
}
_OFFLOADED = {"qkv_proj_offloaded": _QKV, "minimal_offloaded": _KEPT["minimal"]}


def kept_tensors(keys: MemoryKeys) -> dict[str, str]:
    """Maps the name of each kept tensor to `device` or `offload`. Not for `remat_policy=none`, which keeps all."""
    if keys.remat_policy == "custom":
        # Groups go first, so that a tensor's own key wins.
        placements = sorted(keys.placements().items(), key=lambda item: item[0] not in _GROUPS)
        return {name: place for key, place in placements for name in _GROUPS.get(key, (key,))}
    if keys.remat_policy in _OFFLOADED:
        return dict.fromkeys(_OFFLOADED[keys.remat_policy], "offload")
    return dict.fromkeys(_KEPT[keys.remat_policy], "device")


def kept_on_device(keys: MemoryKeys) -> set[str] | None:
    """Returns the names of the tensors that stay in the device's memory, or None where all do."""
    if keys.remat_policy == "none":
        return None
    places = {"decoder_layer_input": "device"} | kept_tensors(keys)
    return {name for name, place in places.items() if place == "device"}


def projection_costs(weights: int, embed: int, qkv: tuple[int, int, int], mixed: int) -> dict[str, TensorCost]:
    """Returns the costs of a mixer's projections, given the widths of its query, key, value and mixed output."""
    flops_per_value = 2 * (weights - mixed * embed) / sum(qkv)
    costs = {name: TensorCost(width, width * flops_per_value) for name, width in zip(_QKV, qkv, strict=True)}
    return costs | {"out_proj": TensorCost(embed, 2 * mixed * embed)}


def rematerialized(function: Callable[..., Any], keys: MemoryKeys, in_loop: bool) -> Callable[..., Any]:
    """Returns the function such that its backward pass keeps what the policy names, and computes the rest again."""
    if keys.remat_policy == "none":
        return function
    kept = kept_tensors(keys)
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[indexing.KEPT, *(name for name in kept if kept[name] == "device")],
        names_which_can_be_offloaded=[name for name in kept if kept[name] == "offload"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    # A loop already keeps XLA from merging the recomputation with the forward pass.
    return jax.checkpoint(function, policy=policy, prevent_cse=not in_loop)
