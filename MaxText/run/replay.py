"""Computes a past step again, from the checkpoint before it. It writes nothing into the run's folder."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from MaxText import console, pyconfig, storage
from MaxText.data import origins, preview
from MaxText.data.batch import BatchPlan, BatchWithState, HostShard, State
from MaxText.data.build.loaders import Data, open_phases
from MaxText.data.phased import PhaseData, PhasedBatches
from MaxText.errors import Refusal, RunFailure
from MaxText.parallel import compiler_flags, hosts, runtime
from MaxText.planning import elastic, fit, tuning
from MaxText.pyconfig import Config, Request, Trait, keys_with
from MaxText.pyconfig.config import is_key
from MaxText.run import startup
from MaxText.store import integrity, trees
from MaxText.store.checkpoints import Saved, data_states_of, metadata_of
from MaxText.store.run_store import RunStore
from MaxText.telemetry.files import METRICS, read_records
from MaxText.training import phases, sharing, starts, teaching
from MaxText.training.diagnosis import diagnose
from MaxText.training.job import Job, Tuning
from MaxText.training.resume import Start, find_start
from MaxText.training.skips import Skips
from MaxText.training.starts import Starts, Stretch

# Stored keys that would write somewhere, run code that a folder points to, or start work that a step does not need.
_NOT_REPEATED = {
    "auto_config",
    "base_output_directory",
    "compiled_trainstep_file",
    "max_checkify",
    "plugins",
    "rebuild_token_cache",
    "run_name",
}
_NOT_REPEATED_PREFIXES = ("dump_hlo", "eval_interval", "target_eval_loss", "auto_config_", "replay_")
_DRAWING = ("dropout_rate", "attention_dropout_rate", "use_random_routing")
_COMPARED = ("learning/loss", "learning/raw_grad_norm", "learning/param_norm")
# A GPU adds in an order that changes from run to run, unless one of these flags forbids that.
_DETERMINISTIC_FLAGS = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
_GPU_TOLERANCE = 1e-2
_SHOWN_DOCUMENTS = 10
_SHOWN_CHARS = 160


class _Replayed(NamedTuple):
    """What the steps up to the wanted one have given."""

    metrics: dict[int, dict[str, float]]  # By step.
    token_losses: np.ndarray
    gradient_norms: dict[str, float]
    data_states: Sequence[State]  # Before the wanted step.


def replay(request: Request) -> dict[str, Any]:
    """Carries out `replay`, and returns what its output file holds."""
    asked = pyconfig.load(request)
    step = asked.inspect.replay_step
    folder = RunStore.named(asked.run)
    logged = _logged_steps(folder, asked)
    if path := asked.inspect.replay_output_file:
        storage.check_replaceable(storage.locate(path), "replay_output_file", rb'{\s*"step": \d+,\s*"logged_loss"')
    stretch = _stretch_with(folder, step)
    stored = folder.saved_keys()
    stored = stretch.keys | {"skip_batches": stored.get("skip_batches", [])} if stretch else stored
    config = _config(request, stored)

    with hosts.noticing_lost_peers():
        devices = runtime.start(config.runtime)
        startup.check_settings(config)
        with hosts.together():
            planned = stretch.planned_devices if stretch else elastic.planned_devices(config, len(devices), folder)
            jobs = elastic.build_jobs(config, devices, planned)
            data = open_phases([job.config for job in jobs], [job.plan for job in jobs])
            data = teaching.identified(config, data)
            if step >= jobs[0].steps:
                raise Refusal(f"replay_step={step}, but the run's last step is {jobs[0].steps - 1}. Lower it.")
            start = find_start(jobs, data, _checkpoint_before(folder, step), lambda *_, **__: None)
            steps = range(int(start.state.step), step + 1)
            if not steps:
                raise Refusal(f"replay_step={step}, but the run is a branch from step {steps.start}. Raise it.")
            taught = teaching.with_stored_logits(jobs, data, steps, start.data_states, start.run_id)
            differences = _differences(stretch, stored, config, jobs[0], data, steps)
            programs = _compile(jobs, steps, stretch, is_same=not differences)
        console.say(
            f"computing steps {steps.start} to {step} again" if len(steps) > 1 else f"computing step {step} again"
        )
        replayed = _run(jobs, programs, taught, start, steps)
        with hosts.together():
            documents = _documents(jobs, data, replayed, step) if hosts.is_first() else []

    result = {
        "step": step,
        "logged_loss": logged.get(step, {}).get("learning/loss"),
        "loss": replayed.metrics[step]["learning/loss"],
        "documents": documents,
        "gradient_norms": replayed.gradient_norms,
    }
    _show(result, is_skipped=step in Skips.of(config.recovery.skip_batches))
    if path and hosts.is_first():
        _write(result, path)
    _judge(replayed.metrics, logged, differences, devices[0].platform)
    return result


def _logged_steps(folder: RunStore, asked: Config) -> dict[int, dict[str, float]]:
    """Returns the run's metrics by step. Refuses a step that the run cannot have reached."""
    step = asked.inspect.replay_step
    if not folder.config.exists():
        raise Refusal(f"There is no run in {folder.path}. Check run_name and base_output_directory.")
    if "parameters_of" in folder.newest_metadata():
        raise Refusal(f"{folder.path} holds parameters alone, and has no step to replay. Name a run that was trained.")
    if step < 0:
        raise Refusal("replay needs replay_step, the step to compute again. `maxloom report` lists a run's spikes.")
    logged = {int(record["step"]): record for record in read_records(folder.path / METRICS) if _COMPARED[0] in record}
    last = max(logged, default=-1)
    if step > last + folder.saved_keys()["log_period"]:  # A kill takes the metrics since the last flush with it.
        raise Refusal(f"replay_step={step}, but the last step that the run has logged is {last}. Lower it.")
    return logged


