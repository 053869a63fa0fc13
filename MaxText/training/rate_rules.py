"""Carries a learning rate from the size at which it was tuned to the size of a run."""

import math
from typing import NamedTuple

from MaxText.pyconfig.sections.optimizer import OptimizerKeys


class Size(NamedTuple):
    """What the rate follows. Each field has a key `lr_reference_FIELD`."""

    width: float
    layers: float
    batch_tokens: float
    steps: float  # Of the schedule.


REFERENCE_KEYS = tuple(f"lr_reference_{field}" for field in Size._fields)
# The powers of the run's size over the reference. They suit Muon; docs/training.md gives the evidence.
_POWERS = Size(width=-1, layers=-0.25, batch_tokens=0.25, steps=-0.25)


def rate_factor(keys: OptimizerKeys, size: Size) -> float:
    """Returns what multiplies `learning_rate`. A reference of 0 switches its rule off."""
    references = [getattr(keys, key) for key in REFERENCE_KEYS]
    rules = zip(size, references, _POWERS, strict=True)
    return math.prod((own / reference) ** power for own, reference, power in rules if reference)
