"""Finds runs by name, folder or glob, and reads what each has reached."""

import dataclasses
import glob
import json
import math
import re
import statistics
from typing import Any

from etils import epath

from MaxText import storage, tokenizer
from MaxText.evaluation.by_document import OWN_DATA, has_own_data
from MaxText.store.run_store import RunStore
from MaxText.telemetry.files import EVENTS, METRICS, SAMPLES, read_records
from MaxText.telemetry.history import FLOPS, PARAMETERS, TOKENS_WITH_PADDING, Run
from MaxText.telemetry.results import is_score

_DEPTHS = ("", "/*", "/*/*")  # A run, a folder of seeds, and a sweep.
_LAST_SHARE = 0.05  # Of the steps. Their mean stands for the loss of a run that evaluates nothing.
_WORSE_THAN_UNTRAINED = 1.1
_OF_TOKENIZING = ("lowercase", "special_markers", "add_eos")


def find_runs(name: str, base_output_directory: str) -> list[RunStore]:
    """Returns the runs that a name, a folder or a glob stands for. It is sought under the base directory first."""
    is_absolute = storage.is_remote(name) or name.startswith(("/", "~"))
    parents = [""] if is_absolute else [f"{storage.locate(base_output_directory)}/", f"{storage.locate('.')}/"]
    for parent in parents:
        if (folder := RunStore(storage.locate(parent + name))).config.exists():
            return [folder]
        own = str(storage.locate(name)) if is_absolute else name.rstrip("/")
        for pattern in dict.fromkeys([glob.escape(own), own]):
            found = [
                path for depth in _DEPTHS for path in storage.find(f"{glob.escape(parent)}{pattern}{depth}/config.yml")
            ]
            if found:
                return [RunStore(storage.locate(path).parent) for path in sorted(found)]
    return []


def read_run(folder: RunStore, name: str) -> Run:
    records, events, samples = (read_records(folder.path / file) for file in (METRICS, EVENTS, SAMPLES))
    keys = folder.readable_keys()
    return Run(name, records, events, keys, samples, _tokens_of(folder.tokenizer, keys))


def _tokens_of(saved: epath.Path, keys: dict[str, Any]) -> str:
    """Returns what tells a run's tokens from others. A run on token ids may keep no tokenizer, and has only a size."""
    try:
        kept = tokenizer.load_saved(saved)
    except (ValueError, KeyError):  # With a damaged one, the run is like no other.
        return str(saved)
    return tokenizer.digest(kept) if kept else f"{keys.get('vocab_size')} ids"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Where a run has ended."""

    totals: dict[str, int]  # Its parameters, tokens and flops, where it has logged them.
    training_loss: float  # The mean of the last steps.
    late_gain: float  # The share by which that has fallen in the second half of the run.
    losses: dict[str, float]  # Of the sets that it is judged by: its own evaluation data, or else each named set.
    targets: dict[str, float]  # How many each of those has.
    scores: dict[str, float]  # All metrics of the last evaluation.
    tokenizing: str  # Equal for runs whose losses per token can be compared.
    has_blown_up: bool  # Training only ends a run whose loss stays NaN. This one may be finite, and useless.

    @classmethod
    def of(cls, run: Run) -> "Outcome":
        last = {name: value for record in run.records for name, value in record.items()}
        counts = {"parameters": PARAMETERS, "tokens": TOKENS_WITH_PADDING, "flops": FLOPS}
        curve = [loss for _, loss in run.series("learning/loss")] or [math.nan]
        training_loss = statistics.fmean(curve[-math.ceil(_LAST_SHARE * len(curve)) :])
        reach = max(len(curve) // 10, 1)
        halfway = statistics.fmean(curve[max(len(curve) // 2 - reach, 0) : len(curve) // 2 + reach])
        untrained = max(math.log(run.keys.get("vocab_size", 1)), curve[0])

        evaluations = [record for record in run.records if "eval/avg_loss" in record]
        evaluation = evaluations[-1] if evaluations else {}
        sets = [found[1] for name in evaluation if (found := re.fullmatch("eval/([^/]+)/total_weights", name))]
        sets = [name for name in sets if name != "ema"]
        losses = {name: evaluation[f"eval/{name}/loss"] for name in sets}
        targets = {name: evaluation[f"eval/{name}/total_weights"] for name in sets}
        if evaluation and (has_own_data(run.keys) or not sets):
            losses = {OWN_DATA: evaluation["eval/avg_loss"]}
            targets = {OWN_DATA: evaluation["eval/total_weights"]}
        is_finite = math.isfinite(training_loss + sum(losses.values()))
        return cls(
            totals={column: round(last[name]) for column, name in counts.items() if name in last},
            training_loss=training_loss,
            late_gain=halfway / training_loss - 1 if training_loss > 0 else 0.0,
            losses=losses,
            targets=targets,
            scores={name: value for name, value in last.items() if is_score(name)},
            tokenizing=json.dumps([run.tokenizer, *map(run.keys.get, _OF_TOKENIZING)]),
            has_blown_up=not is_finite or training_loss > _WORSE_THAN_UNTRAINED * untrained,
        )

    @property
    def loss(self) -> float:
        """The mean over the sets, each of which counts the same."""
        return statistics.fmean(self.losses.values()) if self.losses else self.training_loss

    @property
    def bits_per_byte(self) -> float | None:
        """The mean over the named sets, if there are any."""
        own = [value for name, value in self.scores.items() if re.fullmatch("eval/[^/]+/bits_per_byte", name)]
        return statistics.fmean(own) if own else None
