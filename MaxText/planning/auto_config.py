"""`auto_config=true`: LUNA's rules. The choices are kept in the run's folder, so a resume makes none anew."""

import os
from collections.abc import Sequence
from typing import Any

from MaxText import console
from MaxText.data.batch import BatchPlan, plan_batches
from MaxText.errors import Refusal
from MaxText.kernels.devices import compute_capability
from MaxText.parallel import host_memory, hosts
from MaxText.parallel.hardware import GIB
from MaxText.planning.search import choose_layout
from MaxText.planning.target import Target
from MaxText.pyconfig import Config
from MaxText.pyconfig.phases import keys_set_by_phases
from MaxText.store.run_store import Record, RunStore
from MaxText.training.job import count_steps

_WARMUP_SHARE = 0.05
_GIB_PER_WORKER = 2


class _Choices(Record):
    """What was chosen when the run began, and for which hardware and keys."""

    FILE = "auto_config.json"
    IF_REMOVED = "auto_config chooses anew"

    hardware: str
    asked: dict[str, Any]
    learning: dict[str, Any]
    layout: dict[str, Any]


def auto_configure(config: Config, devices: Sequence[Any]) -> Config:
    """Returns the keys with its choices. On other hardware only the layout is chosen again, never what is learned."""
    if config.phases.enable_rampup_batch_size or keys_set_by_phases(config) - {"data_mixture", "data_mixture_unit"}:
        raise Refusal(
            "auto_config chooses one batch, but the run changes it. Use plan, and pass its overrides instead."
        )
    folder = RunStore.named(config.run)
    saved = hosts.from_first(_read, folder)
    target = Target(list(devices), None)
    asked = {"learning_rate": config.optimizer.learning_rate, "global_batch_size": config.batch.global_batch_size}
    fresh = _learning_choices(config, devices)
    # A key that the user has changed since then must reach the resume check.
    learning = saved["learning"] if saved.get("asked") == asked else fresh
    learning = {key: value for key, value in learning.items() if key in fresh}
    config = config.replace(**learning)
    if saved.get("hardware") == str(target) and saved["learning"] == learning and _suits(config, saved["layout"]):
        layout = saved["layout"] | _set_by_user(config, ("remat_policy", "grain_worker_count"))
    else:
        layout = hosts.gather(choose_layout(config, target) | _workers(config))[0]
        if hosts.is_first() and not saved:
            folder.write(_Choices(hardware=str(target), asked=asked, learning=learning, layout=layout))
    for key, value in (learning | layout).items():
        console.say(f"auto_config: {key}={value}")
    return config.replace(**layout)


def _read(folder: RunStore) -> dict[str, Any]:
    choices = folder.read(_Choices) if folder.has_checkpoints() else None
    return choices.model_dump() if choices else {}


def _set_by_user(config: Config, keys: Sequence[str]) -> dict[str, Any]:
    values = config.flat()
    return {key: values[key] for key in keys if key in config.given and values[key] not in ("auto", -1)}


def _suits(config: Config, layout: dict[str, Any]) -> bool:
    """Tells whether a layout has the mesh sizes that the user sets."""
    sizes = _set_by_user(config, [key for key in layout if key.endswith("_parallelism")])
    return sizes.items() <= layout.items()


def _learning_choices(config: Config, devices: Sequence[Any]) -> dict[str, Any]:
    sequences = config.batch.global_batch_size or plan_batches(config.batch, len(devices)).rows
    choices: dict[str, Any] = {"global_batch_size": sequences}
    if reference := config.planning.auto_config_reference_batch:
        choices["learning_rate"] = config.optimizer.learning_rate * (sequences / reference) ** 0.5
        choices["auto_config_reference_batch"] = sequences
    if not config.given & {"warmup_steps", "warmup_steps_fraction"}:
        steps = count_steps(config, BatchPlan(sequences, 1, sequences, config.batch.max_target_length))
        scheduled = config.optimizer.learning_rate_schedule_steps
        choices["warmup_steps"] = int(_WARMUP_SHARE * (steps if scheduled == -1 else scheduled))
    if "dtype" not in config.given:
        choices["dtype"] = _dtype(devices[0])
    return choices


def _dtype(device: Any) -> str:
    if device.platform == "cpu":
        return "float32"
    before_ampere = device.platform == "gpu" and compute_capability(device) < 8
    return "float16" if before_ampere else "bfloat16"


def _workers(config: Config) -> dict[str, int]:
    if "grain_worker_count" in config.given:
        return {}
    room = host_memory.total() // (_GIB_PER_WORKER * GIB)
    return {"grain_worker_count": min((os.cpu_count() or 2) // 2, room)}
