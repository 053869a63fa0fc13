"""Lays what training changed over the config.json that the weights came with, so that the rest comes back."""

from collections.abc import Mapping
from typing import Any

from MaxText.interop import hf_config, hf_layers, hf_rope
from MaxText.interop.hf_architectures import ARCHITECTURES
from MaxText.interop.hf_config import Fields
from MaxText.model.spec import ModelSpec
from MaxText.pyconfig.config import build
from MaxText.pyconfig.files import defaults

TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_CONTEXT = "max_position_embeddings"
# These describe files that an export does not have.
_DROPPED = ("_name_or_path", "auto_map", "quantization_config", "transformers_weights")


def context_length(fields: Fields) -> int:
    """Returns the longest sequence that a config.json allows."""
    architecture = ARCHITECTURES[fields["model_type"]]
    return fields.get(_CONTEXT if architecture.rope_theta else "n_positions") or architecture.context


def write(keys: Mapping[str, Any], spec: ModelSpec, source: Fields, context: int) -> dict[str, Any]:
    """Returns the model's config.json.

    `source` is the config.json that its weights came with, or empty. `context` is the longest sequence that they are
    known to handle; RoPE scaling that came later may extend it.
    """
    new = hf_config.write(keys, spec, preferred=source.get("model_type", ""))
    if new["model_type"] != source.get("model_type"):
        fields = new | {field: source[field] for field in TOKEN_FIELDS if field in source}
        return _with_context(fields, context, is_rope_new=True)

    # Both sides go through the same translation, so a field differs only if the model does.
    theirs = hf_config.read(source)
    old = hf_config.write(build(defaults() | theirs.keys).flat(), theirs.spec, preferred=new["model_type"])
    changed = {field: value for field, value in new.items() if value != old.get(field) and field != _CONTEXT}
    fields = {field: value for field, value in source.items() if field not in _DROPPED}
    is_rope_new = bool(changed.keys() & hf_rope.FIELDS)
    if theirs.architecture.rope_theta:
        rope = {field: value for field, value in new.items() if field in hf_rope.FIELDS}
        if not is_rope_new:
            rope["rope_scaling"] = hf_rope.stated_scaling(source, theirs.architecture) or rope["rope_scaling"]
        if hf_rope.ORIGINAL in theirs.architecture.usual and hf_rope.ORIGINAL in source:
            rope.setdefault(hf_rope.ORIGINAL, source[hf_rope.ORIGINAL])
        fields = {field: value for field, value in fields.items() if field not in hf_rope.FIELDS} | rope
        fields[_CONTEXT] = new[_CONTEXT]
    if changed.keys() & hf_layers.FIELDS:  # These fields only make sense together.
        fields = {field: value for field, value in fields.items() if field not in hf_layers.FIELDS}
        fields |= {field: value for field, value in new.items() if field in hf_layers.FIELDS}
    if "num_nextn_predict_layers" in (*source, *new):
        fields["num_nextn_predict_layers"] = 0
    return _with_context(fields | changed | {"architectures": new["architectures"]}, context, is_rope_new)


def _with_context(fields: dict[str, Any], context: int, is_rope_new: bool) -> dict[str, Any]:
    if not ARCHITECTURES[fields["model_type"]].rope_theta:  # Its table of positions is its context.
        return fields
    scaling = fields["rope_scaling"] or {}
    is_stretched = is_rope_new and hf_rope.ORIGINAL in scaling
    return hf_rope.without_implied(fields | {_CONTEXT: max(context, fields[_CONTEXT]) if is_stretched else context})
