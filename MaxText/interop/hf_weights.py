"""Reads and makes Hugging Face tensors, one at a time and without PyTorch."""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from MaxText import console, pytrees
from MaxText.errors import Refusal
from MaxText.interop import comparison, hf_config
from MaxText.interop.hf_config import HfConfig
from MaxText.interop.hf_files import Source, is_tower
from MaxText.interop.hf_layout import ClassTensors, for_files
from MaxText.interop.hf_links import Link, absent_tensors, links
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree

_NOT_WEIGHTS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")  # Older files hold masks and frequencies.
_MOST_FAULTS_SHOWN = 4
_ADVICE = "Leave the shape to its config.json, and check that the files belong to that."

ReadTensor = Callable[..., np.ndarray]  # Takes a name, and perhaps an entry of that tensor's first axis.
Box = tuple[range, ...]  # The part of an array that one shard holds, by axis.


def load_params(source: Source, model: Transformer) -> Tree:
    """Returns the model's weights, without any multi-token prediction module. Each host keeps only its own shards."""
    return pytrees.nested({path: read() for path, read in readers(source, model).items()})


def readers(source: Source, model: Transformer) -> dict[str, Callable[[], jax.Array]]:
    """Checks the files, and returns a function for each weight that reads it alone."""
    hf_config.check_mixers(model.spec)
    theirs = hf_config.read(source.config)
    files = source.tensors()
    all_links = links(model, theirs)
    stored = ClassTensors(files, _stored_names(files.names, theirs), theirs.architecture.files)
    _check_fit(source, all_links, stored)
    _check_unused(source, stored.names - {link.name for link in all_links}, stored.read, model, theirs)
    if changed := comparison.differences(model.spec, theirs.spec):
        console.warn(f"unlike {source.location}, this model has {', '.join(changed)}, and so gives other results.")

    links_by_path = collections.defaultdict(list)
    for link in all_links:
        links_by_path[link.path].append(link)
    shapes = pytrees.flat(model.abstract_params())
    return {
        path: functools.partial(_assemble, shapes[path], own, stored.read, files.are_read_together)
        for path, own in links_by_path.items()
    }


