"""Reads a run's batches without training, and describes them."""

import contextlib
import dataclasses
import functools
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import numpy as np
from etils import epath

from MaxText import console, storage
from MaxText.data import preview, usage
from MaxText.data.batch import Batch, BatchPlan, BatchWithState, HostShard
from MaxText.data.build.loaders import Data, open_phases
from MaxText.data.phased import PhaseData, PhasedBatches
from MaxText.errors import Refusal, RunFailure
from MaxText.parallel import hosts
from MaxText.pyconfig import Config, Request, Trait, keys_with, load
from MaxText.pyconfig.config import is_key
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.phases import Phase
from MaxText.run.startup import start_for_training
from MaxText.store.run_store import RunStore
from MaxText.tokenizer import Tokenizer
from MaxText.training import phases

# Without batches_file, reading a phase stops at either.
_SAMPLE_BATCHES = 200
_SAMPLE_SECONDS = 5

_SHOWN_ROWS = 3
_SHOWN_SEGMENTS = 4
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
    before: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Those of the batch before the first.
    ended: bool = False

    def add(self, loaded: BatchWithState) -> None:
        self.batches += 1
        self.targets += int(np.count_nonzero(loaded.batch.segment_ids))
        self.targets_with_loss += int(np.count_nonzero(loaded.batch.loss_weights))
        self.segments += int(loaded.batch.segment_ids.max(axis=1).sum())
        self.metrics = loaded.metrics


def with_keys_of_run(request: Request) -> Request:
    """Returns the request with the stored keys of the run that it names, unless it names data of its own."""
    config = load(request)
    has_dataset = "dataset" in config.extensions.replacements
    if not config.run.run_name or has_dataset or config.changed().keys() & keys_with(Trait.NAMES_DATA):
        return request
    run = RunStore.named(config.run)
    if not run.config.exists():
        raise Refusal(f"There is no run at {run.path}, and no data is named. Check run_name, or name the data.")
    saved = {key: value for key, value in run.saved_keys().items() if is_key(key)}
    if not any(saved[key] != defaults()[key] for key in keys_with(Trait.NAMES_DATA) & saved.keys()):
        raise Refusal(f"The keys of {run.path} name no data. Add the plug-in or the files that it was trained on.")
    # The run's plug-ins are not imported, as opening a folder must not run code that it points to.
    skipped = {"plugins", "run_name", "base_output_directory", "rebuild_token_cache", *config.given}
    own = {key: value for key, value in saved.items() if key not in skipped and value != defaults().get(key)}
    own |= {key: saved[key] for key in {"max_target_length"} - skipped}
    return dataclasses.replace(request, overrides=own | dict(request.overrides))


def inspect(config: Config) -> None:
    """Carries out `inspect_data`."""
    config, devices = start_for_training(config)
    config.report_keys_idle_in_training()
    reached, plans, steps = phases.plan_phases(config, config.recovery.planned_devices or len(devices))
    data = open_phases([phase.config for phase in reached], plans)
    first = data[0].first_step
    if first >= steps:
        raise Refusal(f"The data continues at step {first}, but the run ends at steps={steps}. Raise steps.")
    if not hosts.is_first():
        return
    phases.describe_data(config, {phase.start: plan for phase, plan in zip(reached, plans, strict=True)}, data, steps)
    path = config.inspect.batches_file
    read = {os.path.realpath(file.path) for own in data for corpus in own.corpora for file in corpus.files}
    if path and os.path.realpath(os.path.expanduser(path)) in read:
        raise Refusal(f"batches_file={path} is one of the files that are read. Name another.")
    with _create(path) if path else contextlib.nullcontext() as file:
        rows = _read_phases(reached, plans, data, range(first, steps), file)
    if path:
        console.say(f"Wrote {rows:,} sequences to {path}")


def _read_phases(
    reached: Sequence[Phase], plans: Sequence[BatchPlan], data: Sequence[Data], steps: range, file: IO[str] | None
) -> int:
    """Describes each phase, and returns the number of rows read. Without a file, it reads only a sample of each."""
    readers = [
        PhaseData(phase.start, functools.partial(own.train.batches, HostShard.whole(plan.rows)), phase.restarts_data)
        for phase, plan, own in zip(reached, plans, data, strict=True)
    ]
    stops = [*(phase.start for phase in reached[1:]), steps.stop]
    rows = 0
    totals = _Totals()
    with contextlib.ExitStack() as stack:
        batches = None
        for index, (phase, plan, stop) in enumerate(zip(reached, plans, stops, strict=True)):
            own_steps = range(max(phase.start, steps.start), stop)
            if not own_steps:
                continue
            if len(reached) > 1:
                console.say(f"phase {index}, steps {own_steps.start} to {stop - 1}:")
            if batches is None or file is None:
                batches = PhasedBatches(readers, own_steps.start, (), gather=lambda state: [state])
                stack.callback(batches.close)
            totals = _Totals(before=totals.metrics if file else {})
            _read(batches, own_steps if file else own_steps[:_SAMPLE_BATCHES], data[0].tokenizer, totals, file)
            if totals.batches:
                _summarize(totals, plan)
            rows += totals.batches * plan.rows
            if totals.ended and file:
                break
    return rows


