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
from MaxText.data.batch import Batch, HostShard, plan_batches
from MaxText.data.usage import by_source
from MaxText.errors import Refusal
from MaxText.parallel import hosts
from MaxText.pyconfig import Config
from MaxText.run.compile import start_for_training
from MaxText.run.inputs.loader import open_data
from MaxText.run.job import count_steps
from MaxText.tokenizer import Tokenizer

_SAMPLE_BATCHES, _SAMPLE_SECONDS = 200, 5  # Without batches_file, reading stops at either.
_SHOWN_ROWS, _SHOWN_DOCUMENTS, _SHOWN_CHARS = 3, 4, 200
_WRITTEN = ("inputs", "targets", "segment_ids", "loss_weights")


@dataclasses.dataclass
class _Tally:
    batches: int = 0
    slots: int = 0
    targets: int = 0
    pieces: int = 0
    seconds: float = 0.0
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)


def inspect(config: Config) -> None:
    config, devices = start_for_training(config)
    plan, data, tally = plan_batches(config.batch, len(devices)), open_data(config), _Tally()
    steps, path = range(data.first_step, count_steps(config, plan)), config.inspect.batches_file
    if not steps:
        raise Refusal(f"The data continues at step {steps.start}, but the run ends at steps={steps.stop}. Raise steps.")
    if not hosts.is_first():
        return
    with contextlib.ExitStack() as stack:
        file, deliveries = path and stack.enter_context(_create(path)), data.train.batches(HostShard.whole(plan.rows))
        stack.callback(getattr(deliveries, "close", lambda: None))
        for step in steps if file else steps[:_SAMPLE_BATCHES]:
            started = time.perf_counter()
            batch, _, metrics, ended = next(deliveries)
            tally.seconds += time.perf_counter() - started
            if ended:
                console.say(f"The data ends after {step} steps.")
                break
            if not tally.batches:
                _show_rows(batch, data.tokenizer)
            tally.batches, tally.slots, tally.metrics = tally.batches + 1, tally.slots + plan.tokens, metrics
            tally.targets += int(np.count_nonzero(batch.loss_weights))
            tally.pieces += int(batch.segment_ids.max(axis=1).sum())
            if file:
                rows = zip(*(getattr(batch, name).tolist() for name in _WRITTEN), strict=True)
                file.writelines(
                    json.dumps({"step": step, **dict(zip(_WRITTEN, row, strict=True))}) + "\n" for row in rows
                )
            elif tally.seconds > _SAMPLE_SECONDS:
                break
    if tally.batches:
        _summarize(tally, plan.rows, plan.length)
    if path:
        console.say(f"Wrote {tally.batches * plan.rows:,} rows to {path}")


def _create(path: str) -> IO[str]:
    try:
        (file := epath.Path(path).expanduser()).parent.mkdir(parents=True, exist_ok=True)
        return file.open("w")
    except OSError as error:
        raise Refusal(f"batches_file={path} cannot be written: {error.strerror}. Choose another.") from None


def _show_rows(batch: Batch, tokenizer: Tokenizer | None) -> None:
    for row, segments in enumerate(batch.segment_ids[:_SHOWN_ROWS]):
        console.say(f"row {row}: {segments.max()} segment(s), {np.count_nonzero(segments == 0)} slots of padding")
        for segment in range(1, min(segments.max(), _SHOWN_DOCUMENTS) + 1):
            ids = [*batch.inputs[row, segments == segment].tolist(), int(batch.targets[row, segments == segment][-1])]
            text = _readable(ids, tokenizer)
            console.say(f"  {text[:_SHOWN_CHARS]!r}{' ...' if len(text) > _SHOWN_CHARS else ''}")


def _readable(ids: list[int], tokenizer: Tokenizer | None) -> str:
    if not tokenizer:
        return " ".join(map(str, ids))
    names, text, start = {tokenizer.bos_id: "<bos>", tokenizer.eos_id: "<eos>"}, "", 0
    for place, token in enumerate(ids):
        if token in names:
            text, start = text + tokenizer.decode(ids[start:place]) + names[token], place + 1
    return text + tokenizer.decode(ids[start:])


def _summarize(tally: _Tally, rows: int, length: int) -> None:
    console.say(f"read: {tally.batches:,} batches of {rows} rows of {length}, with {tally.targets:,} targets")
    console.say(
        f"packing efficiency: {tally.targets / tally.slots:.1%}; "
        f"{tally.pieces / (tally.batches * rows):.1f} segments a row"
    )
    passes = by_source(tally.metrics, "data/passes")
    for name, tokens in by_source(tally.metrics, "data/tokens").items():
        console.say(
            f"source{name and ' ' + name}: {tokens / tally.metrics['data/tokens']:.1%} of the tokens, "
            f"{passes[name]:.3g} passes"
        )
    console.say(f"loader speed: {tally.targets / tally.seconds:,.0f} tokens/s")
