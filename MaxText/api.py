"""The public Python interface. Keys are those of configs/base.yml. Bad input raises `Refusal`."""

import dataclasses
import os
from typing import Any

from MaxText.errors import Refusal, RunFailure
from MaxText.pyconfig import Request
from MaxText.run.config import config_for_trained, config_for_training
from MaxText.run.folder import RunFolder
from MaxText.run.train import train_run
from MaxText.run.trained.model import Model

__all__ = ["Model", "Refusal", "RunFailure", "TrainResult", "load", "train"]


@dataclasses.dataclass(frozen=True)
class TrainResult:
    folder: str
    steps: int  # Completed in the whole run.
    loss: float | None  # Of the last step; None if this call ran none.
    eval_loss: float | None


def train(config: str | os.PathLike[str] = "base.yml", **keys: Any) -> TrainResult:
    """Trains, or resumes the run of that name."""
    resolved = config_for_training(Request(os.fspath(config), keys))
    progress = train_run(resolved)
    return TrainResult(str(RunFolder.named(resolved.run).path), progress.steps, progress.loss, progress.eval_loss)


def load(source: str | os.PathLike[str], **keys: Any) -> Model:
    """Opens a run folder or a checkpoint folder."""
    return Model(config_for_trained(Request(overrides=keys | {"load_parameters_path": os.fspath(source)})))
