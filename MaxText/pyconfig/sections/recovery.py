"""How a run gets over hangs, lost hosts and bad batches."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from MaxText.errors import Refusal
from MaxText.pyconfig.section import Count, Float, Section
from MaxText.pyconfig.usage import only_with


def _ranges(value: Any) -> Any:
    if isinstance(value, list | tuple) and not all(isinstance(each, list | tuple) and len(each) == 2 for each in value):
        raise ValueError("should be a list of [first_step, last_step], such as [[100, 120]]")
    return value


class RecoveryKeys(Section):
    """When a run is taken for hung, how it goes on with other devices, and which batches it passes over."""

    step_timeout_seconds: Annotated[Float, Field(ge=-1)]
    planned_devices: Count
    max_rollbacks: Annotated[Count, only_with("enable_checkpointing", True)]
    skip_batches: Annotated[tuple[tuple[Count, Count], ...], BeforeValidator(_ranges)]

    def check(self) -> None:
        if -1 < self.step_timeout_seconds < 0:
            raise Refusal(f"step_timeout_seconds={self.step_timeout_seconds:g} should be positive, 0 or -1.")
        for first, last in self.skip_batches:
            if first > last:
                raise Refusal(f"skip_batches has [{first}, {last}], which ends before it begins. Swap the two.")
