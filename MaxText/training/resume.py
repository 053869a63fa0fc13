"""The state that training starts from: the run's own checkpoint, else a named one, else new weights."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from etils import epath

from MaxText import console, pytrees
from MaxText.data import places
from MaxText.data.batch import State
from MaxText.data.build.loaders import Data
from MaxText.errors import Refusal
from MaxText.parallel import hosts
from MaxText.pyconfig import Config, Trait, keys_with
from MaxText.pyconfig.files import defaults
from MaxText.store import data_position, trees
from MaxText.store.checkpoints import Saved, data_states_of, metadata_of
from MaxText.store.source import ModelSource
from MaxText.store.weights import initial_params
from MaxText.training import extensions, phases, resume_check, sharing
from MaxText.training.job import Job
from MaxText.training.schedule import (
    REFERENCE_KEYS,
    SCHEDULE_KEYS,
    Ramp,
    learning_rate_schedule,
    ramp_from,
    schedule_length,
)
from MaxText.training.state import UNSAVED_TEACHER, TrainState, shardings

# Parts of the train state, by their names in a checkpoint.
_OPTIMIZER = "opt_state"
_TEACHERS = "buffers/objective/teachers"
_REWARMUP = "buffers/rewarmup_start"
# Whoever changes one of these asks for another rate, and gets it at once.
_NEW_RATE_KEYS = ("learning_rate", "lr_schedule_type", "rewarmup_steps", *REFERENCE_KEYS)


class Start(NamedTuple):
    """What an attempt takes over from the one before it, if there was one."""

    state: TrainState
    run_id: str  # Stays the same over restarts, moves and renames.
    data_states: list[State] = []  # One for each host that saved. Empty: the data starts at its beginning.
    eval_loss: float | None = None
    eval_pending: bool = False
    metadata: dict[str, Any] = {}  # Of the run's own checkpoint, if it resumes one.
    branched_from: dict[str, Any] = {}  # The metadata of `load_full_state_path`, if it starts from that.
    spikes: dict[str, Any] = {}  # What the monitor knew of the recent losses, unless the losses to come will differ.


def find_start(
    jobs: Sequence[Job], data: Sequence[Data], candidates: list[Saved], on_event: Callable[..., None]
) -> Start:
    """Returns the state on the devices. Refuses to resume a checkpoint as another run than the one that wrote it.

    `candidates` has the run's checkpoints that may be resumed, best first.
    Only the checkpoint's own phase is compared, so the phases after it may be added or changed freely.
    """
    started = time.perf_counter()
    if not candidates:
        return _branch(jobs, data) if jobs[0].config.checkpoint.load_full_state_path else _new_run(jobs[0], data[0])

    phase = phases.index_at(jobs, candidates[0].step)
    job = jobs[phase]
    identity = data[phase].identity
    metadata = candidates[0].metadata
    if "parameters_of" in metadata:
        items = candidates[0].items
        raise Refusal(f"This run holds parameters alone. Choose a new run_name, and add load_parameters_path={items}")
    changed = extensions.check_resume(job.config, job.train_step, identity, metadata)
    changed |= resume_check.check(job, identity, metadata)
    resume_check.check_files(job.config, data[phase].corpora, metadata, changed)
    renewed = []
    if changed & {"optimizer", "opt_type", "trainable_parameters_mask"}:
        renewed.append(_OPTIMIZER)
    if "objective" in changed:
        renewed.append(_TEACHERS)
    if metadata["keys"].get("rewarmup_steps", 0) != job.config.optimizer.rewarmup_steps:
        renewed.append(_REWARMUP)
    saved, state = _first_readable(job, candidates, renewed)

    folder = saved.items.parent
    on_event("checkpoint_restored", step=saved.step, folder=str(folder), seconds=time.perf_counter() - started)
    console.say(f"resuming at step {saved.step + 1}, from {folder}")
    # The checkpoints after this one have the key too, so a job that is restarted does not start its data again.
    restarts = job.config.phases.restart_data and not metadata["keys"].get("restart_data")
    data_states = _data_states(job, data[phase], saved.data_states, changed, restarts)
    metadata = saved.metadata
    start = Start(state, metadata["run_id"], data_states, metadata["eval_loss"], metadata["eval_owed"], metadata)
    if changed or restarts or any(each.start == saved.step + 1 for each in jobs):
        return start
    return start._replace(spikes=metadata.get("spikes", {}))


def learning_rate_ramp(jobs: Sequence[Job], start: Start) -> Ramp:
    """Returns the value of that key with which the run goes on. Refuses steps that would have no learning rate."""
    done = int(start.state.step)
    job = jobs[phases.index_at(jobs, done - 1)]
    config = job.config
    earlier = start.metadata or start.branched_from
    if extensions.has_own_learning_rate(config):
        return config.optimizer.learning_rate_ramp
    if done < job.steps:
        check_rate_lasts(config, job.steps, done, start.metadata)
    if "steps" not in earlier:
        return config.optimizer.learning_rate_ramp
    return ramp_after(earlier, config, job.steps, job.peak_rate, done)


def _new_run(job: Job, data: Data) -> Start:
    if job.config.optimizer.rewarmup_steps:
        raise Refusal(
            "rewarmup_steps is for a run that branches by load_full_state_path or resumes, and this one is new. "
            "Use warmup_steps, or put it into the entry of phases at which the learning rate is to rise again."
        )
    data_states = []
    position = data_position.passed_on_by(ModelSource.of(job.config))
    if position and all(position["keys"].get(key, False) == job.config.flat()[key] for key in ("use_sft", "use_dpo")):
        data_states = _taken_over(job, data, position, position["states"], "load_parameters_path")
        if data_states is position["states"]:
            console.say(
                "note: the weights were grown, so each source that the smaller model read goes on where it was."
            )
    elif job.config.phases.restart_data:
        console.say("note: restart_data has no effect on a new run. In an entry of phases, it restarts the data there.")
    initial_state = sharing.shared(job.config, ("initial state", job.refit), lambda: job.train_step.initial_state)
    state = initial_state(initial_params(job.config, job.model), data.first_step)
    is_loaded = bool(job.config.checkpoint.load_parameters_path)  # Then there is a loss to improve on.
    return Start(state.with_teachers(_teachers(job)), _new_run_id(), data_states, eval_pending=is_loaded)


def _branch(jobs: Sequence[Job], data: Sequence[Data]) -> Start:
    """Starts from another run's checkpoint. Any key may differ from that run's, as long as the state fits."""
    path = jobs[0].config.checkpoint.load_full_state_path
    items = trees.find_items(path)
    state = _read_state(jobs[0], items, renewed=[_TEACHERS, _REWARMUP])
    step = int(state.step)
    if step >= jobs[0].steps:
        raise Refusal(
            f"load_full_state_path={path} has {step} steps, and steps={jobs[0].steps} counts those too, so nothing "
            "would be trained. Raise steps."
        )
    metadata = metadata_of(items.parent)
    if "keys" not in metadata:
        console.say(f"state: loaded from {path}; continuing at step {step}, with the data from its start")
        return Start(state, _new_run_id())
    console.say(f"state: loaded from {path}; continuing at step {step}")
    phase = phases.index_at(jobs, step)
    states = _taken_over(jobs[phase], data[phase], metadata, data_states_of(items.parent), "load_full_state_path")
    return Start(state, _new_run_id(), states, branched_from=metadata)


def _taken_over(job: Job, data: Data, metadata: Mapping[str, Any], saved: list[State], key: str) -> list[State]:
    """Returns the states with which the data goes on from another run, whose checkpoint this key names."""
    changed = set(resume_check.changes(job, data.identity, metadata))
    if metadata["identity"].get("dataset") != data.identity.get("dataset"):
        changed.add("dataset")
    is_same_data = resume_check.of_data(metadata["identity"]) == resume_check.of_data(data.identity)
    if is_same_data and data.corpora and not job.config.phases.restart_data:
        _check_place_is_kept(job, saved, changed, key)
    return _data_states(job, data, saved, changed, job.config.phases.restart_data)


def _check_place_is_kept(job: Job, saved: list[State], changed: set[str], key: str) -> None:
    """Refuses a run that would read its data again from the beginning, without having been asked to."""
    reason = _why_place_is_lost(job, saved, changed, can_hand_over=places.have_places(saved))
    if reason:
        raise Refusal(
            f"{key} cannot keep its data position, {reason}, so the run would repeat what it has "
            "been trained on.\nPut that back, or add restart_data=true."
        )


def _new_run_id() -> str:
    return hosts.from_first(lambda: uuid.uuid4().hex)


def _data_states(job: Job, data: Data, saved: list[State], changed: set[str], restarts: bool) -> list[State]:
    """Returns the states that the data goes on from, and says so where it cannot."""
    reason = _why_place_is_lost(job, saved, changed, can_hand_over=bool(data.corpora) and places.have_places(saved))
    if restarts:
        reason = "as restart_data asks"
    if not reason:
        return saved
    console.say(f"note: the data starts afresh, {reason}.")
    return places.restarted(saved) if data.corpora else []


def _why_place_is_lost(job: Job, saved: list[State], changed: set[str], can_hand_over: bool) -> str:
    """Returns why the saved states are of no use after these keys have changed, or nothing if they are."""
    reordering = sorted(changed & (keys_with(Trait.DATA_ORDER) | {"dataset", "use_dpo"}))
    streams = job.config.data.data_streams
    has_other_streams = any(streams not in (0, state.get("count", streams)) for state in saved)
    if "data_streams" in reordering and has_other_streams:
        return "since data_streams changed"
    if reordering and not can_hand_over:
        return f"since {', '.join(reordering)} changed"
    return ""


def _first_readable(job: Job, candidates: list[Saved], renewed: list[str]) -> tuple[Saved, TrainState]:
    """Tries the hosts' local checkpoints, and then the one in the run's folder, which is the last candidate."""
    *local, stored = candidates
    for saved in local:
        try:
            with hosts.together():
                state = _read_state(job, saved.items, renewed, local=True)
            return saved, state
        except Refusal as refusal:  # Other sharding rules may ask a host for shards that it did not hold.
            console.warn(f"Falling back to {stored.items.parent}: {str(refusal).splitlines()[0]}")
    return stored, _read_state(job, stored.items, renewed)


def _read_state(job: Job, items: epath.Path, renewed: list[str], local: bool = False) -> TrainState:
    """Reads a checkpoint's arrays. The `renewed` parts start anew, as do buffers that it lacks, such as a guard's."""
    template = job.train_step.abstract_state
    wanted = pytrees.flat(template)
    stored = pytrees.flat(trees.stored_shapes(items, local))
    lacking = [name for name in wanted if name.startswith("buffers/") and name not in stored]
    new = {name for name in wanted if name.startswith((*renewed, *lacking))}

    single_replica = job.config.checkpoint.enable_single_replica_ckpt_restoring and not local
    to_read = pytrees.nested({name: leaf for name, leaf in wanted.items() if name not in new})
    tree = trees.restore(items, to_read, single_replica, local)
    leaves = pytrees.flat(tree)
    if new:
        leaves |= _new_leaves(job, tree["params"]["params"], tree["step"], {name: wanted[name] for name in new})
    if remarkable := [name for name in new if UNSAVED_TEACHER not in name]:
        parts = {_OPTIMIZER if name.startswith(_OPTIMIZER) else "/".join(name.split("/")[:2]) for name in remarkable}
        console.say(f"note: not taken from the checkpoint, but started anew: {', '.join(sorted(parts))}")
    return pytrees.shaped_like(template, pytrees.nested(leaves))


def _new_leaves(job: Job, params: Any, step: Any, wanted: dict[str, Any]) -> dict[str, Any]:
    """Returns those leaves of a new run's state. Under `jit`, the others are never made."""
    computed = {name: leaf for name, leaf in wanted.items() if not name.startswith(_TEACHERS)}

    def compute(params: Any, step: Any) -> dict[str, Any]:
        leaves = pytrees.flat(job.train_step.initial_state(params, step))
        return {name: leaves[name] for name in computed}

    leaves = jax.jit(compute, out_shardings=shardings(computed))(params, step)
    if len(computed) < len(wanted):
        leaves |= pytrees.flat({_TEACHERS: _teachers(job)})
    return leaves


