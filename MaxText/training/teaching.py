"""Before the first step of a distillation: checks the teacher, and with `distill_top_k` stores the logits that lack."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from etils import epath
from tqdm import tqdm

from MaxText import activity, console, storage
from MaxText.data.batch import Batch, State
from MaxText.data.build.loaders import Data
from MaxText.data.build.spec import DataSpec
from MaxText.data.phased import PhasedBatches
from MaxText.data.teacher_logits import Stored, TaughtSource, TeacherLogits, key_of
from MaxText.errors import Refusal
from MaxText.kernels import soft_targets
from MaxText.kernels.compiler import compile_program
from MaxText.kernels.cross_entropy import CHUNK_LOGITS
from MaxText.kernels.soft_targets import TopK
from MaxText.model.execution import Context
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.parallel import hosts
from MaxText.pyconfig import Config
from MaxText.store.teacher import check_tokenizer, digest_of_teacher
from MaxText.tokenizer import Tokenizer
from MaxText.training import phases
from MaxText.training.distillation import build_teacher, kernel_of_width
from MaxText.training.job import Job

_FORMAT = 1
_TEACHER = "distill_teacher_path"


def identified(config: Config, data: Sequence[Data]) -> list[Data]:
    """Returns each phase's data with the teacher's digest in its identity, so that a resume compares that too."""
    if not config.distillation.distill_teacher_path:
        return list(data)
    digest = _checked_digest(config, data[0].tokenizer)
    return [own._replace(identity={**own.identity, _TEACHER: digest}) for own in data]


def _checked_digest(config: Config, tokenizer: Tokenizer | None) -> str:
    """Under `distill_top_k`, the digest is kept by the teacher's name, so the stored logits outlive the teacher."""
    path = config.distillation.distill_teacher_path
    kept = _root(config) / "teachers" / xxhash.xxh3_128_hexdigest(path.encode())
    is_stored = config.distillation.distill_top_k > 0
    try:
        digest = digest_of_teacher(config)
    except Refusal:
        if not is_stored or not kept.is_file():
            raise
        console.say_once(f"note: the teacher {path} is gone, so its stored logits have to do.")
        return kept.read_text()
    check_tokenizer(config, tokenizer)
    if is_stored and storage.read(epath.Path(kept)) != digest.encode():
        storage.write(epath.Path(kept), digest.encode())
    return digest


def with_stored_logits(
    jobs: Sequence[Job], data: Sequence[Data], steps: range, states: Sequence[State], run_id: str
) -> list[Data]:
    """Returns each phase's data with the teacher's top logits in its batches. Those that lack are computed first."""
    config = jobs[0].config
    keys = config.distillation
    if not any(job.top_k for job in jobs):
        return list(data)
    inputs = [
        data[0].identity[_TEACHER],
        keys.distill_top_k,
        keys.distill_temperature,
        config.model.vocab_size,
        config.precision.dtype,
    ]
    folder = _root(config) / f"v{_FORMAT}-{xxhash.xxh3_128_hexdigest(json.dumps(inputs).encode())}"
    of_length = functools.cache(
        lambda length: TeacherLogits(folder, length, keys.distill_top_k, config.model.vocab_size)
    )
    stores = {index: of_length(job.plan.length) for index, job in enumerate(jobs) if job.top_k}

    # A restart need not read all its batches again to see that nothing lacks.
    reading = [run_id, steps.stop, hosts.place(), [(job.start, job.plan.rows, job.config.flat("data")) for job in jobs]]
    marks = [store.mark(xxhash.xxh3_64_hexdigest(json.dumps(reading).encode())) for store in stores.values()]
    if not all(hosts.gather(all(mark.exists() for mark in marks))):
        _fill(jobs, data, stores, steps, states)
        for mark in marks:
            with contextlib.suppress(OSError):  # A folder that is read-only serves too.
                mark.touch()
    return [
        own._replace(train=TaughtSource(own.train, stores[index])) if index in stores else own
        for index, own in enumerate(data)
    ]


def _root(config: Config) -> Path:
    return DataSpec.of(config).cache_root / "teacher_logits"


