"""Adapters as PEFT stores them: for each of `transformers`' linear modules, a `lora_A` and a `lora_B`."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from MaxText.checkpoint import trees
from MaxText.convert.hf_config import HfConfig
from MaxText.convert.hf_files import ADAPTER_CONFIG, Source
from MaxText.convert.hf_links import Link, links
from MaxText.convert.hf_tensors import Tensors
from MaxText.errors import Refusal
from MaxText.model.lora import DOWN, UP, Adapters
from MaxText.model.transformer import Transformer
from MaxText.model.weights import WeightSpec

_PREFIX = "base_model.model."
_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
# Settings under which an adapter is more than a sum of two factors' product and the unchanged weights.
_OTHER_METHODS = ("use_dora", "lora_bias", "use_qalora", "layer_replication", "alora_invocation_tokens", "arrow_config")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_MERGE_IT = "Merge it in PEFT with merge_and_unload, and load the merged model."

Arrays = dict[str, np.ndarray]


class Factors(NamedTuple):
    """One module's adapter. It adds `up @ down` to the module's [outputs, inputs]."""

    down: np.ndarray  # [rank, inputs]
    up: np.ndarray  # [outputs, rank], times the scale.


def settings(source: Source) -> dict[str, Any]:
    """Returns the fields of an adapter's config. Any method but plain LoRA is refused."""
    fields = source.adapter_config()
    if fields is None:
        raise Refusal(f"{source.location} has no {ADAPTER_CONFIG}. Name the folder that PEFT's save_pretrained wrote.")
    others = [name for name in _OTHER_METHODS if fields.get(name)]
    if fields.get("peft_type", "LORA") != "LORA":
        others.append(f"peft_type={fields['peft_type']}")
    if str(start := fields.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        others.append(f"init_lora_weights={start}")
    if others:
        raise Refusal(f"{source.location} has {others[0]}, and only plain LoRA is read. {_MERGE_IT}")
    return {"r": 8, "lora_alpha": 8} | fields


def read(source: Source) -> dict[str, Factors]:
    """Returns an adapter's factors, by module."""
    fields = settings(source)
    files = source.adapter_tensors()
    found = {}
    for name in files.names:
        match = _TENSOR.fullmatch(name)
        if not match:
            raise Refusal(f"{source.location} holds {name}, which is no linear module's LoRA factor. {_MERGE_IT}")
        if match["factor"] == "A":
            down, up = _pair(source, files, name)
            found[match["module"]] = Factors(down, up * _scale(fields, match["module"], rank=len(down)))
    if 2 * len(found) != len(files.names) or not found:
        raise Refusal(f"{source.location} lacks some of its LoRA factors. Fetch or save it again.")
    return found


def fill(ours: Arrays, factors: Mapping[str, Factors], model: Transformer, theirs: HfConfig) -> set[str]:
    """Writes factors into the model's new adapters. Returns the names of the matrices that they belong to.

    Those of a lower rank fill the first places. The others keep a second factor of zero, and so change nothing.
    """
    assert model.adapters is not None
    weights = trees.flat(model.weights)
    by_module = _links_by_module(model, theirs)
    usual = theirs.architecture.usual_names(f"{module}.weight" for module in factors)
    filled = set()
    for name, stored in usual.items():
        module = stored.removesuffix(".weight")
        down, up = factors[module]
        rank = len(down)
        own_links = by_module.get(name.removesuffix(".weight"))
        if not own_links:
            raise Refusal(f"The adapter has {module}, which is no matrix of this model's layers. {_MERGE_IT}")
        for link in own_links:
            if link.path + DOWN not in ours:
                raise Refusal(f"The adapter has {module}, but lora_module_path leaves out {link.path}. Widen that.")
            if rank > model.adapters.rank:
                raise Refusal(f"The adapter has rank {rank} at {module}. Set lora_rank={rank}.")
            from_rank = _from_rank(link, rank)
            if (down.shape[1], *up.shape) != (math.prod(link.inputs), *from_rank.their_shape):
                raise Refusal(f"The adapter's {module} does not fit this model. Name its base in load_parameters_path.")
            own_down, own_up = _pieces(ours, link, weights[link.path])
            own_down[..., :rank] = down.T.reshape(*link.inputs, rank)
            own_up[:rank] = from_rank.read(up) / model.adapters.scale
            filled.add(link.path)
    return filled


def write(ours: Arrays, model: Transformer, theirs: HfConfig, base: str) -> tuple[dict[str, Any], Arrays]:
    """Returns the fields of adapter_config.json and the tensors, for the model's adapters."""
    assert model.adapters is not None
    rank = model.adapters.rank
    weights = trees.flat(model.weights)
    by_module = _links_by_module(model, theirs)
    tensors = {}
    counts = {}
    for module, own_links in by_module.items():
        downs = []
        ups = []
        # Where one of their modules joins several of our matrices, its rank is the sum of theirs.
        for link in own_links:
            if link.path + DOWN in ours:
                down, up = _pieces(ours, link, weights[link.path])
                from_rank = _from_rank(link, rank)
                downs.append(down.reshape(-1, rank).T)
                ups.append(np.zeros(from_rank.their_shape, np.float32))
                from_rank.write(ups[-1], up)
        if downs:
            tensors[f"{_PREFIX}{module}.lora_A.weight"] = np.ascontiguousarray(np.concatenate(downs))
            tensors[f"{_PREFIX}{module}.lora_B.weight"] = np.concatenate(ups, axis=1)
            counts[module] = len(downs)
    return _fields(model.adapters, counts, list(by_module), base, theirs), tensors


def _fields(
    adapters: Adapters, counts: Mapping[str, int], modules: list[str], base: str, theirs: HfConfig
) -> dict[str, Any]:
    """`counts` has, for each adapted one of the `modules`, how many of our adapters it holds."""

    def target(module: str) -> str:
        """Returns the shortest end of a name that selects no module of another rank, or without an adapter."""
        for end in (module.split(".")[-1], ".".join(module.split(".")[-2:])):
            if len(counts_by_end[end]) == 1:
                return end
        return module

    counts_by_end = collections.defaultdict(set)
    for module in modules:
        for parts in (1, 2):
            counts_by_end[".".join(module.split(".")[-parts:])].add(counts.get(module))
    targets = {target(module): count for module, count in counts.items()}
    joined = {name: count for name, count in targets.items() if count > 1}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": adapters.rank,
        "lora_alpha": adapters.alpha,
        "target_modules": sorted(targets),
        "rank_pattern": {name: count * adapters.rank for name, count in joined.items()},
        "alpha_pattern": {name: count * adapters.alpha for name, count in joined.items()},
        "fan_in_fan_out": theirs.architecture.inputs_first,
        "inference_mode": True,
    }


