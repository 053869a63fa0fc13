"""Conversations and adapters."""

from typing import Annotated, Literal

from MaxText.errors import Refusal
from MaxText.pyconfig.section import Count, NonNegative, Section
from MaxText.pyconfig.traits import Trait, Without
from MaxText.pyconfig.usage import needs

_OF_FILES = Without(Trait.COMPILED, Trait.GUARDED)


class ChatKeys(Section):
    """Supervised fine-tuning (SFT), and the chat template."""

    traits = {Trait.DATA_ORDER}

    use_sft: bool
    sft_train_on_completion_only: bool
    use_chat_template: bool
    chat_template: str
    chat_template_path: str
    ignored_data_columns: tuple[str, ...]
    skip_records: tuple[Literal["too_long", "no_answer"], ...]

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
