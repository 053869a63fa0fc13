"""`auto_config=true`: LUNA's rules. The choices are kept in the run's folder, so a resume makes none anew."""

import json
import os
from collections.abc import Sequence
from typing import Any

import psutil

from MaxText import console
from MaxText.data.batch import BatchPlan, plan_batches
from MaxText.parallel import hosts
from MaxText.pyconfig import Config
from MaxText.run.folder import RunFolder
from MaxText.run.job import count_steps
from MaxText.run.planning.search import GIB, Target, choose_layout

_FORMAT = 1
_WARMUP_SHARE = 0.05
_GIB_PER_WORKER = 2


def auto_configure(config: Config, devices: Sequence[Any]) -> Config:
    """On other hardware only the layout is chosen again; what is learned must not change."""
    file = RunFolder.named(config.run).path / "auto_config.json"
    resumed = hosts.is_first() and file.exists() and any(RunFolder.named(config.run).checkpoints.glob("[0-9]*"))
    saved = hosts.gather(json.loads(file.read_text()) if resumed else {})[0]
    hardware = f"{len(devices)} x {devices[0].device_kind}"
    asked = {"learning_rate": config.optimizer.learning_rate, "global_batch_size": config.batch.global_batch_size}
    fresh = _learning_choices(config, devices)
    # A key that the user has changed since then must reach the resume check.
    learning = saved["learning"] if saved.get("asked") == asked else fresh
    learning = {key: value for key, value in learning.items() if key in fresh}
    config = config.replace(**learning)
    if saved.get("hardware") == hardware and saved["learning"] == learning:
        layout = saved["layout"] | {key: value for key, value in config.changed().items() if key in _KEPT_IF_SET}
    else:
        layout = hosts.gather(choose_layout(config, Target(list(devices), None)) | _workers(config))[0]
        if hosts.is_first() and not saved:
            file.parent.mkdir(parents=True, exist_ok=True)
            choices = {"format": _FORMAT, "hardware": hardware, "asked": asked, "learning": learning, "layout": layout}
            file.write_text(json.dumps(choices, indent=1))
    for key, value in (learning | layout).items():
        console.say(f"auto_config: {key}={value}")
    return config.replace(**layout)


_KEPT_IF_SET = ("remat_policy", "grain_worker_count")


def _learning_choices(config: Config, devices: Sequence[Any]) -> dict[str, Any]:
    rows = config.batch.global_batch_size or plan_batches(config.batch, len(devices)).rows
    choices: dict[str, Any] = {"global_batch_size": rows}
    if reference := config.planning.auto_config_reference_batch:
        rate = config.optimizer.learning_rate * (rows / reference) ** 0.5
        choices |= {"learning_rate": rate, "auto_config_reference_batch": rows}
    if not config.given & {"warmup_steps", "warmup_steps_fraction"}:
        steps = count_steps(config, BatchPlan(rows, 1, rows, config.batch.max_target_length))
        scheduled = config.optimizer.learning_rate_schedule_steps
        choices["warmup_steps"] = int(_WARMUP_SHARE * (steps if scheduled == -1 else scheduled))
    if "dtype" not in config.given:
        old_gpu = devices[0].platform == "gpu" and float(getattr(devices[0], "compute_capability", 8)) < 8
        choices["dtype"] = "float32" if devices[0].platform == "cpu" else "float16" if old_gpu else "bfloat16"
    return choices


def _workers(config: Config) -> dict[str, int]:
    room = psutil.virtual_memory().total // (_GIB_PER_WORKER * GIB)
    return {} if "grain_worker_count" in config.given else {"grain_worker_count": min((os.cpu_count() or 2) // 2, room)}
