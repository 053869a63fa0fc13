"""Layers that borrow from an earlier one: its keys and values, or the keys that its indexer chose."""

from collections.abc import Sequence

from MaxText.errors import Refusal
from MaxText.model.pattern import LayerKind
from MaxText.pyconfig.sections.model import ModelKeys, Reach

BORROWING = "borrowing attention"  # The `LayerKind.mixer` of such a layer.


def with_borrowers(keys: ModelKeys, kinds: Sequence[LayerKind]) -> list[LayerKind]:
    """Returns the kinds with those marked that borrow. Each borrows from the last lender with the same reach."""
    shares_index = keys.use_indexer and keys.use_index_share
    if shares_index and keys.num_kv_shared_layers:
        raise Refusal("Layers can share either their keys and values or an indexer. Set use_index_share=false.")
    attention = [layer for layer, kind in enumerate(kinds) if kind.mixer == "attention"]
    if shares_index:
        pattern = keys.index_share_pattern
        cause = f"index_share_pattern={pattern}"
        borrowers = [layer for place, layer in enumerate(attention) if pattern[place % len(pattern)] == "S"]
    else:
        cause = f"num_kv_shared_layers={keys.num_kv_shared_layers}"
        borrowers = attention[::-1][: keys.num_kv_shared_layers]

    marked = list(kinds)
    lender_rotates: dict[Reach, bool] = {}
    for layer in attention:
        reach = kinds[layer].reach
        rotates = kinds[layer].rotary and not shares_index  # Keys that were rotated cannot serve a layer without RoPE.
        if layer not in borrowers:
            lender_rotates[reach] = rotates
        elif lender_rotates.get(reach) == rotates:
            marked[layer] = kinds[layer]._replace(mixer=BORROWING)
        else:
            raise Refusal(
                f"With {cause}, layer {layer} borrows from the last {reach} layer that does not, but there is none, "
                "or it differs in its use of RoPE. Let fewer layers share."
            )
    return marked


def first_kv_borrower(keys: ModelKeys, kinds: Sequence[LayerKind]) -> int:
    """Returns the layer from which keys and values are borrowed, or the depth if none are."""
    borrowers = [layer for layer, kind in enumerate(kinds) if kind.mixer == BORROWING]
    return borrowers[0] if borrowers and keys.num_kv_shared_layers else len(kinds)
