"""Starts the devices of a training run, and settles the keys that depend on them."""

from typing import Any

from MaxText.data.build import lingua
from MaxText.parallel import runtime
from MaxText.planning.auto_config import auto_configure
from MaxText.pyconfig import Config
from MaxText.run import agreement


def start_for_training(config: Config) -> tuple[Config, list[Any]]:
    """Joins the other processes. Returns the keys as settled for this hardware, and the devices of all hosts."""
    devices = runtime.start(config.runtime)
    agreement.check_settings(config)
    config = lingua.fit_batch(config, len(devices))
    if config.planning.auto_config:
        config = auto_configure(config, devices)
    return config, devices
