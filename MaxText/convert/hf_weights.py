"""Reads and makes Hugging Face tensors, one at a time and without PyTorch."""

import collections
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from MaxText import console
from MaxText.checkpoint import trees
from MaxText.convert import hf_config
from MaxText.convert.hf_config import Described
from MaxText.convert.hf_files import Source
from MaxText.convert.hf_links import Link, absent_tensors, links
from MaxText.errors import Refusal
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree

_NOT_WEIGHTS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")  # Older files hold masks and frequencies.
_FLOATS = ("F64", "F32", "F16", "BF16")


def load_params(source: Source, model: Transformer) -> Tree:
    """Each host keeps only its own shards. The multi-token prediction module is left out."""
    theirs, files = hf_config.read(source.config()), source.tensors()
    table = links(model, theirs)
    stored = _full_names(list(files), theirs)

    def tensor(name: str) -> np.ndarray:
        return files[stored[name]].get_tensor(stored[name])

    _check_fit(source, table, {name: files[short].get_slice(short) for name, short in stored.items()})
    _check_unused(source, stored.keys() - {link.name for link in table}, tensor, model, theirs)
    if changed := hf_config.differences(model.spec, theirs.spec):
        console.warn(f"unlike {source.location}, this model has {', '.join(changed)}, and so gives other results.")
    by_path = collections.defaultdict(list)
    for link in table:
        by_path[link.path].append(link)
    shapes = trees.flat(model.abstract_params())
    return trees.nested({path: _assembled(shapes[path], own, tensor) for path, own in by_path.items()})


def tensors(params: Tree, model: Transformer, theirs: Described) -> Iterator[tuple[str, np.ndarray]]:
    """Every host must run through all of them."""
    leaves, dtype = trees.flat(params), np.dtype(model.execution.precision.weight_dtype)
    by_name = collections.defaultdict(list)
    for link in links(model, theirs):
        by_name[link.name].append(link)
    for name, own in sorted(by_name.items()):
        tensor = np.empty(own[0].their_shape, dtype)
        for link in own:
            leaf = leaves[link.path]
            piece = leaf[link.index]
            link.write(
                tensor,
                np.asarray(piece if leaf.is_fully_addressable else multihost_utils.process_allgather(piece, True)),
            )
        yield name, tensor
    for name, shape in absent_tensors(model.spec, theirs).items():
        yield name, np.zeros(shape, dtype)


def _full_names(names: Sequence[str], theirs: Described) -> dict[str, str]:
    """The stored name for each usual one. A model that was saved without its head has no prefix."""
    parts = theirs.architecture.parts
    prefix, head = parts["embedding"].partition(".")[0] + ".", parts["logits_dense"] + ".weight"
    return {
        head if name in (head, "lm_head.weight") else prefix + name.removeprefix(prefix): name
        for name in names
        if not _NOT_WEIGHTS.search(name)
    }


def _check_fit(source: Source, table: Sequence[Link], stored: dict[str, Any]) -> None:
    faults = {}
    for link in table:
        if link.name not in stored:
            faults[link.name] = "not stored"
        elif (kind := stored[link.name].get_dtype()) not in _FLOATS:
            faults[link.name] = f"quantized to {kind}"
        elif (shape := tuple(stored[link.name].get_shape())) != link.their_shape:
            faults[link.name] = f"{shape} stored, {link.their_shape} expected"
    if faults:
        lines = [f"  {name}: {fault}" for name, fault in faults.items()]
        more = [f"  and {len(lines) - 4} more"] if len(lines) > 4 else []
        advice = "Leave the shape to its config.json, and check that the files belong to that."
        raise Refusal("\n".join([f"{source.location} does not fit this model:", *lines[:4], *more, advice]))


def _check_unused(
    source: Source, unused: set[str], tensor: Callable[[str], np.ndarray], model: Transformer, theirs: Described
) -> None:
    parts = theirs.architecture.parts
    head, table = parts["logits_dense"] + ".weight", parts["embedding"] + ".weight"
    if head in unused and np.array_equal(tensor(head), tensor(table)):
        unused.remove(head)
    unused -= {name for name in unused & absent_tensors(model.spec, theirs).keys() if not tensor(name).any()}
    depths = range(source.config().get("num_nextn_predict_layers") or 0)
    ahead = tuple(parts["layer"].format(len(theirs.spec.blocks) + depth) + "." for depth in depths)
    if skipped := {name for name in unused if name.startswith(ahead)}:
        console.say(f"note: the multi-token prediction module of {source.location} is left out.")
    if rest := sorted(unused - skipped):
        raise Refusal(
            f"{source.location} holds {len(rest)} tensor(s) that this model would not use, such as "
            f"{', '.join(rest[:3])}.\nLeave the shape to its config.json, and check that the files belong to that."
        )


def _assembled(wanted: jax.ShapeDtypeStruct, own: Sequence[Link], tensor: Callable[[str], np.ndarray]) -> jax.Array:
    def ranges(index: Any) -> tuple[range, ...]:
        return tuple(range(size)[entry] for entry, size in zip(index, wanted.shape, strict=True))

    boxes = set(map(ranges, wanted.sharding.addressable_devices_indices_map(wanted.shape).values()))
    shards = {box: np.zeros([len(side) for side in box], wanted.dtype) for box in boxes}
    for link in own:
        fixed = [(axis, entry) for axis, entry in enumerate(link.index) if isinstance(entry, int)]
        if not (holders := [box for box in boxes if all(entry in box[axis] for axis, entry in fixed)]):
            continue
        piece = np.expand_dims(link.read(tensor(link.name)), [axis for axis, _ in fixed])
        for box in holders:
            taken = [slice(side.start, side.stop) for side in box]
            starts = [0] * len(box)
            for axis, entry in fixed:
                taken[axis], starts[axis] = slice(None), entry - box[axis].start
            part = piece[tuple(taken)]
            shards[box][tuple(slice(start, start + size) for start, size in zip(starts, part.shape, strict=True))] = (
                part
            )
    return jax.make_array_from_callback(wanted.shape, wanted.sharding, lambda index: shards[ranges(index)])
