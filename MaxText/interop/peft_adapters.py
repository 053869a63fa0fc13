"""Adapters as PEFT stores them: for each of `transformers`' linear modules, a `lora_A` and a `lora_B`."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from MaxText import pytrees
from MaxText.errors import Refusal
from MaxText.interop.hf_config import HfConfig
from MaxText.interop.hf_files import ADAPTER_CONFIG, Source
from MaxText.interop.hf_links import Link, links
from MaxText.interop.hf_tensors import Tensors
from MaxText.model.families import architectures
from MaxText.model.lora import DOWN, UP, Adapters
from MaxText.model.spec import ModelSpec
from MaxText.model.transformer import Transformer
from MaxText.model.weights import WeightSpec

_PREFIX = "base_model.model."
_TENSOR = re.compile(r"(?P<prefix>base_model\.model\.|)(?P<module>.+)\.lora_[AB]\.weight")
_INNER = ".base_layer"  # Ends the name of a module's first adapted parameter, where it has two.
# Settings under which an adapter is more than a sum of two factors' product and the unchanged weights.
_OTHER_METHODS = (
    "use_dora",
    "lora_bias",
    "use_qalora",
    "use_bdlora",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
# The weight that holds each of these projections where they are fused, or where a layer has no gate.
_FUSED_IN = {"query": "qkv_proj", "key": "qkv_proj", "value": "qkv_proj", "wi_0": "wi", "wi_1": "wi"}
_MERGE_IT = "Merge it in PEFT with merge_and_unload, and load the merged model."

Arrays = dict[str, np.ndarray]
_Pair = tuple[np.ndarray, np.ndarray]  # A module's lora_A and lora_B.


class Factors(NamedTuple):
    """One module's adapter. It adds `scale * up @ down` to the module's [outputs, inputs]."""

    down: np.ndarray  # [rank, inputs]
    up: np.ndarray  # [outputs, rank]
    alpha: float
    is_stabilized: bool  # The scale follows the root of the rank.

    @property
    def scale(self) -> float:
        return self.alpha / len(self.down) ** (0.5 if self.is_stabilized else 1)


def settings(source: Source) -> dict[str, Any]:
    """Returns the fields of an adapter's config. Any method but plain LoRA is refused."""
    fields = source.adapter_config()
    if fields is None:
        raise Refusal(f"{source.location} has no {ADAPTER_CONFIG}. Name the folder that PEFT's save_pretrained wrote.")
    others = [name for name in _OTHER_METHODS if fields.get(name)]
    if fields.get("peft_type", "LORA") != "LORA":
        others.append(f"peft_type={fields['peft_type']}")
    start = fields.get("init_lora_weights")
    if str(start).lower().startswith(_CHANGE_THE_BASE):
        others.append(f"init_lora_weights={start}")
    if others:
        raise Refusal(f"{source.location} has {others[0]}, and only plain LoRA is read. {_MERGE_IT}")
    return {"r": 8, "lora_alpha": 8} | fields


def read(source: Source, spec: ModelSpec, theirs: HfConfig) -> dict[str, Factors]:
    """Returns an adapter's factors, by module."""
    fields = settings(source)
    files = source.adapter_tensors()
    modules = []
    for name in files.names:
        match = _TENSOR.fullmatch(name)
        if not match:
            raise Refusal(f"{source.location} holds {name}, which is no linear module's LoRA factor. {_MERGE_IT}")
        modules.append((match["prefix"], match["module"]))
    if not modules:
        raise Refusal(f"{source.location} holds no LoRA factors. Save it again.")
    found: dict[str, Factors] = {}
    for prefix, module in dict.fromkeys(modules):
        down, up = _pair(source, files, prefix + module)
        factors = Factors(down, up, _alpha(fields, module), bool(fields.get("use_rslora")))
        is_stacked = spec.moe and module.removesuffix(_INNER).endswith(".experts")
        found |= dict(_by_expert(fields, module, factors, spec, theirs)) if is_stacked else {module: factors}
    return found


def module_pattern(source: Source) -> str:
    """Returns a `lora_module_path` that finds our matrices for the adapter's modules, in any architecture."""
    matches = filter(None, map(_TENSOR.fullmatch, source.adapter_tensors().names))
    modules = {re.sub(r"\.\d+\.", ".{}.", match["module"].removesuffix(_INNER)) for match in matches}
    names_by_part = collections.defaultdict(set)
    if any(module.endswith(".experts") for module in modules):
        names_by_part["MoeBlock_0"] = {"wi_0", "wi_1", "wo"}
    for architecture in architectures().values():
        for ours, theirs in architecture.parts.items():
            part, _, name = ours.partition("/")
            if name and any(module.endswith(f".{theirs}") for module in modules):
                names_by_part[part] |= {name, _FUSED_IN.get(name, name)}
    return "|".join(rf"{part}\w*/({'|'.join(sorted(names))})\b" for part, names in sorted(names_by_part.items()))