def _pair(source: Source, files: Tensors, down_name: str) -> tuple[np.ndarray, np.ndarray]:
    names = (down_name, down_name.replace(".lora_A.", ".lora_B."))
    for name in names:
        if fault := files.fault(name) if name in files.names else "not stored":
            raise Refusal(f"{name} of {source.location}: {fault}. Fetch or save it again.")
    down, up = (files.read(name).astype(np.float32) for name in names)
    return down, up


def _scale(fields: Mapping[str, Any], module: str, rank: int) -> float:
    """PEFT takes a module's alpha from the first pattern that matches the end of its name."""
    patterns = fields.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(matching, fields["lora_alpha"]) / (math.sqrt(rank) if fields.get("use_rslora") else rank)


def _links_by_module(model: Transformer, theirs: HfConfig) -> dict[str, list[Link]]:
    """Returns the links of the layers' matrices."""
    weights = trees.flat(model.weights)
    by_module = collections.defaultdict(list)
    for link in links(model, theirs):
        if weights[link.path].is_layer_matrix:
            by_module[link.name.removesuffix(".weight")].append(link)
    return dict(by_module)


def _from_rank(link: Link, rank: int) -> Link:
    """Returns the link of the second factor, which has the outputs of the matrix, with their order and their gain."""
    return dataclasses.replace(link, inputs=(rank,), inputs_first=False)


def _pieces(ours: Arrays, link: Link, weight: WeightSpec) -> tuple[np.ndarray, np.ndarray]:
    """Returns views [*inputs, rank] and [rank, *outputs] of the factors of a link's piece."""
    within_layer = list(link.index)
    layer = within_layer.pop(weight.layer_axis)
    index = (layer, *(within_layer[axis] for axis in weight.batch_axes))
    down, up = (np.moveaxis(ours[link.path + factor], weight.layer_axis, 0)[index] for factor in (DOWN, UP))
    return down, up
