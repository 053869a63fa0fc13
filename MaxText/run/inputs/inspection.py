"""Reads a run's batches without training, and describes them."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Mapping
from typing import IO

import numpy as np
from etils import epath

from MaxText import console
from MaxText.data import usage
from MaxText.data.batch import Batch, BatchPlan, BatchWithState, HostShard, plan_batches
from MaxText.errors import Refusal
from MaxText.parallel import hosts
from MaxText.pyconfig import Config
from MaxText.run import extensions
from MaxText.run.inputs.loader import Data, open_data
from MaxText.run.job import count_steps
from MaxText.run.startup import start_for_training
from MaxText.tokenizer import Tokenizer

# Without batches_file, reading stops at either.
_SAMPLE_BATCHES = 200
_SAMPLE_SECONDS = 5

_SHOWN_ROWS = 3
_SHOWN_SEGMENTS = 4
_SHOWN_CHARS = 200
_WRITTEN_ARRAYS = ("inputs", "targets", "segment_ids", "loss_weights")


@dataclasses.dataclass
class _Totals:
    """What has been read so far."""

    batches: int = 0
    targets: int = 0
    targets_with_loss: int = 0
    segments: int = 0
    seconds: float = 0.0  # Spent waiting for the loader.
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Those of the last batch.

    def add(self, loaded: BatchWithState) -> None:
        self.batches += 1
        self.targets += int(np.count_nonzero(loaded.batch.segment_ids))
        self.targets_with_loss += int(np.count_nonzero(loaded.batch.loss_weights))
        self.segments += int(loaded.batch.segment_ids.max(axis=1).sum())
        self.metrics = loaded.metrics


def inspect(config: Config) -> None:
    """Carries out `inspect_data`."""
    config, devices = start_for_training(config)
    plan = plan_batches(config.batch, len(devices))
    data = open_data(config, extensions.dataset(config))
    steps = range(data.first_step, count_steps(config, plan))
    if not steps:
        raise Refusal(f"The data continues at step {steps.start}, but the run ends at steps={steps.stop}. Raise steps.")
    if not hosts.is_first():
        return
    if path := config.inspect.batches_file:
        with _create(path) as file:
            totals = _read(data, plan, steps, file)
    else:
        totals = _read(data, plan, steps[:_SAMPLE_BATCHES], file=None)
    if totals.batches:
        _summarize(totals, plan)
    if path:
        console.say(f"Wrote {totals.batches * plan.rows:,} sequences to {path}")


def _read(data: Data, plan: BatchPlan, steps: range, file: IO[str] | None) -> _Totals:
    totals = _Totals()
    with contextlib.closing(data.train.batches(HostShard.whole(plan.rows))) as batches:
        for step in steps:
            started = time.perf_counter()
            loaded = next(batches)
            totals.seconds += time.perf_counter() - started
            if loaded.ended:
                console.say(f"The data ends after {step} steps.")
                break
            if not totals.batches:
                _show_rows(loaded.batch, data.tokenizer)
            totals.add(loaded)
            if file:
                _write_rows(file, step, loaded.batch)
            elif totals.seconds > _SAMPLE_SECONDS:
                break
    return totals


def _create(path: str) -> IO[str]:
    file = epath.Path(path).expanduser()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        return file.open("w")
    except OSError as error:
        raise Refusal(f"batches_file={path} cannot be written: {error.strerror}. Choose another.") from None


def _write_rows(file: IO[str], step: int, batch: Batch) -> None:
    for row in range(len(batch.inputs)):
        arrays = {name: getattr(batch, name)[row].tolist() for name in _WRITTEN_ARRAYS}
        file.write(json.dumps({"step": step} | arrays) + "\n")


def _show_rows(batch: Batch, tokenizer: Tokenizer | None) -> None:
    for row, segment_ids in enumerate(batch.segment_ids[:_SHOWN_ROWS]):
        padding = np.count_nonzero(segment_ids == 0)
        console.say(f"row {row}: {segment_ids.max()} segment(s), {padding} slots of padding")
        for segment in range(1, min(segment_ids.max(), _SHOWN_SEGMENTS) + 1):
            inputs = batch.inputs[row, segment_ids == segment].tolist()
            last_target = int(batch.targets[row, segment_ids == segment][-1])
            text = _readable([*inputs, last_target], tokenizer)
            console.say(f"  {text[:_SHOWN_CHARS]!r}{' ...' if len(text) > _SHOWN_CHARS else ''}")


def _readable(ids: list[int], tokenizer: Tokenizer | None) -> str:
    """Returns the text of some ids, with BOS and EOS shown. Without a tokenizer, it is their numbers."""
    if not tokenizer:
        return " ".join(map(str, ids))
    names = {tokenizer.bos_id: "<bos>", tokenizer.eos_id: "<eos>"}
    text = ""
    start = 0
    for index, token in enumerate(ids):
        if token in names:
            text += tokenizer.decode(ids[start:index]) + names[token]
            start = index + 1
    return text + tokenizer.decode(ids[start:])


def _summarize(totals: _Totals, plan: BatchPlan) -> None:
    console.say(
        f"read: {totals.batches:,} batches of {plan.rows} rows of {plan.length}, with {totals.targets:,} targets"
    )
    efficiency = totals.targets / (totals.batches * plan.tokens)
    segments_per_row = totals.segments / (totals.batches * plan.rows)
    console.say(f"packing efficiency: {efficiency:.1%}; {segments_per_row:.1f} segments a row")
    if totals.targets_with_loss < totals.targets:
        console.say(f"loss mask: {totals.targets_with_loss / totals.targets:.1%} of the targets have a loss")
    epochs = usage.by_source(totals.metrics, usage.EPOCHS)
    for name, tokens in usage.by_source(totals.metrics, usage.TOKENS).items():
        title = f"source {name}".strip()
        console.say(f"{title}: {tokens / totals.metrics[usage.TOKENS]:.1%} of the tokens, {epochs[name]:.3g} epochs")
    console.say(f"loader speed: {totals.targets / totals.seconds:,.0f} tokens/s")
