"""Plans a run of several phases: one mesh for them all, and each phase's own remat policy and micro batch."""

from typing import Any

from MaxText import console
from MaxText.errors import Refusal
from MaxText.planning.search import choose_layout
from MaxText.planning.target import Target
from MaxText.pyconfig import Config
from MaxText.pyconfig.phases import BATCH_SIZE_KEYS
from MaxText.training import phases

_OF_A_PHASE = ("remat_policy", "per_device_batch_size", "gradient_accumulation_steps")


def choose_layouts(config: Config, target: Target) -> dict[str, Any]:
    """Returns the overrides of the whole run. With several phases, they include `phases`, written anew."""
    reached, plans, steps = phases.plan_phases(config, len(target.devices), micro_is_open=True)
    if len(reached) == 1:
        return choose_layout(config, target)

    # The longest rows need the most from the mesh, and the fewest rows leave it the least choice.
    shapes = [
        (-plan.length, plan.rows, phase.config.memory.remat_policy) for phase, plan in zip(reached, plans, strict=True)
    ]
    mesh: dict[str, Any] = {}
    chosen = {}
    for shape in sorted(set(shapes)):
        phase = reached[shapes.index(shape)]
        console.say(f"the phase from step {phase.start}:")
        try:
            layout = choose_layout(phase.config.override(**mesh).replace(max_train_tokens=0, steps=steps), target)
        except Refusal as refusal:
            raise phases.of_phase(refusal, phase.start) from None
        mesh |= {key: value for key, value in layout.items() if key not in _OF_A_PHASE}
        chosen[shape] = {key: layout[key] for key in _OF_A_PHASE}

    entries = {entry["start_step"]: entry for entry in config.flat("phases")["phases"]}
    for phase, shape in zip(reached, shapes, strict=True):
        if phase.start or phase.start in entries:
            own = entries.get(phase.start, {"start_step": phase.start})
            entries[phase.start] = {key: own[key] for key in own if key not in BATCH_SIZE_KEYS} | chosen[shape]
    without_rampup = {"enable_rampup_batch_size": False} if config.phases.enable_rampup_batch_size else {}
    return mesh | chosen[shapes[0]] | without_rampup | {"phases": [entries[start] for start in sorted(entries)]}