def _fill(
    jobs: Sequence[Job], data: Sequence[Data], stores: dict[int, TeacherLogits], steps: range, states: Sequence[State]
) -> None:
    """Reads the steps' batches, and runs the teacher on those with a sequence that is not stored."""
    teacher = functools.cache(lambda: build_teacher(jobs[0].config_with_mesh, jobs[0].model))
    weights = functools.cache(lambda: teacher().load(jobs[0].config))
    programs: dict[int, Callable[..., TopK]] = {}
    added = 0
    readers = list(map(phases.reading, jobs, data))
    with contextlib.ExitStack() as stack:
        batches = stack.enter_context(contextlib.closing(PhasedBatches(readers, steps.start, states, hosts.gather)))
        for store in set(stores.values()):
            stack.callback(store.finish)
        for step in tqdm(
            steps, "teacher", leave=False, unit="batch", delay=2, disable=None if hosts.is_first() else True
        ):
            loaded = next(batches)
            activity.advance()
            phase = phases.index_at(jobs, step)
            if loaded.ended:
                break
            if phase not in stores:
                continue
            lacking = _lacking(loaded.batch, stores[phase])
            if not any(hosts.gather(bool(lacking))):
                continue
            if phase not in programs:
                console.say_once(f"teacher: storing its top logits in {stores[phase].folder.parent}")
                programs[phase] = _compile(jobs[phase], teacher().model, weights(), loaded.batch)
            ids, log_probs, rest = map(_own_rows, programs[phase](weights(), loaded.batch))
            for key, row in lacking.items():
                stores[phase].add(key, Stored(ids[row], log_probs[row], rest[row]))
            added += len(lacking)
    console.say(
        f"teacher: the logits of {added:,} sequences were added" if programs else "teacher: all logits are stored"
    )


def _lacking(batch: Batch, store: TeacherLogits) -> dict[int, int]:
    """Returns the row of each of this host's sequences that has a loss and is not stored, by its key."""
    inputs, _, positions, segment_ids, loss_weights = map(_own_rows, batch)
    keys = {key_of(inputs[row], positions[row], segment_ids[row]): row for row in inputs if loss_weights[row].any()}
    return {key: row for key, row in keys.items() if key not in store}


def _own_rows(array: jax.Array) -> dict[int, np.ndarray]:
    """Returns the rows that this host's devices hold, by their numbers."""
    rows: dict[int, np.ndarray] = {}
    for shard in array.addressable_shards:
        rows.update(zip(itertools.count(shard.index[0].start or 0), np.asarray(shard.data)))
    return rows


def _compile(job: Job, teacher: Transformer, weights: Tree, batch: Batch) -> Callable[..., TopK]:
    """Returns a program from the weights and a batch to its `TopK`, which holds a chunk of logits at a time."""
    keys = job.config.distillation
    layout = job.model.execution.layout
    width = job.model.spec.padded_vocab_size
    is_token = np.arange(width) < min(job.model.spec.vocab_size, teacher.spec.vocab_size)
    length = job.plan.length
    fitting = CHUNK_LOGITS[layout.platform] * layout.mesh.size // (job.plan.micro * width)
    positions = (
        max(size for size in range(1, max(fitting, 1) + 1) if length % size == 0) if fitting < length else length
    )

    def teach(weights: Tree, batch: Batch) -> TopK:
        kernel = kernel_of_width(teacher, weights, width)

        def of_chunk(hidden: jax.Array) -> TopK:
            logits = teacher.head.padded_logits(hidden, kernel)
            return soft_targets.top_k(
                soft_targets.log_probs(logits, keys.distill_temperature, jnp.asarray(is_token)), keys.distill_top_k
            )

        def of_micro_batch(rows: Batch) -> TopK:
            hidden, _ = teacher.hidden(weights, rows.inputs, Context(rows.positions, rows.segment_ids))
            chunks = hidden.reshape(len(hidden), -1, positions, hidden.shape[-1]).swapaxes(0, 1)
            return jax.tree.map(lambda x: _joined(x, 1), jax.lax.map(of_chunk, chunks))

        return jax.tree.map(lambda x: _joined(x, 0), jax.lax.map(of_micro_batch, job.train_step.micro_batches(batch)))

    jitted = jax.jit(teach, out_shardings=batch.inputs.sharding)
    return compile_program(lambda: jitted.trace(weights, batch), layout.device)


def _joined(x: Any, axis: int) -> jax.Array:
    """Undoes a loop's stacking: of micro batches, whose rows were dealt in turn, or of chunks of the length."""
    x = x.swapaxes(0, 1)
    return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])
