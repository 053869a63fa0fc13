"""Which Hugging Face tensor each piece of our weights is. One table of links serves import and export."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from MaxText.errors import Refusal
from MaxText.interop.hf_config import HfConfig
from MaxText.model.lora import UP
from MaxText.model.spec import MixerSpec, ModelSpec
from MaxText.model.transformer import Transformer
from MaxText.model.weights import WeightSpec
from MaxText.pytrees import flat

Index = tuple[int | slice, ...]
ByName = dict[str, np.ndarray]

_ALL = slice(None)
_QKV = ("query", "key", "value")
_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias", "logit_bias": "bias"}


class Share(NamedTuple):
    """Where a piece lies in a tensor that joins several: its outputs are cut into groups, and it has a part of each."""

    groups: int
    start: int  # Within a group.
    group_size: int


@dataclasses.dataclass(frozen=True)
class Link:
    """How a piece of one of our weights follows from one of their tensors.

    ours[index] = theirs, reshaped to [*inputs, *outputs], [..., order] * gain + offset
    """

    path: str  # Our weight.
    index: Index  # The piece of it: a layer, an expert, or one part of a fused projection.
    name: str  # Their tensor.
    inputs: tuple[int, ...]  # The sizes of the piece's input axes. A vector has none. Their tensor has them as one.
    outputs: tuple[int, ...]  # The same for its output axes.
    inputs_first: bool = False  # Their matrix is [inputs, outputs], and not PyTorch's usual [outputs, inputs].
    share: Share | None = None
    entry: int | None = None  # Their tensor stacks `entries` experts, and the piece is in this one.
    entries: int = 0
    is_convolution: bool = False  # Their tensor is [outputs, 1, inputs].
    vector_shape: tuple[int, ...] | None = None  # That of their vector, with -1 for its length, if it is not plain.
    order: Any = dataclasses.field(default_factory=lambda: _ALL)  # A permutation of the last axis.
    gain: Any = 1.0
    offset: float = 0.0

    @property
    def their_shape(self) -> tuple[int, ...]:
        inputs = math.prod(self.inputs)
        outputs = self.share.groups * self.share.group_size if self.share else math.prod(self.outputs)
        stack = (self.entries,) if self.entries else ()
        if self.vector_shape is not None:
            return tuple(outputs if size == -1 else size for size in self.vector_shape)
        if not self.inputs:
            return (*stack, outputs)
        if self.is_convolution:
            return outputs, 1, inputs
        return (*stack, inputs, outputs) if self.inputs_first else (*stack, outputs, inputs)

    def read(self, tensor: np.ndarray) -> np.ndarray:
        """Returns our piece, in float32, from their tensor, or from its `entry`."""
        piece = self._view(tensor).astype(np.float32).reshape(*self.inputs, *self.outputs)
        return piece[..., self.order] * np.float32(self.gain) + np.float32(self.offset)

    def write(self, tensor: np.ndarray, piece: np.ndarray) -> None:
        """Puts our piece into their tensor, or into its `entry`."""
        theirs = np.empty(piece.shape, np.float32)
        theirs[..., self.order] = (piece.astype(np.float32) - self.offset) / np.float32(self.gain)
        view = self._view(tensor)
        view[...] = theirs.reshape(view.shape)

    def _view(self, tensor: np.ndarray) -> np.ndarray:
        """Returns the piece's place in their tensor, inputs first. That only splits axes, so it can be written."""
        matrix = tensor if self.inputs_first else tensor.T
        if not self.share:
            return matrix
        groups, start, group_size = self.share
        return matrix.reshape(*matrix.shape[:-1], groups, group_size)[
            ..., start : start + math.prod(self.outputs) // groups
        ]


class _Piece(NamedTuple):
    """A weight, or one of the projections that are fused in it."""

    module: str  # Our name for the module that would hold it unfused, such as `self_attention/query`.
    where: Index
    outputs: tuple[int, ...]