def fill(
    ours: Arrays, factors: Mapping[str, Factors], model: Transformer, theirs: HfConfig, adds_modules: bool
) -> set[str]:
    """Writes factors into the model's new adapters. Returns the names of the matrices that they belong to.

    Our adapters span all layers at one rank. Wherever PEFT's has no module, or a lower rank, both factors are zero,
    so that neither ever gets a gradient. Only with `adds_modules`, or a higher rank than any of PEFT's, do those
    places keep their random first factor, and train.
    """
    assert model.adapters is not None
    adds_rank = model.adapters.rank > max(len(pair.down) for pair in factors.values())
    fresh = {name: array.copy() for name, array in ours.items()}
    if not adds_modules:
        for array in ours.values():
            array.fill(0)
    weights = pytrees.flat(model.weights)
    by_module = _links_by_module(model, theirs)
    usual = theirs.architecture.usual_names(f"{module}.weight" for module in factors)
    filled = set()
    for name, stored in usual.items():
        module = stored.removesuffix(".weight")
        down, up, *_ = factors[module]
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
            own_down[...] = _pieces(fresh, link, weights[link.path])[0] if adds_rank else 0
            own_down[..., :rank] = down.T.reshape(*link.inputs, rank)
            own_up[:rank] = from_rank.read(up) * (factors[module].scale / model.adapters.scale)
            filled.add(link.path)
    return filled


def write(ours: Arrays, model: Transformer, theirs: HfConfig, text_model_prefix: str) -> tuple[dict[str, Any], Arrays]:
    """Returns the fields of adapter_config.json and the tensors, for the model's adapters.

    `text_model_prefix` stands for `model.` in the names of the base's modules.
    """
    assert model.adapters is not None
    rank = model.adapters.rank
    weights = pytrees.flat(model.weights)
    by_module = {
        re.sub(r"^model\.", text_model_prefix, module): own_links
        for module, own_links in _links_by_module(model, theirs).items()
    }
    factors = {}
    for module, own_links in by_module.items():
        downs = []
        ups = []
        # Where one of their modules joins several of our matrices, its rank is the sum of theirs.
        for link in own_links:
            if link.path + DOWN in ours:
                _check_peft_takes(module, theirs)
                down, up = _pieces(ours, link, weights[link.path])
                from_rank = _from_rank(link, rank)
                downs.append(down.reshape(-1, rank).T)
                ups.append(np.zeros(from_rank.their_shape, np.float32))
                from_rank.write(ups[-1], up)
        if any(factor.any() for factor in downs + ups):  # `fill` leaves zeros for a module that has no adapter.
            factors[module] = (np.concatenate(downs), np.concatenate(ups, axis=1))
    counts = {module: len(down) // rank for module, (down, _) in factors.items()}
    stacked = {module for module in by_module if by_module[module][0].entries}
    parameters = {".".join(module.split(".")[-3:-1]): counts.pop(module) for module in sorted(stacked & counts.keys())}
    if theirs.architecture.peft_swaps_experts:
        factors |= {module: (up.T, down.T) for module, (down, up) in factors.items() if module in stacked}
    tensors = {}
    for module, pair in _with_experts_stacked(factors, stacked).items():
        for letter, factor in zip("AB", pair, strict=True):
            tensors[f"{_PREFIX}{module}.lora_{letter}.weight"] = np.ascontiguousarray(factor)
    modules = [module for module in by_module if module not in stacked]
    fields = _fields(model.adapters, counts, parameters, modules, theirs)
    if text_model_prefix != "model.":  # The vision model has modules of the same short names.
        fields["target_modules"] = sorted(counts)
    return fields, tensors


def _check_peft_takes(module: str, theirs: HfConfig) -> None:
    architecture = theirs.architecture
    for part in architecture.peft_refuses:
        if module.endswith(architecture.parts[part]):
            raise Refusal(
                f"PEFT takes no adapter for {architecture.parts[part]} of {architecture.name}.\n"
                f"Export the merged model, or train with a lora_module_path that leaves out {part}."
            )


def _with_experts_stacked(factors: Mapping[str, _Pair], stacked: set[str]) -> dict[str, _Pair]:
    """Joins the factors of a stacked parameter's experts, and names them as PEFT does."""
    by_parameter = collections.defaultdict(list)
    for module in filter(stacked.__contains__, factors):
        by_parameter[module.rpartition(".")[0]].append(factors[module])
    named = {module: pair for module, pair in factors.items() if module not in stacked}
    for parameter, pairs in by_parameter.items():
        module, _, kind = parameter.rpartition(".")
        is_inner = kind != "down_proj" and f"{module}.down_proj" in by_parameter
        downs, ups = zip(*pairs, strict=True)
        named[module + _INNER * is_inner] = (np.concatenate(downs), np.stack(ups, axis=-1).reshape(len(ups[0]), -1))
    return named


def _fields(
    adapters: Adapters,
    counts: Mapping[str, int],
    parameters: Mapping[str, int],
    modules: list[str],
    theirs: HfConfig,
) -> dict[str, Any]:
    """`counts` and `parameters` have how many of our adapters each adapted module, and each stacked expert, holds."""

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
    joined = {name: count for name, count in (targets | dict(parameters)).items() if count > 1}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": adapters.rank,
        "lora_alpha": adapters.alpha,
        "target_modules": sorted(targets),
        **({"target_parameters": sorted(parameters)} if parameters else {}),
        "rank_pattern": {name: count * adapters.rank for name, count in joined.items()},
        "alpha_pattern": {name: count * adapters.alpha for name, count in joined.items()},
        "fan_in_fan_out": theirs.architecture.inputs_first,
        "inference_mode": True,
    }


