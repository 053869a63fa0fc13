"""A callback: stops the run once the evaluation loss no longer improves.

python examples/early_stopping.py
maxloom train run_name=patient_plugin plugins=examples/early_stopping.py eval_interval=20 patience=2
"""

import dataclasses
import math
import sys

from MaxText import api


@dataclasses.dataclass
class EarlyStopping:
    """Stops after `patience` evaluations in a row that gain less than `min_gain`. A resume counts afresh."""

    patience: int = 2
    min_gain: float = 0.05
    best_loss: float = math.inf
    evaluations_since_best: int = 0

    def __call__(self, event: api.Event) -> None:
        loss = event.metrics.get("eval/avg_loss")
        if loss is None:  # This step was not evaluated.
            return
        if loss < self.best_loss - self.min_gain:
            self.best_loss = loss
            self.evaluations_since_best = 0
            return
        self.evaluations_since_best += 1
        if self.evaluations_since_best >= self.patience:
            print(f"Stopping after step {event.step}: the evaluation loss has stayed near {self.best_loss:.3f}.")
            event.stop()


def from_keys(keys: api.Keys) -> EarlyStopping:
    if keys["eval_interval"] <= 0:
        raise api.Refusal("Early stopping needs evaluations. Set eval_interval.")
    return EarlyStopping(keys["patience"], keys["min_gain"])


def register(plugin: api.Plugin) -> None:
    plugin.add_key("patience", 2, "How many evaluations in a row may fail to improve.")
    plugin.add_key("min_gain", 0.05, "The least fall in the evaluation loss that counts as an improvement.")
    plugin.add_callback(from_keys)


if __name__ == "__main__":
    keys = {"run_name": "patient", "eval_interval": 20} | dict(argument.split("=", 1) for argument in sys.argv[1:])
    print(api.train(callbacks=[EarlyStopping()], **keys))
