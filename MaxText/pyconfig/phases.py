"""The keys of each phase: those of the run, with the changes of `phases` and of the batch's ramp-up."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from MaxText import console
from MaxText.errors import Refusal
from MaxText.pyconfig import aliases
from MaxText.pyconfig.config import Config, same_value
from MaxText.pyconfig.sections.model import PositionKeys
from MaxText.pyconfig.sections.run import BatchKeys, PhaseEntry

ROPE_KEYS = frozenset(PositionKeys.model_fields) - {
    "use_untrainable_positional_embedding",
    "trainable_position_size",
    "use_rope",
}
BATCH_SIZE_KEYS = frozenset({"global_batch_size", "per_device_batch_size", "gradient_accumulation_steps"})
_CHANGEABLE = {
    "data_mixture",
    "data_mixture_unit",
    "distill_alpha",
    "remat_policy",
    *BatchKeys.model_fields,
    *ROPE_KEYS,
}
_OTHER_SOURCES = ("grain_train_files", "hf_path", "dataset_path")
VARYING_KEYS = frozenset({*_CHANGEABLE, *_OTHER_SOURCES})  # All that may differ between a run's checkpoints by phase.
_MOST_RAMPUP_STAGES = 64  # Each is a program to compile.


class Phase(NamedTuple):
    """A stretch of a run in which no key changes. It lasts until the next one starts."""

    start: int
    config: Config
    restarts_data: bool = False


def with_first_phase(config: Config, from_arguments: Collection[str] = ()) -> Config:
    """Checks every entry of `phases`. Returns the keys as they are at step 0, where an entry may start too.

    `from_arguments` has the keys of the command line, whose writer need not have seen the phases of a config.
    """
    phases = listed(config)
    for entry in config.phases.phases[:1]:
        if entry.start_step == 0:
            now = phases[0].config.flat()
            for key in sorted(
                key for key, value in config.flat().items() if key in config.chosen and value != now[key]
            ):
                if key in from_arguments and "phases" not in from_arguments:
                    raise Refusal(
                        f"{key} would have no effect: the config's phase at step 0 replaces it. Set it there."
                    )
                console.warn_once(f"{key} has no effect, since the phase at step 0 replaces it.")
    return phases[0].config


def listed(config: Config) -> list[Phase]:
    """Returns the phases that `phases` makes, without the ramp-up. The first starts at step 0."""
    phases = [Phase(0, config)]
    for entry in config.phases.phases:
        try:
            phase = Phase(entry.start_step, _changed_by(entry, phases), entry.restart_data)
        except Refusal as refusal:
            raise Refusal(f"phases, at start_step {entry.start_step}: {refusal}") from None
        phases = [*phases, phase] if entry.start_step else [phase]
    return phases


def resolve(config: Config, devices: int) -> list[Phase]:
    """Returns all phases of a run on this number of devices. Each size of the ramp-up is one too."""
    phases = listed(config)
    if not config.phases.enable_rampup_batch_size:
        return phases
    sizes = _rampup_sizes(config, devices)
    end = max(sizes)
    for entry in config.phases.phases:
        if 0 < entry.start_step < end and entry.keys.keys() & BATCH_SIZE_KEYS:
            raise Refusal(
                f"The phase at step {entry.start_step} sets the batch, but its ramp-up lasts until step {end}. "
                "Start it later, or lower global_rampup_samples."
            )
    ramped = []
    for start in sorted(sizes.keys() | {phase.start for phase in phases}):
        phase = [each for each in phases if each.start <= start][-1]
        own = phase.config
        if start < end:
            own = own.replace(per_device_batch_size=sizes[max(step for step in sizes if step <= start)])
        ramped.append(Phase(start, own, phase.restarts_data and start == phase.start))
    return ramped


def keys_set_by_phases(config: Config) -> set[str]:
    """Returns the keys that any entry of `phases` changes."""
    return {aliases.RENAMED.get(key, key) for entry in config.phases.phases for key in entry.keys}


def _changed_by(entry: PhaseEntry, earlier: list[Phase]) -> Config:
    config = earlier[-1].config
    keys = aliases.respell(entry.keys, "in it", same_value)
    if others := sorted(keys.keys() - _CHANGEABLE):
        raise Refusal(
            f"{others[0]} cannot change in a phase. A phase takes data_mixture, the batch keys, max_target_length, "
            "the RoPE keys, remat_policy, distill_alpha, restart_data and rewarmup_steps."
        )
    # Either of these settles the other, so the one that the phase sets wins.
    if "global_batch_size" in keys:
        keys.setdefault("gradient_accumulation_steps", 1)
    elif "gradient_accumulation_steps" in keys:
        keys["global_batch_size"] = 0
    if "data_mixture" in keys:
        if not keys["data_mixture"]:
            raise Refusal("data_mixture is empty. Name a source, or leave the key out.")
        if config.data.dataset_type not in ("auto", "grain"):
            raise Refusal(f"data_mixture names files, but dataset_type={config.data.dataset_type}. Leave that out.")
        keys["data_mixture"] = _with_known_files(keys["data_mixture"], earlier)
        return config.override(**keys).replace(**dict.fromkeys(_OTHER_SOURCES, ""))
    return config.override(**keys)


def _with_known_files(mixture: Any, earlier: list[Phase]) -> Any:
    """A source that an earlier phase has need not repeat its files, its tokenizer and its fim_rate."""
    if not isinstance(mixture, list | tuple) or not all(isinstance(source, Mapping) for source in mixture):
        return mixture  # The key's own type refuses it.
    known = {
        source.name: {"files": source.files, "tokenizer": source.tokenizer, "fim_rate": source.fim_rate}
        for phase in earlier
        for source in phase.config.data.data_mixture
    }
    return [known.get(str(source.get("name")), {}) | dict(source) for source in mixture]


def _rampup_sizes(config: Config, devices: int) -> dict[int, float]:
    """Returns each per_device_batch_size by its first step. The sizes before the last share the samples evenly."""
    keys = config.phases
    batch = config.batch
    if batch.global_batch_size:
        raise Refusal(
            "enable_rampup_batch_size raises per_device_batch_size, but global_batch_size fixes the batch. "
            "Leave it out, or change it with phases."
        )
    first = keys.per_device_batch_size_start
    increment = keys.per_device_batch_size_increment
    stages = (batch.per_device_batch_size - first) / increment
    if not 1 - 1e-9 <= stages <= _MOST_RAMPUP_STAGES or not math.isclose(stages, round(stages)):
        raise Refusal(
            f"per_device_batch_size_start={first:g} does not rise to per_device_batch_size="
            f"{batch.per_device_batch_size:g} in 1 to {_MOST_RAMPUP_STAGES} whole steps of "
            f"per_device_batch_size_increment={increment:g}. Change one of them."
        )
    sizes = {}
    step = 0
    for stage in range(round(stages)):
        sizes[step] = first + stage * increment
        rows = sizes[step] * devices * batch.gradient_accumulation_steps
        step += math.ceil(keys.global_rampup_samples / round(stages) / rows)
    return sizes | {step: batch.per_device_batch_size}