def _stretch_with(folder: RunStore, step: int) -> Stretch | None:
    record = folder.read(Starts)
    begun = [stretch for stretch in record.stretches if stretch.first_step <= step] if record else []
    return begun[-1] if begun else None


def _config(request: Request, stored: Mapping[str, Any]) -> Config:
    """Returns the stored keys, under those that the user gives."""
    repeated = {
        key: value
        for key, value in stored.items()
        if is_key(key) and key not in _NOT_REPEATED and not key.startswith(_NOT_REPEATED_PREFIXES)
    }
    config = pyconfig.load(request, repeated)
    if stored["plugins"] and not config.run.plugins:
        raise Refusal(f"The run was trained with plug-ins. Add 'plugins=[{','.join(stored['plugins'])}]'.")
    return config


def _checkpoint_before(folder: RunStore, step: int) -> list[Saved]:
    """Returns the newest intact checkpoint from before the step, or none. A damaged one stays where it is."""
    for saved in reversed(hosts.from_first(trees.saved_steps, folder.checkpoints)):
        checkpoint = folder.checkpoints / str(saved)
        if saved >= step:
            continue
        damage = integrity.find_damage(checkpoint, integrity.HostGroup("main"))
        if not damage:
            return [Saved(saved, checkpoint / "items", data_states_of(checkpoint), metadata_of(checkpoint))]
        console.warn(f"{checkpoint} is not intact: {damage}. The replay starts before it.")
    return []


def _differences(
    stretch: Stretch | None, stored: Mapping[str, Any], config: Config, job: Job, data: Sequence[Data], steps: range
) -> list[str]:
    """Returns the reasons for which the replay may round otherwise than the run did, or compute something else."""
    if stretch is None:
        return ["the run has no record of the devices that it had"]
    now = starts.circumstances(job, data)
    reasons = [
        f"it had {name} {then}, and this has {now[name]}"
        for name, then in stretch.circumstances.items()
        if now[name] != then
    ]
    keys = config.flat()
    deciding = keys_with(Trait.COMPILED) | keys_with(Trait.GUARDED) | set(config.flat("batch", "phases"))
    deciding |= {"steps", "max_train_tokens", "skip_batches", "reuse_example_batch"}
    deciding -= keys_with(Trait.NAMES_DATA) | {
        "distill_teacher_path",
        "plugins",
        "tokenizer_path",
    }  # Their content is compared.
    reasons += [f"it had {key}={stored[key]}" for key in sorted(deciding & stored.keys()) if keys[key] != stored[key]]
    if stretch.first_step > steps.start:
        reasons.append(f"it was restarted with other settings at step {stretch.first_step}, whose checkpoint is gone")
    return reasons


def _compile(jobs: list[Job], steps: range, stretch: Stretch | None, is_same: bool) -> dict[int, Any]:
    """Tunes the jobs of these steps in place. Returns their compiled steps, by the index of their phase."""
    programs = {}
    for index in range(phases.index_at(jobs, steps.start), phases.index_at(jobs, steps[-1]) + 1):
        job = jobs[index]
        kept = stretch.programs.get(job.start) if stretch else None
        # Dropout draws its masks for a micro batch, so they are the same only if the batch is cut as it was.
        if kept and (is_same or _draws_masks(job)) and BatchPlan(**kept.plan).tokens == job.plan.tokens:
            job = dataclasses.replace(job, plan=BatchPlan(**kept.plan)).tuned(job.tuning)
        tunings = [Tuning(**kept.tuning)] if kept and is_same else tuning.for_new_job(job)
        with sharing.programs() if kept and kept.is_shared else contextlib.nullcontext():
            jobs[index], programs[index] = fit.compile_first_that_fits(job, tunings)
    return programs


def _draws_masks(job: Job) -> bool:
    keys = job.config.flat()
    return keys["enable_dropout"] and any(keys[key] for key in _DRAWING)


