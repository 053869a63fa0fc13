"""Says what stands between a config.json of an unknown `model_type` and the nearest one that can be read."""

import difflib
import re

from MaxText.errors import Refusal
from MaxText.interop import hf_rope
from MaxText.model.families import architectures
from MaxText.model.families.hf import Architecture, Fields

# Fields that describe the files, the tokenizer, generation or first weights, and never change the logits.
_IDLE = re.compile(
    r"_.*|.*_token_(id|index)|model_type|architectures|auto_map|transformers.*|(torch_)?dtype|use_cache|output_.*"
    r"|initializer_range|init_std|pretraining_tp|id2label|label2id|return_dict|problem_type|chunk_size_feed_forward"
)
# Fields that are read for every architecture.
_COMMON = {*hf_rope.FIELDS, "max_position_embeddings", "layer_types", "quantization_config"}
_OF_EXPERTS = {"router_aux_loss_coef", "num_nextn_predict_layers"}
_MOST_SHOWN = 12


def refusal(whole: Fields) -> Refusal:
    """Returns the error for a config that no architecture reads."""
    text = whole.get("text_config")
    fields = text if isinstance(text, dict) else whole
    stated = {field for field in fields if not _IDLE.fullmatch(field)}
    name = str(fields.get("model_type"))

    def nearness(kind: str) -> float:
        """Shared fields count most. The name decides among families that have much the same ones."""
        own = _understood(architectures()[kind])
        absent = architectures()[kind].fields.keys() - stated
        return len(stated & own) - len(absent) / 2 + 2 * difflib.SequenceMatcher(None, name, kind).ratio()

    nearest = max(architectures(), key=nearness)
    unknown = sorted(stated - _understood(architectures()[nearest]))
    lines = [f"config.json has model_type={whole.get('model_type')!s:.80}, which is not supported."]
    if unknown:
        more = f" and {len(unknown) - _MOST_SHOWN} more" if len(unknown) > _MOST_SHOWN else ""
        listed = ", ".join(field[:80] for field in unknown[:_MOST_SHOWN])
        lines.append(f"The nearest family is {nearest}, which does not understand these fields: {listed}{more}.")
    else:
        lines.append(f"The nearest family is {nearest}. It understands every field, but may compute something else.")
    lines.append(f"Use a model of one of these types: {', '.join(_model_types())}.")
    return Refusal("\n".join(lines))


def _understood(architecture: Architecture) -> set[str]:
    tables = (
        architecture.fields,
        architecture.only,
        architecture.usual,
        architecture.spellings,
        architecture.also_read,
    )
    own = {field for table in tables for field in table} | {architecture.activation[0]}
    has_experts = any(key == "num_experts" for key, _ in architecture.fields.values())
    return own | _COMMON | (_OF_EXPERTS if has_experts else set())


def _model_types() -> list[str]:
    found = architectures()
    wrappers = {each.multimodal.model_type for each in found.values() if each.multimodal}
    return sorted({*found, *wrappers, *(alias for each in found.values() for alias in each.aliases)})
