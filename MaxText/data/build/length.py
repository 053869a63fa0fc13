"""Chooses the `max_target_length` of SFT and DPO: one that holds the longest record, if the model's context does."""

from MaxText import console
from MaxText.data.batch import BatchPlan
from MaxText.data.build.loaders import open_splits
from MaxText.data.build.spec import DataSpec, has_loss_evaluation
from MaxText.data.order.whole import too_long
from MaxText.errors import Refusal
from MaxText.pyconfig import Config, phases
from MaxText.store import origin

# Shorter records do not shorten a row, which would leave a step with few tokens.
_USUAL_FOR_SFT = 1024
_USUAL_FOR_DPO = 512
_MULTIPLE = 512  # It suits the blocks of every attention kernel.


def with_length_for_tuning(config: Config, needs_data: bool = True) -> Config:
    """Returns the config with a length that suits its data, for a new run in which the user has set none.

    Data that cannot be read leaves the usual length. A command that `needs_data` then refuses it, as it opens it.
    """
    are_pairs = config.preference.use_dpo
    if not (config.chat.use_sft or are_pairs) or "max_target_length" in config.given:
        return config
    usual = _USUAL_FOR_DPO if are_pairs else _USUAL_FOR_SFT
    context = origin.of_weights(config, None).context_length
    try:
        longest = _longest(config)
    except Refusal:
        if not needs_data:
            console.say(f"note: the data cannot be read here, so this is for {usual} tokens. Set max_target_length.")
        longest = 0

    needed = max(-(-longest // _MULTIPLE) * _MULTIPLE, usual)
    if not context:
        length = needed
    elif longest <= context:
        length = min(needed, context)
    else:  # A small model that was trained on short rows is tuned at the usual length all the same.
        length = max(context, usual)
    if longest > length and not config.data.use_truncation and "too_long" not in config.chat.skip_records:
        what = "pair" if are_pairs else "conversation"
        raise too_long(f"The longest {what} has {longest:,} tokens, but the model's context is {context:,}", longest)
    if longest:
        console.say(f"data: the longest record has {longest:,} tokens, so max_target_length={length}")
    return config.replace(max_target_length=length)


def _longest(config: Config) -> int:
    """Returns the most targets of any record, in the phases that have the length which is to be chosen."""
    if config.data.dataset_type == "synthetic":
        return 0
    configs = [phase.config for phase in phases.listed(config) if "max_target_length" not in phase.config.given]
    any_batch = BatchPlan(1, 1, 1, config.batch.max_target_length)
    splits = open_splits(DataSpec.of_phases(configs), [any_batch], has_loss_evaluation(config))
    return max(split.longest_whole() for pair in splits for split in pair if split)