def _teachers(job: Job) -> dict[str, Any]:
    teachers = job.train_step.teachers
    return {name: teacher.load(job.config) for name, teacher in teachers.items()}


def check_rate_lasts(config: Config, steps: int, done: int, saved: Mapping[str, Any]) -> None:
    """Refuses steps after the schedule's end, which would train nothing, unless a new run has asked for just that.

    `saved` is the metadata of the run's own checkpoint, and is empty if there is none.
    """
    length = schedule_length(config.optimizer, steps)
    if length >= steps or "steps" in config.checkpoint.allow_resume_changes:
        return
    if saved:
        was_asked_for = steps <= saved["steps"] and length == saved["keys"]["learning_rate_schedule_steps"]
    else:
        was_asked_for = done < length and bool(config.chosen & {"steps", "max_train_tokens"})
    if not was_asked_for:
        raise Refusal(
            f"The run has {steps} steps, but the learning rate is 0 after learning_rate_schedule_steps={length}.\n"
            f"Set learning_rate_schedule_steps={steps} to train for all of them, or steps={length}."
        )


def ramp_after(saved: Mapping[str, Any], config: Config, steps: int, peak: float, done: int) -> Ramp:
    """Returns the `learning_rate_ramp` for a run of `steps` that goes on after `done`, from a checkpoint's metadata."""
    keys = config.optimizer
    saved_keys = defaults() | saved["keys"]
    if any(saved_keys[key] != getattr(keys, key) for key in _NEW_RATE_KEYS):
        return keys.learning_rate_ramp

    saved_peak = saved.get("peak_rate", saved_keys["learning_rate"])
    before = keys.model_copy(update={key: saved_keys[key] for key in SCHEDULE_KEYS} | {"learning_rate": saved_peak})
    own_ramp = keys.learning_rate_ramp if "learning_rate_ramp" in config.chosen else tuple(before.learning_rate_ramp)
    now = keys.model_copy(update={"learning_rate": peak, "learning_rate_ramp": own_ramp})
    is_unchanged = schedule_length(now, steps) == schedule_length(before, saved["steps"]) and peak == saved_peak
    if is_unchanged or done >= steps:
        return now.learning_rate_ramp
    if "steps" in config.checkpoint.allow_resume_changes:
        return keys.learning_rate_ramp

    last_rate = float(learning_rate_schedule(before, saved["steps"])(done - 1))
    ramp = ramp_from(last_rate, done - 1, now, steps)
    if ramp and ramp != own_ramp:
        console.say(
            f"note: the schedule has changed with the run's size. The learning rate goes on from {last_rate:.3g}, and "
            f"joins the new schedule at step {ramp[0] + ramp[1]}. 'allow_resume_changes=[steps]' takes it at once."
        )
    return ramp
