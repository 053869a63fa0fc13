"""What a run that an older release stored needs in order to go on as it began.

A run stores every key. So a changed default needs a row in `KEPT_ON_RESUME`, and a new key whose default is not
what older releases did needs one in `BEFORE_THE_KEY`. Neither asks which release wrote the run.
"""

from collections.abc import Mapping
from typing import Any

# Keys whose default, or whose value in a packaged config, differs between releases.
KEPT_ON_RESUME = (
    "data_mixture_unit",
    "load_balance_loss_weight",
    "max_target_length",
    "routed_bias_update_rate",
)

# Keys that older runs lack, with the value that says what those runs did. These are kept on a resume too.
BEFORE_THE_KEY: dict[str, Any] = {
    "data_rules": 1,
    "hf_weight_units": False,
    "padding_idx": -1,
}


def completed(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's stored keys, with those added that did not exist when it was stored."""
    return BEFORE_THE_KEY | dict(stored)


def kept_on_resume(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored keys that a resume keeps unless the user sets them."""
    return {key: value for key, value in completed(stored).items() if key in KEPT_ON_RESUME or key in BEFORE_THE_KEY}
