"""Which Hugging Face tensor each piece of our weights is. One table serves both directions."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from MaxText.checkpoint.trees import flat
from MaxText.convert.hf_config import Described
from MaxText.errors import Refusal
from MaxText.model.spec import AttentionSpec, ModelSpec
from MaxText.model.transformer import Transformer
from MaxText.model.weights import WeightSpec

_QKV = ("query", "key", "value")
_JOINED_AXIS = {"by_kind": -3, "by_head": -2}


@dataclasses.dataclass(frozen=True)
class Link:
    """ours[index] = view(theirs)[..., order] * gain + offset"""

    path: str
    index: tuple[int | slice, ...]
    name: str
    inputs: tuple[int, ...]  # Sizes of the piece's leading axes. Theirs are flattened into one, as are the others.
    outputs: tuple[int, ...]
    inputs_first: bool = False
    third: tuple[int, int] | None = None  # The axis and entry, where their tensor joins query, key and value.
    order: Any = dataclasses.field(default_factory=lambda: slice(None))
    gain: Any = 1.0
    offset: float = 0.0

    @property
    def their_shape(self) -> tuple[int, ...]:
        inputs, outputs = math.prod(self.inputs), math.prod(self.outputs) * (3 if self.third else 1)
        return (outputs,) if not self.inputs else (inputs, outputs) if self.inputs_first else (outputs, inputs)

    def read(self, tensor: np.ndarray) -> np.ndarray:
        return self._view(tensor.astype(np.float32))[..., self.order] * np.float32(self.gain) + np.float32(self.offset)

    def write(self, tensor: np.ndarray, piece: np.ndarray) -> None:
        self._view(tensor)[..., self.order] = (piece.astype(np.float32) - self.offset) / np.float32(self.gain)

    def _view(self, tensor: np.ndarray) -> np.ndarray:
        outputs = list(self.outputs)
        if self.third:
            outputs.insert(self.third[0] + 1, 3)
        view = (tensor if self.inputs_first else tensor.T).reshape(*self.inputs, *outputs)  # Only splits axes.
        return np.moveaxis(view, self.third[0], 0)[self.third[1]] if self.third else view


def links(model: Transformer, theirs: Described) -> list[Link]:
    """For all but the multi-token prediction module, which `transformers` does not run."""
    spec, found = model.spec, list(_outside_layers(model, theirs))
    first = 0
    for group in spec.groups:
        stack = model.stacks[group.name]
        for place, (suffix, block) in enumerate(group.pattern):
            for path, weight in flat(stack.blocks[suffix].weights).items():
                part, _, rest = path.partition("/")
                for link in _in_a_layer(path, weight, block.attention, spec, theirs):
                    for repeat in range(group.repeats):
                        layer = theirs.architecture.parts["layer"].format(first + repeat * len(group.pattern) + place)
                        axis = model.execution.layer_axis
                        index = (*link.index[:axis], repeat, *link.index[axis:])
                        stacked = f"decoder/{group.name}/{part}{suffix}/{rest}"
                        found.append(dataclasses.replace(link, path=stacked, index=index, name=f"{layer}.{link.name}"))
        first += group.repeats * len(group.pattern)
    return found


def absent_tensors(spec: ModelSpec, theirs: Described) -> dict[str, tuple[int, ...]]:
    """The shapes of what DeepSeek's classes always have and this model lacks. Zeros there change nothing."""
    absent: dict[str, tuple[int, ...]] = {}
    for index, block in enumerate(spec.blocks):
        layer = theirs.architecture.parts["layer"].format(index)
        if block.moe and theirs.keys.get("routed_bias") and not block.moe.biased:
            absent[f"{layer}.mlp.gate.e_score_correction_bias"] = (block.moe.experts,)
        if block.moe and "shared_experts" in theirs.keys and not block.mlp:
            shapes = {"gate": (0, spec.embed), "up": (0, spec.embed), "down": (spec.embed, 0)}
            absent |= {f"{layer}.mlp.shared_experts.{name}_proj.weight": shape for name, shape in shapes.items()}
    return absent


