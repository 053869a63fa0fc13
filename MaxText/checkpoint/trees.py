"""Reads the arrays under one `items` folder, and never a damaged one."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath
from flax import traverse_util

from MaxText import console, storage
from MaxText.checkpoint import integrity
from MaxText.errors import Refusal
from MaxText.parallel import hosts

Tree = dict[str, Any]

_MOST_MISMATCHES_SHOWN = 4


def find_items(path: str) -> epath.Path:
    """Returns the `items` folder that a path names.

    The path may be that folder or its step's. A `checkpoints` or run folder stands for its newest intact checkpoint.
    """
    folder = storage.locate(path)
    for parent in (folder / "checkpoints", folder):
        if steps := hosts.from_first(saved_steps, parent):
            return _newest_intact(parent, steps)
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
    from MaxText.checkpoint import arrays  # Orbax is slow to import.

    stored = _describe(items, local)
    wanted_leaves = flat(wanted)
    _refuse_mismatches(items, wanted_leaves, _stored_arrays(stored))
    # Orbax is asked in the stored structure, since another program's tree may hold lists where ours has dicts.
    leaves = [wanted_leaves.get(name, arrays.SKIP) for name in flat(stored)]
    request = jax.tree.unflatten(jax.tree.structure(stored), leaves)
    with _refusing_unreadable(items):
        return shaped_like(wanted, arrays.read(items, request, single_replica))


def flat(tree: Any) -> dict[str, Any]:
    """Returns the leaves of any pytree, by paths such as `params/decoder/scale`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def nested(leaves: dict[str, Any]) -> Tree:
    """Returns nested dicts, from leaves by their paths."""
    return traverse_util.unflatten_dict(leaves, sep="/")


def plain(tree: Any) -> Tree:
    """Returns a pytree as nested dicts alone, so that what is stored depends on no class of ours or of Optax."""
    return nested(flat(tree))


def shaped_like(template: Any, tree: Tree) -> Any:
    """Returns the leaves of `tree` in the structure of `template`. This is the inverse of `plain`."""
    leaves = flat(tree)
    return jax.tree.unflatten(jax.tree.structure(template), [leaves[name] for name in flat(template)])


def _newest_intact(folder: epath.Path, steps: list[int]) -> epath.Path:
    for step in reversed(steps):
        checkpoint = folder / str(step)
        damage = None if integrity.is_foreign(checkpoint) else integrity.find_damage(checkpoint)
        if not damage:
            return checkpoint / "items"
        console.warn_once(f"{checkpoint} is not sound: {damage}. Falling back to the checkpoint before it.")
    raise Refusal(f"No checkpoint in {folder} is sound. Restore one from a backup.")


def _stored_arrays(described: Any) -> dict[str, Any]:
    """Returns the arrays among Orbax's metadata, by path. Another program may have stored text beside them."""
    return {name: leaf for name, leaf in flat(described).items() if hasattr(leaf, "shape")}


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
        advice = "Name the run folder to get its newest sound checkpoint."
        raise Refusal(f"{items.parent} is not sound: {damage}.\n{advice}")


def _describe(items: epath.Path, local: bool) -> Any:
    from MaxText.checkpoint import arrays  # Orbax is slow to import.

    _refuse_damaged(items, local)
    with _refusing_unreadable(items):
        return arrays.describe(items)


@contextlib.contextmanager
def _refusing_unreadable(items: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps what TensorStore raises in a bare Exception.
        cause = storage.reason(error.__cause__ or error)
        raise Refusal(f"{items} cannot be read: {cause}\nName another checkpoint.") from error
