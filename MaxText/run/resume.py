"""The state that training starts from: the run's own checkpoint, else a named one, else new weights."""

import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from etils import epath

from MaxText import console
from MaxText.checkpoint import trees
from MaxText.checkpoint.manager import Checkpoints
from MaxText.checkpoint.store import Saved
from MaxText.data.batch import State
from MaxText.errors import Refusal
from MaxText.parallel import hosts
from MaxText.pyconfig import Trait, keys_with
from MaxText.run import resume_check
from MaxText.run.inputs.loader import Data
from MaxText.run.job import Job
from MaxText.run.weights import initial_params
from MaxText.training.state import TrainState, shardings


class Start(NamedTuple):
    state: TrainState
    run_id: str  # Stays the same over restarts, moves and renames.
    data_states: list[State] = []
    eval_loss: float | None = None
    eval_pending: bool = False


def find_start(job: Job, data: Data, checkpoints: Checkpoints | None, on_event: Callable[..., None]) -> Start:
    started = time.perf_counter()
    if checkpoints and (candidates := checkpoints.candidates()):
        if "parameters_of" in candidates[0].metadata:
            items = candidates[0].items
            raise Refusal(
                f"This run holds parameters alone. Choose a new run_name, and add load_parameters_path={items}"
            )
        allowed = resume_check.check(job, data.identity, candidates[0].metadata)
        saved, state = _first_readable(
            job, candidates, new_optimizer=bool(allowed & {"opt_type", "trainable_parameters_mask"})
        )
        on_event(
            "checkpoint_restored",
            step=saved.step,
            folder=str(saved.items.parent),
            seconds=time.perf_counter() - started,
        )
        console.say(f"resuming at step {saved.step + 1}, from {saved.items.parent}")
        if afresh := allowed & keys_with(Trait.DATA_ORDER):
            console.say(f"note: the data starts afresh, since {', '.join(sorted(afresh))} changed.")
        metadata = saved.metadata
        return Start(
            state, metadata["run_id"], [] if afresh else saved.data_states, metadata["eval_loss"], metadata["eval_owed"]
        )
    run_id = hosts.from_first(lambda: uuid.uuid4().hex)
    if path := job.config.checkpoint.load_full_state_path:
        state = _read_state(job, trees.find_items(path))
        console.say(f"state: loaded from {path}; continuing at step {int(state.step)}, with the data from its start")
        return Start(state, run_id)
    return Start(job.train_step.initial_state(initial_params(job.config, job.model), data.first_step), run_id)


def _first_readable(job: Job, candidates: list[Saved], new_optimizer: bool) -> tuple[Saved, TrainState]:
    *local, stored = candidates
    for saved in local:
        try:
            with hosts.together():
                state = _read_state(job, saved.items, new_optimizer, local=True)
            return saved, state
        except Refusal as refusal:  # Other sharding rules may ask a host for shards that it did not hold.
            console.warn(f"Falling back to {stored.items.parent}: {str(refusal).splitlines()[0]}")
    return stored, _read_state(job, stored.items, new_optimizer)


def _read_state(job: Job, items: epath.Path, new_optimizer: bool = False, local: bool = False) -> TrainState:
    """Buffers that the checkpoint lacks, such as those of a guard that has just been switched on, start anew."""
    template = job.train_step.abstract_state
    wanted, stored = trees.flat(template), trees.flat(trees.stored_shapes(items, local))
    new = [
        name
        for name in wanted
        if (name.startswith("buffers/") and name not in stored) or (name.startswith("opt_state/") and new_optimizer)
    ]
    single_replica = job.config.checkpoint.enable_single_replica_ckpt_restoring and not local
    tree = trees.restore(items, trees.nested({n: wanted[n] for n in wanted if n not in new}), single_replica, local)
    leaves = trees.flat(tree)
    if new:

        def make(params: Any) -> dict[str, Any]:
            fresh = trees.flat(job.train_step.initial_state(params))
            return {name: fresh[name] for name in new}

        leaves |= jax.jit(make, out_shardings=shardings({name: wanted[name] for name in new}))(tree["params"]["params"])
        parts = {"/".join(name.split("/")[: 1 + name.startswith("buffers/")]) for name in new}
        console.say(f"note: not taken from the checkpoint, but started anew: {', '.join(sorted(parts))}")
    return trees.shaped_like(template, trees.nested(leaves))
