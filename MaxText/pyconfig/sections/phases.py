"""What changes in the course of a run."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict

from MaxText.errors import Refusal
from MaxText.pyconfig.section import Count, Positive, PositiveFloat, Section
from MaxText.pyconfig.usage import only_with

_RAMPING_UP = only_with("enable_rampup_batch_size", True, changes_results=True)


class PhaseEntry(BaseModel):
    """One entry of `phases`. Its further fields are keys, which `pyconfig/phases.py` checks."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    start_step: Count
    # These two happen once, as the phase starts. Keys stay until a later phase changes them.
    restart_data: bool = False
    rewarmup_steps: Count = 0

    @property
    def keys(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class PhaseKeys(Section):
    """The phases, and the ramp-up of the batch."""

    phases: tuple[PhaseEntry, ...]
    restart_data: bool
    enable_rampup_batch_size: bool
    per_device_batch_size_start: Annotated[PositiveFloat, _RAMPING_UP]
    per_device_batch_size_increment: Annotated[PositiveFloat, _RAMPING_UP]
    global_rampup_samples: Annotated[Positive, _RAMPING_UP]

    def check(self) -> None:
        starts = [entry.start_step for entry in self.phases]
        if starts != sorted(set(starts)):
            raise Refusal(f"phases has the start steps {starts}. Each must be later than the one before it.")
