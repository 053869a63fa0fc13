"""Conversations and adapters."""

from typing import Annotated, Literal

from MaxText.errors import Refusal
from MaxText.pyconfig.section import Count, NonNegative, Section, Trait, Without
from MaxText.pyconfig.sections.data import REAL_DATA
from MaxText.pyconfig.sections.preference import WITHOUT_DPO
from MaxText.pyconfig.usage import Condition, needs

_OF_FILES = Without(Trait.COMPILED, Trait.GUARDED)

_TUNING = Condition(
    "on training without use_sft=true or use_dpo=true", lambda keys: keys["use_sft"] or keys["use_dpo"], "Set one."
)
_RULES_2 = Condition(
    "under data_rules=1, which this run began with", lambda keys: keys["data_rules"] > 1, "Leave it out."
)
_FOR_SFT = Condition(
    "on preference pairs", lambda keys: not keys["use_dpo"] or keys["data_rules"] == 1, "Leave it out."
)


class ChatKeys(Section):
    """Supervised fine-tuning (SFT), and the chat template."""

    traits = {Trait.DATA_ORDER}
    conditions = (_TUNING, REAL_DATA)

    use_sft: Annotated[bool, WITHOUT_DPO]
    sft_train_on_completion_only: Annotated[bool, _FOR_SFT]
    use_chat_template: bool
    chat_template: str
    chat_template_path: str
    ignored_data_columns: Annotated[tuple[str, ...], _RULES_2]
    skip_records: Annotated[tuple[Literal["too_long", "no_answer"], ...], _RULES_2]

    @property
    def wants_template(self) -> bool:
        """Whether training writes its records out by a template, whatever they hold."""
        return bool(self.use_sft or self.use_chat_template or self.chat_template or self.chat_template_path)

    def check(self) -> None:
        if self.chat_template and self.chat_template_path:
            raise Refusal("chat_template and chat_template_path are both set. Keep one.")


class LoraKeys(Section):
    """Low-rank adaptation (LoRA)."""

    traits = {Trait.COMPILED, Trait.GUARDED}

    enable_lora: bool
    lora_rank: Annotated[Count, needs("enable_lora")]
    lora_alpha: Annotated[NonNegative, needs("enable_lora")]
    lora_module_path: Annotated[str, needs("enable_lora")]
    hf_lora_adapter_path: Annotated[str, _OF_FILES]
    export_adapter: Annotated[bool, _OF_FILES, Trait.INFERENCE_ONLY]
