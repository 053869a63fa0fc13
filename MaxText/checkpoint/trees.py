"""Reads the arrays under one `items` folder, and never a damaged one."""

import contextlib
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


def find_items(path: str) -> epath.Path:
    """Takes an `items` folder, or a step, `checkpoints` or run folder, which stand for their newest sound one."""
    folder = storage.locate(path)
    for parent in (folder / "checkpoints", folder):
        if steps := hosts.from_first(saved_steps, parent):
            return _newest_sound(parent, steps)
    for items in (folder / "items", folder):
        _refuse_damaged(items)
        if (items / "_METADATA").exists():
            return items
    raise Refusal(f"There is no checkpoint at {path}. Name a run folder, or <run>/checkpoints/<n>/items.")


def saved_steps(folder: epath.Path) -> list[int]:
    return sorted(int(child.name) for child in storage.children(folder) if child.name.isdecimal())


def stored_shapes(items: epath.Path, local: bool = False) -> Tree:
    """What the folder holds, as nested dicts of `ShapeDtypeStruct`. `local`: no other host sees the folder."""
    tree = _describe(items, local)
    return nested(
        {
            name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            for name, leaf in flat(tree).items()
            if hasattr(leaf, "shape")
        }
    )


def restore(items: epath.Path, wanted: Tree, single_replica: bool = False, local: bool = False) -> Tree:
    """Reads the leaves of `wanted`, with their types and shardings. The folder may hold more."""
    from MaxText.checkpoint import arrays

    structure, names = _describe(items, local), flat(wanted)
    stored = {name: leaf for name, leaf in flat(structure).items() if hasattr(leaf, "shape")}
    faults = [
        f"  {name}: {f'{stored[name].shape} stored' if name in stored else 'not stored'}, {leaf.shape} expected"
        for name, leaf in names.items()
        if name not in stored or stored[name].shape != leaf.shape
    ]
    if faults:
        more = [f"  and {len(faults) - 4} more"] if len(faults) > 4 else []
        lines = [f"{items} does not fit this model:", *faults[:4], *more, "Use the keys that it was saved with."]
        raise Refusal("\n".join(lines))
    # Another program's tree may hold lists where ours has dicts.
    asked = jax.tree.unflatten(
        jax.tree.structure(structure), [names.get(name, arrays.SKIP) for name in flat(structure)]
    )
    with _refusing_unreadable(items):
        return shaped_like(wanted, arrays.read(items, asked, single_replica))


def flat(tree: Any) -> dict[str, Any]:
    """The leaves of any pytree, by path."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def nested(leaves: dict[str, Any]) -> Tree:
    return traverse_util.unflatten_dict(leaves, sep="/")


def plain(tree: Any) -> Tree:
    """Nested dicts alone, so that what is stored depends on no class of ours or of Optax."""
    return nested(flat(tree))


def shaped_like(template: Any, tree: Tree) -> Any:
    """The inverse of `plain`."""
    leaves = flat(tree)
    return jax.tree.unflatten(jax.tree.structure(template), [leaves[name] for name in flat(template)])


def _newest_sound(folder: epath.Path, steps: list[int]) -> epath.Path:
    for step in reversed(steps):
        checkpoint = folder / str(step)
        if integrity.is_foreign(checkpoint) or not (fault := integrity.find_fault(checkpoint)):
            return checkpoint / "items"
        console.warn_once(f"{checkpoint} is not sound: {fault}. Falling back to the checkpoint before it.")
    raise Refusal(f"No checkpoint in {folder} is sound. Restore one from a backup.")


def _refuse_damaged(items: epath.Path, local: bool = False) -> None:
    if items.name != "items" or not integrity.is_ours(items.parent):
        return
    if fault := integrity.find_fault(items.parent, integrity.Team(None if local else "main")):
        raise Refusal(f"{items.parent} is not sound: {fault}.\nName the run folder to get its newest sound checkpoint.")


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
