"""Lays a pattern of blocks over the depth of a model."""

from collections.abc import Sequence

from MaxText.model.spec import BlockSpec, GroupSpec

Pattern = Sequence[tuple[str, BlockSpec]]  # Each block with the suffix of its weights' names.


def repeat_pattern(name: str, pattern: Pattern, layers: range) -> list[GroupSpec]:
    """Returns the groups in which layer n has the block `pattern[n % len(pattern)]`.

    The first holds the whole repeats. If the pattern does not divide the layers, `<name>_remainder` has the rest.
    """
    first = layers.start % len(pattern)
    rotated = (*pattern[first:], *pattern[:first])
    repeats, remainder = divmod(len(layers), len(pattern))
    groups = []
    if repeats:
        groups.append(GroupSpec(name, rotated, repeats))
    if remainder:
        groups.append(GroupSpec(f"{name}_remainder", rotated[:remainder], repeats=1))
    return groups
