"""Reads the arrays under one `items` folder, and never a damaged one."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from MaxText import storage
from MaxText.errors import Refusal
from MaxText.parallel import hosts
from MaxText.pytrees import flat, nested, shaped_like
from MaxText.store import integrity

Tree = dict[str, Any]

_MOST_MISMATCHES_SHOWN = 4


def find_items(path: str) -> epath.Path:
    """Returns the `items` folder that a path names.

    The path may be that folder or its step's. A `checkpoints` or run folder stands for its newest checkpoint.
    """
    folder = storage.locate(path)
    for parent in (folder / "checkpoints", folder):
        if steps := hosts.from_first(saved_steps, parent):
            return _newest(parent, steps)
    for items in (folder / "items", folder):
        _refuse_damaged(items)
        if (items / "_METADATA").exists():
            return items
    raise Refusal(f"There is no checkpoint at {path}. Name a run folder, or <run>/checkpoints/<n>/items.")


def saved_steps(folder: epath.Path) -> list[int]:
    """Returns the steps in a `checkpoints` folder, in rising order."""
    numbered = [child for child in storage.children(folder) if child.name.isdecimal()]
    is_filled = storage.each(storage.has_files, numbered)
    return sorted(int(child.name) for child in itertools.compress(numbered, is_filled))


def has_steps(folder: epath.Path) -> bool:
    """Returns whether `saved_steps` would find any, with few requests."""
    return any(storage.has_files(child) for child in storage.children(folder) if child.name.isdecimal())


def stored_shapes(items: epath.Path, local: bool = False) -> Tree:
    """Returns what the folder holds, as nested dicts of `ShapeDtypeStruct`. No other host sees a `local` folder."""
    stored = _stored_arrays(_describe(items, local))
    return nested({name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for name, leaf in stored.items()})


def restore(items: epath.Path, wanted: Tree, single_replica: bool = False, local: bool = False) -> Tree:
    """Reads the leaves of `wanted`, with their types and shardings. The folder may hold more."""
    from MaxText.store import arrays

    parts = _describe(items, local)
    wanted_leaves = flat(wanted)
    _refuse_mismatches(items, wanted_leaves, _stored_arrays(parts))
    read: dict[str, Any] = {}
    for part, stored in parts.items():
        if wanted_leaves.keys().isdisjoint(flat(stored)):
            continue
        # Orbax is asked in the stored structure, since another program's tree may hold lists where ours has dicts.
        leaves = [wanted_leaves.get(name, arrays.SKIP) for name in flat(stored)]
        request = jax.tree.unflatten(jax.tree.structure(stored), leaves)
        with _refusing_unreadable(part):
            read |= flat(arrays.read(part, request, single_replica))
    return shaped_like(wanted, read)


def _newest(folder: epath.Path, steps: list[int]) -> epath.Path:
    """Older weights are another model, so they are named but never taken in place of damaged ones."""
    if storage.is_remote(folder) and len(steps) > 1:
        last = folder / str(steps[-1])
        if not integrity.is_complete(last) and not integrity.is_foreign(last):  # It is still being written.
            steps = steps[:-1]

    def damage_of(step: int) -> str | None:
        checkpoint = folder / str(step)
        return None if integrity.is_foreign(checkpoint) else integrity.find_damage(checkpoint)

    *older, newest = steps
    damage = damage_of(newest)
    if not damage:
        return folder / str(newest) / "items"
    advice = "No checkpoint of the run is. Restore one from a backup."
    for step in reversed(older):
        if not damage_of(step):
            advice = f"Restore it, or take the newest one that is: load_parameters_path={folder / str(step)}"
            break
    raise Refusal(f"{folder / str(newest)} is not intact: {damage}.\n{advice}")


def _stored_arrays(parts: dict[epath.Path, Any]) -> dict[str, Any]:
    """Returns the arrays among Orbax's metadata, by path. Another program may have stored text beside them."""
    return {name: leaf for part in parts.values() for name, leaf in flat(part).items() if hasattr(leaf, "shape")}


def _refuse_mismatches(items: epath.Path, wanted: dict[str, Any], stored: dict[str, Any]) -> None:
    mismatches = []
    for name, leaf in wanted.items():
        if name not in stored:
            mismatches.append(f"  {name}: not stored, {leaf.shape} expected")
        elif stored[name].shape != leaf.shape:
            mismatches.append(f"  {name}: {stored[name].shape} stored, {leaf.shape} expected")
    if not mismatches:
        return
    lines = [f"{items} does not fit this model:", *mismatches[:_MOST_MISMATCHES_SHOWN]]
    if len(mismatches) > _MOST_MISMATCHES_SHOWN:
        lines.append(f"  and {len(mismatches) - _MOST_MISMATCHES_SHOWN} more")
    raise Refusal("\n".join([*lines, "Use the keys that it was saved with."]))


def _refuse_damaged(items: epath.Path, local: bool = False) -> None:
    if items.name != "items" or not integrity.is_ours(items.parent):
        return
    if damage := integrity.find_damage(items.parent, integrity.HostGroup(None if local else "main")):
        raise Refusal(f"{items.parent} is not intact: {damage}.\nRestore it, or name another checkpoint.")


def _describe(items: epath.Path, local: bool) -> dict[epath.Path, Any]:
    """Returns Orbax's metadata for each folder with arrays of the checkpoint: its own, and any of frozen weights."""
    from MaxText.store import arrays

    _refuse_damaged(items, local)
    with _refusing_unreadable(items):
        frozen = integrity.frozen_folder(items.parent) if items.name == "items" else None
        parts = [items, frozen / "items"] if frozen else [items]
        return {part: arrays.describe(part) for part in parts}


@contextlib.contextmanager
def _refusing_unreadable(items: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps what TensorStore raises in a bare Exception.
        cause = storage.reason(error.__cause__ or error)
        raise Refusal(f"{items} cannot be read: {cause}\nName another checkpoint.") from error