def _run(
    jobs: Sequence[Job], programs: Mapping[int, Any], data: Sequence[Data], start: Start, steps: range
) -> _Replayed:
    config = jobs[0].config
    skips = Skips.of(config.recovery.skip_batches)
    without_update = phases.steps_without_update(jobs)
    state = start.state
    data_states = start.data_states
    metrics = {}
    readers = list(map(phases.reading, jobs, data))
    with contextlib.closing(PhasedBatches(readers, steps.start, start.data_states, hosts.gather)) as batches:
        loaded = next(batches)
        for step in steps:
            if step > steps.start and not config.run.reuse_example_batch:
                if step == steps[-1]:
                    data_states = hosts.gather(loaded.state_to_save())
                loaded = next(batches)
            if loaded.ended:
                raise Refusal(f"The run's data ends after {step} steps. Lower replay_step.")
            phase = phases.index_at(jobs, step)
            if step == steps[-1]:
                token_losses, gradient_norms = diagnose(jobs[phase], state, loaded.batch)
            program = without_update(step) if step in skips else programs[phase]
            state, own = program(state, loaded.batch)
            metrics[step] = {name: float(value) for name, value in jax.device_get(own).items() if name in _COMPARED}
    return _Replayed(metrics, token_losses, gradient_norms, data_states)


def _documents(jobs: Sequence[Job], data: Sequence[Data], replayed: _Replayed, step: int) -> list[dict[str, Any]]:
    """Reads the step's whole batch on this host, and returns its documents, highest loss first."""
    loaded = _whole_batch(jobs, data, replayed.data_states, step)
    batch = loaded.batch
    readable = preview.Readable(data[0].tokenizer)
    documents: list[dict[str, Any]] = []
    for source, file, record, row, slots in origins.parts_of(loaded):
        weight = float(batch.loss_weights[row, slots].sum())
        # A segment's first token is no target. Where documents are joined, it belongs to the one before.
        is_first = batch.positions[row, slots[0]] == 0
        ids = [*batch.inputs[row, slots[: int(is_first)]].tolist(), *batch.targets[row, slots].tolist()]
        document: dict[str, Any] = {"source": source or "train", "file": file, "record": record}
        document["loss"] = float(replayed.token_losses[row, slots].sum()) / weight if weight else 0.0
        documents.append(document | {"tokens": round(weight), "text": readable.text(ids)})
    return sorted(documents, key=lambda each: -math.inf if math.isnan(each["loss"]) else -each["loss"])


def _whole_batch(jobs: Sequence[Job], data: Sequence[Data], states: Sequence[State], step: int) -> BatchWithState:
    def reader(job: Job, own: Data) -> PhaseData:
        return PhaseData(
            job.start, lambda states: own.train.batches(HostShard.whole(job.plan.rows), states), job.restarts_data
        )

    with contextlib.closing(
        PhasedBatches(list(map(reader, jobs, data)), step, states, lambda state: [state])
    ) as batches:
        return next(batches)


def _show(result: Mapping[str, Any], is_skipped: bool) -> None:
    logged = "none" if result["logged_loss"] is None else f"{result['logged_loss']:.6f}"
    skipped = "; its batch made no update" if is_skipped else ""
    console.say(f"step {result['step']}: loss {result['loss']:.6f}, logged {logged}{skipped}")
    norms = ", ".join(f"{name} {norm:.3g}" for name, norm in result["gradient_norms"].items())
    console.say(f"gradient norms: {norms}")
    documents = result["documents"]
    console.say(f"{len(documents):,} documents or parts of them, highest loss first:")
    for document in documents[:_SHOWN_DOCUMENTS]:
        place = f", {document['file']}, record {document['record']}" if document["file"] else ""
        console.say(f"  loss {document['loss']:.3f} on {document['tokens']:,} tokens: {document['source']}{place}")
        cut = "..." if len(document["text"]) > _SHOWN_CHARS else ""
        console.say(f"    {document['text'][:_SHOWN_CHARS]!r}{cut}")


def _write(result: Mapping[str, Any], path: str) -> None:
    try:
        storage.write(storage.locate(path), json.dumps(result, indent=1).encode())
    except OSError as error:
        raise Refusal(
            f"replay_output_file={path} cannot be written: {storage.reason(error)}. Choose another."
        ) from None
    console.say(f"Wrote {path}")


def _judge(
    replayed: Mapping[int, Mapping[str, float]],
    logged: Mapping[int, Mapping[str, float]],
    differences: Sequence[str],
    platform: str,
) -> None:
    """Compares every replayed step with the log, since a fault in any of them shows in all later ones."""
    if differences:
        console.say(f"note: the loss need not equal the run's, since {'; '.join(differences)}.")
        return
    flags = compiler_flags.in_environment(platform)
    is_exact = platform != "gpu" or any(flags.get(flag, "false") != "false" for flag in _DETERMINISTIC_FLAGS)
    compared = sorted(replayed.keys() & logged.keys())
    for step in compared:
        for name, now in replayed[step].items():
            then = logged[step].get(name, now)
            if not np.isclose(now, then, rtol=0 if is_exact else _GPU_TOLERANCE, atol=0, equal_nan=True):
                raise RunFailure(
                    f"Step {step} logged {name} {then!r}, but the same devices now give {now!r}. That is silent data "
                    "corruption, then or now.\nReplay once more. If it gives the same again, the run was wrong from "
                    "that step on: branch from the checkpoint before it, and check its hosts with `maxloom selftest`."
                )
    if compared:
        how = "bit for bit" if is_exact else f"within {_GPU_TOLERANCE:.0%}"
        console.say(f"The same devices give the logged losses and norms, {how}.")