def _pair(source: Source, files: Tensors, module: str) -> tuple[np.ndarray, np.ndarray]:
    names = (f"{module}.lora_A.weight", f"{module}.lora_B.weight")
    for name in names:
        fault = files.fault(name) if name in files.names else "not stored"
        if fault:
            raise Refusal(f"{name} of {source.location}: {fault}. Fetch or save it again.")
    down, up = (files.read(name).astype(np.float32) for name in names)
    return down, up


def _alpha(fields: Mapping[str, Any], module: str, parameter: str = "") -> float:
    """PEFT takes a module's alpha from the first pattern that matches the end of its name."""
    name = f"{module.removesuffix(_INNER)}.{parameter}" if parameter else module
    patterns = fields.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
    return next(matching, fields["lora_alpha"])


def _by_expert(
    fields: Mapping[str, Any], module: str, stacked: Factors, spec: ModelSpec, theirs: HfConfig
) -> Iterator[tuple[str, Factors]]:
    """Yields each expert's factors. `transformers` 5 holds all experts in two parameters, and PEFT adapts those."""
    assert spec.moe is not None
    experts = spec.moe.experts
    downs = stacked.down.reshape(experts, -1, stacked.down.shape[1])  # [experts, rank, inputs]
    ups = stacked.up.reshape(len(stacked.up), -1, experts)  # [outputs, rank, experts]
    if theirs.architecture.peft_swaps_experts:
        downs, ups = ups.T, downs.T
    inputs = tuple(f"wi_{index}" for index in range(len(spec.moe.activations)))
    inward_name = "gate_up_proj" if len(inputs) == 2 else "up_proj"
    is_inward = (downs.shape[2], len(ups)) == (spec.moe.latent or spec.embed, len(inputs) * spec.moe.hidden)
    if is_inward and len(ups) == downs.shape[2] and len(inputs) == 1:  # Both parameters have this shape.
        is_inward = module.endswith(_INNER) or "down_proj" not in str(fields.get("target_parameters"))
    alpha = _alpha(fields, module, inward_name if is_inward else "down_proj")
    layer = re.split(r"(?<=\d)\.", module)[0]  # Up to the layer's number.
    ours = inputs if is_inward else ("wo",)
    if theirs.architecture.stacks_experts:
        for expert in range(experts):
            name = f"{layer}.{theirs.architecture.parts[f'MoeBlock_0/{ours[0]}']}.{expert}"
            yield name, stacked._replace(down=downs[expert], up=ups[..., expert], alpha=alpha)
        return
    for matrix, own_ups in zip(ours, np.split(ups, len(ours)), strict=True):
        for expert in range(experts):
            name = f"{layer}.{theirs.architecture.parts[f'MoeBlock_0/{matrix}'].format(expert)}"
            yield name, stacked._replace(down=downs[expert], up=own_ups[..., expert], alpha=alpha)


def _links_by_module(model: Transformer, theirs: HfConfig) -> dict[str, list[Link]]:
    """Returns the links of the layers' matrices. A stacked expert has its parameter's name and a number."""
    weights = pytrees.flat(model.weights)
    by_module = collections.defaultdict(list)
    for link in links(model, theirs):
        if weights[link.path].is_layer_matrix:
            expert = f".{link.entry}" if link.entries else ""
            by_module[link.name.removesuffix(".weight") + expert].append(link)
    return dict(by_module)


def _from_rank(link: Link, rank: int) -> Link:
    """Returns the link of the second factor, which has the outputs of the matrix, with their order and their gain."""
    return dataclasses.replace(link, inputs=(rank,), inputs_first=False, entry=None, entries=0)


def _pieces(ours: Arrays, link: Link, weight: WeightSpec) -> tuple[np.ndarray, np.ndarray]:
    """Returns views [*inputs, rank] and [rank, *outputs] of the factors of a link's piece."""
    within_layer = list(link.index)
    layer = within_layer.pop(weight.layer_axis)
    index = (layer, *(within_layer[axis] for axis in weight.batch_axes))
    down, up = (np.moveaxis(ours[link.path + factor], weight.layer_axis, 0)[index] for factor in (DOWN, UP))
    return down, up