def _read(
    batches: PhasedBatches, steps: range, tokenizer: Tokenizer | None, totals: _Totals, file: IO[str] | None
) -> None:
    for step in steps:
        started = time.perf_counter()
        loaded = next(batches)
        totals.seconds += time.perf_counter() - started
        if loaded.ended:
            console.say(f"The data ends after {step} steps.")
            totals.ended = True
            return
        if not totals.batches:
            _show_rows(loaded.batch, tokenizer)
        totals.add(loaded)
        if file:
            _write_rows(file, step, loaded.batch)
        elif totals.seconds > _SAMPLE_SECONDS:
            return


@contextlib.contextmanager
def _create(path: str) -> Iterator[IO[str]]:
    """A file that cannot be written to its end is removed, since it would pass for all of the batches."""
    target = storage.locate(path) if storage.is_remote(path) else epath.Path(path).expanduser()
    storage.check_replaceable(target, "batches_file", rb'{"step": \d+, "inputs": ')
    try:
        storage.make_folder(target.parent)
        file = target.open("w")
    except OSError as error:
        raise Refusal(f"batches_file={path} cannot be written: {error.strerror}. Choose another.") from None
    try:
        with file:
            yield file
    except BaseException as error:
        if storage.is_remote(target) or (os.path.isfile(target) and not os.path.islink(target)):
            storage.remove_file(target)
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            raise RunFailure(
                f"batches_file={path} cannot be written: {storage.reason(error)}. Make room, or lower steps."
            ) from None
        raise


def _write_rows(file: IO[str], step: int, batch: Batch) -> None:
    for row in range(len(batch.inputs)):
        arrays = {name: getattr(batch, name)[row].tolist() for name in _WRITTEN_ARRAYS}
        file.write(json.dumps({"step": step} | arrays) + "\n")


def _show_rows(batch: Batch, tokenizer: Tokenizer | None) -> None:
    # The second half of a pair's row is numbered as a sequence of its own. Here it is to be a further segment.
    is_real = batch.segment_ids > 0
    readable = preview.Readable(tokenizer)
    batch = batch._replace(segment_ids=np.cumsum(is_real & (batch.positions == 0), axis=1) * is_real)
    for row, segment_ids in enumerate(batch.segment_ids[:_SHOWN_ROWS]):
        padding = np.count_nonzero(segment_ids == 0)
        console.say(f"row {row}: {segment_ids.max()} segment(s), {padding} slots of padding")
        for segment in range(1, min(segment_ids.max(), _SHOWN_SEGMENTS) + 1):
            inputs = batch.inputs[row, segment_ids == segment].tolist()
            ids = [*inputs, int(batch.targets[row, segment_ids == segment][-1])]
            has_loss = [False, *(batch.loss_weights[row, segment_ids == segment] > 0)]
            if all(has_loss[1:]):
                console.say(f"  {readable.excerpt(ids)}")
            else:
                console.say("\n    ".join([f"  segment {segment}:", *preview.masked_lines(ids, has_loss, readable)]))


def _summarize(totals: _Totals, plan: BatchPlan) -> None:
    console.say(
        f"read: {totals.batches:,} batches of {plan.rows} sequences of {plan.length}, with {totals.targets:,} targets"
    )
    efficiency = totals.targets / (totals.batches * plan.tokens)
    segments_per_row = totals.segments / (totals.batches * plan.rows)
    console.say(f"packing efficiency: {efficiency:.1%}; {segments_per_row:.1f} segments per sequence")
    if totals.targets_with_loss < totals.targets:
        console.say(f"loss mask: {totals.targets_with_loss / totals.targets:.1%} of the targets have a loss")
    if too_long := totals.metrics.get(usage.TOO_LONG):
        console.say(f"too long: {too_long:,.0f} of the records read so far")
    epochs = usage.by_source(totals.metrics, usage.EPOCHS)
    tokens = {name: value - totals.before.get(name, 0) for name, value in totals.metrics.items()}
    for name, own_epochs in epochs.items() if usage.TOKENS in tokens else ():
        share = tokens[f"{usage.TOKENS}/{name}".rstrip("/")] / tokens[usage.TOKENS]
        console.say(f"{f'source {name}'.strip()}: {share:.1%} of the tokens, {own_epochs:.3g} epochs")
    console.say(f"loader speed: {totals.targets / totals.seconds:,.0f} tokens/s")