def links(model: Transformer, theirs: HfConfig) -> list[Link]:
    """Returns the links of all weights but the multi-token prediction module's, which `transformers` does not run."""
    found = [
        *_embedding_links(model.spec, theirs),
        *_final_norm_links(model.spec, theirs),
        *_layer_input_links(model.spec, theirs),
    ]
    first_layer = 0
    for group in model.spec.groups:
        for place, (suffix, block) in enumerate(group.pattern):
            weights = flat(model.stacks[group.name].blocks[suffix].weights)
            for link in _block_links(weights, block.mixer, model.spec, theirs):
                part, _, rest = link.path.partition("/")
                path = f"decoder/{group.name}/{part}{suffix}/{rest}"
                for repeat in range(group.repeats):
                    layer = theirs.architecture.parts["layer"].format(first_layer + repeat * len(group.pattern) + place)
                    index = list(link.index)
                    index.insert(model.execution.layer_axis, repeat)
                    found.append(dataclasses.replace(link, path=path, index=tuple(index), name=f"{layer}.{link.name}"))
        first_layer += group.repeats * len(group.pattern)
    return found


def absent_tensors(spec: ModelSpec, theirs: HfConfig) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of what DeepSeek's classes always have and this model lacks. Zeros there change nothing."""
    absent: dict[str, tuple[int, ...]] = {}
    for index, block in enumerate(spec.blocks):
        layer = theirs.architecture.parts["layer"].format(index)
        if block.moe and theirs.keys.get("routed_bias") and not block.moe.biased:
            absent[f"{layer}.{_their_tensor('MoeBlock_0/gate', 'bias', theirs)}"] = (block.moe.experts,)
        if block.moe and "shared_experts" in theirs.keys and not block.mlp:
            shapes = {"gate": (0, spec.embed), "up": (0, spec.embed), "down": (spec.embed, 0)}
            absent |= {f"{layer}.mlp.shared_experts.{name}_proj.weight": shape for name, shape in shapes.items()}
    return absent


def gains_and_offsets(model: Transformer, theirs: HfConfig) -> tuple[ByName, ByName]:
    """Returns the factor and the offset by which each weight differs from theirs, if it does.

    They broadcast against the stored weight. An adapter's second factor has the gain of its matrix.
    """
    weights = flat(model.weights)
    gains: ByName = {}
    offsets: ByName = {}
    for link in links(model, theirs):
        if np.all(link.gain == 1) and not link.offset:
            continue
        weight = weights[link.path]
        shape = [1 if axis in weight.stored_input_axes else size for axis, size in enumerate(weight.stored_shape)]
        if link.path not in gains:
            gains[link.path] = np.ones(shape, np.float32)
            offsets[link.path] = np.zeros(shape, np.float32)
        gains[link.path][link.index] = link.gain
        offsets[link.path][link.index] = link.offset
    for name in [name for name in gains if name + UP in weights]:
        gains[name + UP] = _for_second_factor(gains[name], weights[name], weights[name + UP])
        offsets[name + UP] = np.zeros((), np.float32)
    return gains, offsets


def _for_second_factor(gain: np.ndarray, matrix: WeightSpec, factor: WeightSpec) -> np.ndarray:
    """The matrix's gain has size 1 on its input axes, so the other axes are in the factor's order already."""
    by_layer = np.moveaxis(gain, matrix.layer_axis, 0)
    shape = [1 if axis in factor.input_axes else size for axis, size in enumerate(factor.shape)]
    return np.moveaxis(by_layer.reshape(factor.layers, *shape), 0, factor.layer_axis)


def _embedding_links(spec: ModelSpec, theirs: HfConfig) -> Iterator[Link]:
    """Yields the links of the token table, of any position table, and of an untied head."""
    unpadded = slice(spec.vocab_size)  # Their vocabulary has no padding.
    width = (spec.embed,)

    def table(path: str, module: str, rows: int, index: Index, gain: float = 1.0) -> Link:
        name = _their_module(module, theirs) + ".weight"
        return Link(path, index, name, (rows,), width, inputs_first=True, gain=gain)

    gain = _embedding_gain(spec, theirs)
    yield table("token_embedder/embedding", "embedding", spec.vocab_size, (unpadded, _ALL), gain)
    if spec.learned_positions:
        yield table("decoder/position_embedder/embedding", "position_embedder", spec.learned_positions, (_ALL, _ALL))
    if not spec.tied_head:
        head = _their_module("logits_dense", theirs) + ".weight"
        yield Link("decoder/logits_dense/kernel", (_ALL, unpadded), head, inputs=width, outputs=(spec.vocab_size,))