def tensors(params: Tree, model: Transformer, theirs: HfConfig) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each of their tensors with its name. Every host must run through all of them, to give its shards."""
    dtype = np.dtype(model.execution.precision.weight_dtype)
    layout = theirs.architecture.files
    yield from _joined(params, for_files(links(model, theirs), layout), dtype)
    for name, shape in absent_tensors(model.spec, theirs).items():
        yield layout.in_file(name), np.zeros(shape, dtype)


def some_tensors(
    params: Tree, model: Transformer, theirs: HfConfig, names: set[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """As `tensors`, for those of these names that the model has, and in float32."""
    return _joined(params, [link for link in links(model, theirs) if link.name in names], np.dtype(np.float32))


def _joined(params: Tree, all_links: Sequence[Link], dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
    leaves = pytrees.flat(params)
    links_by_name = collections.defaultdict(list)
    for link in all_links:
        links_by_name[link.name].append(link)
    for name, own_links in sorted(links_by_name.items()):
        tensor = np.empty(own_links[0].their_shape, dtype)
        for link in own_links:
            leaf = leaves[link.path]
            piece = leaf[link.index]
            if not leaf.is_fully_addressable:
                piece = multihost_utils.process_allgather(piece, tiled=True)
            link.write(tensor if link.entry is None else tensor[link.entry], np.asarray(piece))
        yield name, tensor


def _stored_names(names: Sequence[str], theirs: HfConfig) -> dict[str, str]:
    """Returns the name in the files for each usual name."""
    stored_names = theirs.architecture.usual_names(name for name in names if not _NOT_WEIGHTS.search(name))
    embedding, head = (theirs.architecture.parts[part] + ".weight" for part in ("embedding", "logits_dense"))
    if theirs.keys["logits_via_embedding"] and embedding not in stored_names and head in stored_names:
        stored_names[embedding] = stored_names.pop(head)  # Of two tied tensors, a writer may keep either.
    return stored_names


def _check_fit(source: Source, all_links: Sequence[Link], stored: ClassTensors) -> None:
    """Refuses files that lack a tensor, or hold it in another shape or in a quantization that we do not read."""
    faults = {}
    for link in {link.name: link for link in all_links}.values():
        if fault := stored.fault(link.name):
            faults[link.name] = fault
        elif stored.shape(link.name) != link.their_shape:
            faults[link.name] = f"{stored.shape(link.name)} stored, {link.their_shape} expected"
    if not faults:
        return
    lines = [f"  {name}: {fault}" for name, fault in faults.items()][:_MOST_FAULTS_SHOWN]
    if len(faults) > _MOST_FAULTS_SHOWN:
        lines.append(f"  and {len(faults) - _MOST_FAULTS_SHOWN} more")
    raise Refusal("\n".join([f"{source.location} does not fit this model:", *lines, _ADVICE]))


def _check_unused(
    source: Source, unused: set[str], read_tensor: ReadTensor, model: Transformer, theirs: HfConfig
) -> None:
    """Refuses tensors that no link reads, unless leaving them out loses nothing."""
    parts = theirs.architecture.parts
    head = parts["logits_dense"] + ".weight"
    if head in unused and np.array_equal(read_tensor(head), read_tensor(parts["embedding"] + ".weight")):
        unused.remove(head)  # It is a copy of the embedding that it is tied to.
    placeholders = unused & absent_tensors(model.spec, theirs).keys()
    unused -= {name for name in placeholders if not read_tensor(name).any()}

    # Published files may hold the weights of what a layer borrows from another. `transformers` skips them too.
    for layer, mixer in enumerate(theirs.spec.mixers):
        borrowed = tuple(f"{parts['layer'].format(layer)}.{parts[part]}." for part in mixer.borrowed_parts)
        unused -= {name for name in unused if name.startswith(borrowed)}

    if source.is_multimodal:
        console.say(f"note: {source.location} is multimodal. Only its text model is loaded.")
        unused -= {name for name in unused if is_tower(name)}

    # DeepSeek and GLM store their multi-token prediction modules as further layers, and Qwen under a name of its own.
    mtp_depths = range(theirs.architecture.with_usual(source.config).get("num_nextn_predict_layers") or 0)
    mtp_prefixes = tuple(parts["layer"].format(len(theirs.spec.blocks) + depth) + "." for depth in mtp_depths)
    of_mtp = {name for name in unused if name.startswith((*mtp_prefixes, "model.mtp."))}
    if of_mtp:
        console.say(f"note: the multi-token prediction module of {source.location} is left out.")
    if rest := sorted(unused - of_mtp):
        raise Refusal(
            f"{source.location} holds {len(rest)} tensor(s) that this model would not use, such as "
            f"{', '.join(rest[:3])}.\n{_ADVICE}"
        )


def _assemble(
    wanted: jax.ShapeDtypeStruct, own_links: Sequence[Link], read_tensor: ReadTensor, reads_all: bool
) -> jax.Array:
    """Returns one of our weights, from one tensor at a time. Without `reads_all`, from those that this host needs."""

    def box_of(index: Any) -> Box:
        return tuple(range(size)[entry] for entry, size in zip(index, wanted.shape, strict=True))

    boxes = {box_of(index) for index in wanted.sharding.addressable_devices_indices_map(wanted.shape).values()}
    shards = {box: np.zeros([len(side) for side in box], wanted.dtype) for box in boxes}
    for link in own_links:
        # The piece lies at one entry of some axes, such as its layer's, and spans the others.
        entries = {axis: entry for axis, entry in enumerate(link.index) if isinstance(entry, int)}
        holders = [box for box in boxes if all(entry in box[axis] for axis, entry in entries.items())]
        if holders or reads_all:
            piece = link.read(read_tensor(link.name, link.entry))
            for box in holders:
                _copy_into_shard(shards[box], box, piece, entries)
    return jax.make_array_from_callback(wanted.shape, wanted.sharding, lambda index: shards[box_of(index)])


def _copy_into_shard(shard: np.ndarray, box: Box, piece: np.ndarray, entries: dict[int, int]) -> None:
    spanned = [side for axis, side in enumerate(box) if axis not in entries]
    part = piece[tuple(slice(side.start, side.stop) for side in spanned)]
    target = shard[
        tuple(entries[axis] - side.start if axis in entries else slice(None) for axis, side in enumerate(box))
    ]
    target[tuple(slice(size) for size in part.shape)] = part  # A padded vocabulary leaves zeros at the end.
