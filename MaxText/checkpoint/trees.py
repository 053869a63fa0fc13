"""Reads the arrays under one `items` folder."""

from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from MaxText.errors import Refusal

Tree = dict[str, Any]


def find_items(path: str) -> epath.Path:
    """Takes an `items` folder, or a step, `checkpoints` or run folder, which stand for their newest one."""
    folder = epath.Path(path).expanduser().resolve()
    for parent in (folder / "checkpoints", folder):
        if steps := saved_steps(parent):
            return parent / str(steps[-1]) / "items"
    for items in (folder / "items", folder):
        if (items / "_METADATA").exists():
            return items
    raise Refusal(f"There is no checkpoint at {path}. Name a run folder, or <run>/checkpoints/<n>/items.")


def saved_steps(folder: epath.Path) -> list[int]:
    children = folder.iterdir() if folder.exists() and folder.is_dir() else ()
    return sorted(int(child.name) for child in children if child.name.isdigit() and (child / "items").exists())


def stored_shapes(items: epath.Path) -> Tree:
    """What the folder holds, as nested dicts of `ShapeDtypeStruct`."""
    tree = ocp.PyTreeCheckpointHandler().metadata(items).tree
    return nested(
        {
            name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            for name, leaf in flat(tree).items()
            if hasattr(leaf, "shape")
        }
    )


def restore(items: epath.Path, wanted: Tree) -> Tree:
    """Reads the leaves of `wanted`, with their types and shardings. The folder may hold more."""
    stored = flat(stored_shapes(items))
    faults = [
        f"  {name}: {f'{stored[name].shape} stored' if name in stored else 'not stored'}, {leaf.shape} expected"
        for name, leaf in flat(wanted).items()
        if name not in stored or stored[name].shape != leaf.shape
    ]
    if faults:
        more = [f"  and {len(faults) - 4} more"] if len(faults) > 4 else []
        lines = [f"{items} does not fit this model:", *faults[:4], *more, "Use the keys that it was saved with."]
        raise Refusal("\n".join(lines))
    restore_args = ocp.checkpoint_utils.construct_restore_args(wanted)
    with ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(items, ocp.args.PyTreeRestore(wanted, restore_args, partial_restore=True))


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