def _final_norm_links(spec: ModelSpec, theirs: HfConfig) -> Iterator[Link]:
    # A tied head cannot be rescaled without the embedding, so the last norm makes up the difference.
    gain = 1 / (spec.logits_scale * theirs.keys.get("logits_scaling", 1.0))
    if spec.tied_head:
        gain /= _embedding_gain(spec, theirs)
    module = _their_module("decoder_norm", theirs)
    offset = _norm_offset(spec, theirs, gain)
    yield Link("decoder/decoder_norm/scale", (_ALL,), f"{module}.weight", (), (spec.embed,), gain=gain, offset=offset)
    if spec.norm.layer_norm:
        yield Link("decoder/decoder_norm/bias", (_ALL,), f"{module}.bias", (), (spec.embed,), gain=gain)


def _layer_input_links(spec: ModelSpec, theirs: HfConfig) -> Iterator[Link]:
    """Yields the links of the weights that make the per-layer embeddings."""
    if not spec.layer_input:
        return
    rows = spec.layer_input.rows or spec.vocab_size
    width = spec.layer_input.width
    columns = (len(spec.blocks) * width,)
    table, projection, norm = (
        _their_module(f"layer_inputs/{part}", theirs) + ".weight" for part in ("embedding", "projection", "norm")
    )
    yield Link("decoder/layer_inputs/embedding", (slice(rows), _ALL), table, (rows,), columns, inputs_first=True)
    yield Link("decoder/layer_inputs/projection/kernel", (_ALL, _ALL), projection, (spec.embed,), columns)
    yield Link("decoder/layer_inputs/norm/scale", (_ALL,), norm, (), (width,), offset=_norm_offset(spec, theirs))


def _block_links(weights: dict[str, WeightSpec], mixer: MixerSpec, spec: ModelSpec, theirs: HfConfig) -> list[Link]:
    """Returns the links of one block. Their paths, indices and names are those within the block."""
    by_module: list[tuple[str, Link]] = []
    for path, weight in weights.items():
        if path.startswith("MoeBlock_0/w"):
            by_module += [(path.removesuffix("_bias"), link) for link in _expert_links(path, weight, theirs)]
        elif path.rpartition("/")[2] not in _LEAVES:
            by_module.append((path, _bare_link(path, weight, theirs)))
        else:
            for piece in _pieces(path, weight):
                by_module.append((piece.module, _piece_link(path, weight, piece, mixer, spec, theirs)))
    sizes = {module: link.outputs for module, link in by_module}
    return [dataclasses.replace(link, share=_share(module, sizes, theirs)) for module, link in by_module]