def _outside_layers(model: Transformer, theirs: Described) -> Iterator[Link]:
    spec, every, vocab = model.spec, slice(None), slice(model.spec.vocab_size)  # Their vocabulary has no padding.
    growth = spec.embed**0.5 if theirs.architecture.gemma_style else 1.0
    name = _name("embedding", theirs) + ".weight"
    yield Link("token_embedder/embedding", (vocab, every), name, (spec.vocab_size,), (spec.embed,), True, gain=growth)
    if spec.learned_positions:
        name, rows = _name("position_embedder", theirs) + ".weight", (spec.learned_positions,)
        yield Link("decoder/position_embedder/embedding", (every, every), name, rows, (spec.embed,), True)
    if not spec.tied_head:
        name = _name("logits_dense", theirs) + ".weight"
        yield Link("decoder/logits_dense/kernel", (every, vocab), name, (spec.embed,), (spec.vocab_size,))
    # A tied head cannot be rescaled without the embedding, so the last norm makes up the difference.
    gain = 1 / (spec.logits_scale * growth) if spec.tied_head else 1.0
    name = _name("decoder_norm", theirs)
    offset = theirs.architecture.gemma_style * gain - spec.norm.zero_centered
    yield Link("decoder/decoder_norm/scale", (every,), f"{name}.weight", (), (spec.embed,), gain=gain, offset=offset)
    if spec.norm.layer_norm:
        yield Link("decoder/decoder_norm/bias", (every,), f"{name}.bias", (), (spec.embed,), gain=gain)


def _in_a_layer(
    path: str, weight: WeightSpec, attention: AttentionSpec, spec: ModelSpec, theirs: Described
) -> Iterator[Link]:
    architecture, shape = theirs.architecture, weight.shape
    whole: tuple[int | slice, ...] = (slice(None),) * len(shape)
    if weight.axes[0] == "exp":
        for expert in range(shape[0]):
            name = _name(path, theirs).format(expert) + ".weight"
            yield Link(path, (expert, *whole[1:]), name, shape[1:2], shape[2:])
        return

    part, _, leaf = path.rpartition("/")
    owner, _, kind = part.rpartition("/")
    count = 0 if leaf != "kernel" else 2 if kind == "out" else 1
    pieces = [(f"{owner}/wi_0" if kind == "wi" else part, whole, shape[count:])]
    if {"qkv", "num_activations"} & set(weight.axes):
        kinds = _QKV if kind == "qkv_proj" else [f"wi_{entry}" for entry in range(shape[count])]
        pieces = [
            (f"{owner}/{name}", (*whole[:count], entry, *whole[count + 1 :]), shape[count + 1 :])
            for entry, name in enumerate(kinds)
        ]
    for part, index, outputs in pieces:
        kind = part.rpartition("/")[2]
        ending = "weight" if leaf != "bias" else "e_score_correction_bias" if kind == "gate" else "bias"
        link = Link(path, index, f"{_name(part, theirs)}.{ending}", shape[:count], outputs, architecture.inputs_first)
        if kind in _QKV and architecture.joined_qkv:
            link = dataclasses.replace(link, third=(_JOINED_AXIS[architecture.joined_qkv], _QKV.index(kind)))
        if kind in ("query", "key", "query_norm", "key_norm", "wq_b", "wkv_a"):
            link = dataclasses.replace(link, order=_rotary_order(outputs[-1], attention, theirs))
        if kind in ("query", "wq_b"):
            link = dataclasses.replace(link, gain=_query_gain(attention, theirs))
        if leaf == "scale" and kind not in ("q_norm", "kv_norm"):
            link = dataclasses.replace(link, offset=architecture.gemma_style - spec.norm.zero_centered)
        yield link


def _name(part: str, theirs: Described) -> str:
    if part not in theirs.architecture.parts:
        raise Refusal(f"The keys give the model a {part}, which {theirs.architecture.name} lacks. Leave them out.")
    return theirs.architecture.parts[part]


def _rotary_order(channels: int, attention: AttentionSpec, theirs: Described) -> Any:
    """One side pairs neighbouring channels, the other those half the rotary part apart."""
    if not attention.rope or attention.rope.interleaved == theirs.interleaved:
        return slice(None)
    order, pairs = np.arange(channels), len(attention.rope.frequencies)
    rotary = order[channels - attention.latent.rotary_dim if attention.latent else 0 :][: 2 * pairs]
    rotary[:] = rotary.reshape((pairs, 2) if theirs.interleaved else (2, pairs)).T.flatten()
    return order


def _query_gain(attention: AttentionSpec, theirs: Described) -> Any:
    if latent := attention.latent:
        return np.where(np.arange(attention.head_dim) < attention.head_dim - latent.rotary_dim, 1, theirs.rotary_gain)
    return theirs.query_scale / (attention.query_scale or 1)