def _share(module: str, outputs: dict[str, tuple[int, ...]], theirs: HfConfig) -> Share | None:
    """Returns where a module lies among those that they join with it. `outputs` has each module's sizes."""
    joined = next((joined for joined in theirs.architecture.joined if module in joined.modules), None)
    if joined is None:
        return None
    if missing := [name for name in joined.modules if name not in outputs]:
        raise Refusal(
            f"The keys leave the model no {missing[0]}, which {theirs.architecture.name} has. Leave them out."
        )
    first = outputs[joined.modules[0]]
    heads = outputs.get(joined.heads_of, first)[0]
    groups = {"whole": 1, "head": heads, "channel": math.prod(first)}[joined.by]
    sizes = [math.prod(outputs[name]) // groups for name in joined.modules]
    return Share(groups, start=sum(sizes[: joined.modules.index(module)]), group_size=sum(sizes))


def _expert_links(path: str, weight: WeightSpec, theirs: HfConfig) -> Iterator[Link]:
    """Yields a link for each expert of a matrix [experts, inputs, outputs], or of a bias [experts, outputs]."""
    experts, *inputs, outputs = weight.shape
    module = _their_module(path.removesuffix("_bias"), theirs)
    for expert in range(experts):
        index: Index = (expert, _ALL, _ALL) if inputs else (expert, _ALL)
        if theirs.architecture.stacks_experts:
            name = module if inputs else f"{module}_bias"
            inputs_first = not theirs.architecture.stacks_outputs_first
            yield Link(path, index, name, tuple(inputs), (outputs,), inputs_first, entry=expert, entries=experts)
        else:
            name = module.format(expert) + (".weight" if inputs else ".bias")
            yield Link(path, index, name, tuple(inputs), (outputs,))


def _bare_link(path: str, weight: WeightSpec, theirs: HfConfig) -> Link:
    """Returns the link of a weight that is no module's kernel, scale or bias. `parts` has its tensor's whole name."""
    whole = (_ALL,) * len(weight.shape)
    name = _their_module(path, theirs)
    if path.endswith("_conv"):
        return Link(path, whole, name, weight.shape[:1], weight.shape[1:], is_convolution=True)
    return Link(path, whole, name, (), weight.shape, vector_shape=theirs.architecture.shapes.get(path))


def _pieces(path: str, weight: WeightSpec) -> list[_Piece]:
    """Returns the projections that are fused in a weight, or else the whole of it."""
    *parents, module, _ = path.split("/")
    input_rank = len(weight.input_axes)
    whole: Index = (_ALL,) * len(weight.shape)
    if "qkv" in weight.axes:
        fused = list(_QKV)
    elif "num_activations" in weight.axes:
        fused = [f"wi_{entry}" for entry in range(weight.shape[input_rank])]
    else:
        name = "wi_0" if module == "wi" else module  # The only input projection of an ungated layer.
        return [_Piece("/".join([*parents, name]), whole, weight.shape[input_rank:])]
    # The axis that holds the fused projections follows the input axes.
    pieces = []
    for entry, name in enumerate(fused):
        index = (*whole[:input_rank], entry, *whole[input_rank + 1 :])
        pieces.append(_Piece("/".join([*parents, name]), index, weight.shape[input_rank + 1 :]))
    return pieces


def _piece_link(
    path: str, weight: WeightSpec, piece: _Piece, mixer: MixerSpec, spec: ModelSpec, theirs: HfConfig
) -> Link:
    leaf = path.rpartition("/")[2]
    kind = piece.module.rpartition("/")[2]
    return Link(
        path=path,
        index=piece.where,
        name=_their_tensor(piece.module, leaf, theirs),
        inputs=weight.shape[: len(weight.input_axes)],
        outputs=piece.outputs,
        inputs_first=theirs.architecture.inputs_first,
        offset=_norm_offset(spec, theirs) if leaf == "scale" and kind not in mixer.plain_norms else 0.0,
        **mixer.hf_conversion(kind, piece.outputs[-1], theirs.scores),
    )


def _their_tensor(module: str, leaf: str, theirs: HfConfig) -> str:
    if whole_name := theirs.architecture.parts.get(f"{module}/{leaf}"):
        return whole_name
    is_routing_bias = (module, leaf) == ("MoeBlock_0/gate", "bias")
    return f"{_their_module(module, theirs)}.{'e_score_correction_bias' if is_routing_bias else _LEAVES[leaf]}"


def _their_module(module: str, theirs: HfConfig) -> str:
    if module not in theirs.architecture.parts:
        raise Refusal(f"The keys give the model a {module}, which {theirs.architecture.name} lacks. Leave them out.")
    return theirs.architecture.parts[module]


def _embedding_gain(spec: ModelSpec, theirs: HfConfig) -> float:
    """Returns the factor that they apply to their embeddings at run time, as far as we keep it in the table."""
    their_scale = spec.embed**0.5 if theirs.architecture.scales_embeddings else 1.0
    return their_scale * theirs.keys.get("embedding_multiplier", 1.0) / spec.embedding_scale


def _norm_offset(spec: ModelSpec, theirs: HfConfig, gain: float = 1.0) -> float:
    """Returns what turns their gamma, times `gain`, into ours. Either side may scale by 1 + gamma."""
    their_base = 1.0 if theirs.architecture.zero_centered else 0.0
    our_base = 1.0 if spec.norm.zero_centered else 0.0
    return their_base * gain - our_base
