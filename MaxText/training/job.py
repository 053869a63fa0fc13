"""Builds the model and the step for a set of devices, real or only described, and compiles that step."""

import contextlib
import dataclasses
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from MaxText import console, storage
from MaxText.data.batch import Batch, BatchPlan, TaughtBatch, plan_batches
from MaxText.errors import Refusal
from MaxText.kernels.compiler import compile_program
from MaxText.kernels.devices import options_for_recurrence
from MaxText.model import cost
from MaxText.model.build import build_model
from MaxText.model.pipeline import count_microbatches
from MaxText.model.transformer import Transformer
from MaxText.parallel import hosts
from MaxText.parallel.hardware import peak_tflops
from MaxText.parallel.layout import partition
from MaxText.parallel.mesh import build_layout, check_batch_split, check_weight_split, describe_mesh
from MaxText.pyconfig import Config, Trait, keys_with
from MaxText.pyconfig.sections.cluster import PIPELINED
from MaxText.pyconfig.sections.execution import CONTEXT_PARALLEL, EXPERT_PARALLEL, SPLASH
from MaxText.store.run_store import RunStore
from MaxText.telemetry.recorder import StepCost
from MaxText.training import sharing
from MaxText.training.build_step import build_train_step, model_to_train, peak_rate
from MaxText.training.distillation import Distillation
from MaxText.training.schedule import Ramp
from MaxText.training.state import UNSAVED_TEACHER
from MaxText.training.step import TrainStep


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `auto` has chosen for a job. It changes the speed and the memory, and the results only by rounding."""

    keys: dict[str, Any] = dataclasses.field(default_factory=dict)
    compiler_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        keys = [f"{key}={value}" for key, value in self.keys.items()]
        flags = [f"--{name}={str(value).lower()}" for name, value in self.compiler_options.items()]
        return " ".join(keys + flags)


class Refit(NamedTuple):
    """How a job is fitted to other devices than its keys were meant for."""

    planned_devices: int
    mesh: Mapping[str, int]  # Overrides of the mesh keys.


@dataclasses.dataclass(frozen=True)
class Job:
    """A training run, or one phase of it, resolved against its devices."""

    config: Config
    devices: Sequence[Any]
    plan: BatchPlan
    steps: int  # In the whole run.
    train_step: TrainStep
    tuning: Tuning  # What `auto` has chosen. `config` stays as the user gave it.
    start: int = 0  # The first step of its phase.
    restarts_data: bool = False  # Whether the data starts afresh there.
    refit: Refit | None = None

    @property
    def model(self) -> Transformer:
        return self.train_step.model

    @property
    def peak_rate(self) -> float:
        return peak_rate(self.config, self.model, self.plan, self.steps)

    @property
    def config_with_mesh(self) -> Config:
        """The keys with which another model is built on this job's mesh."""
        return _with_mesh(self.config, self.refit)

    @property
    def top_k(self) -> int:
        """The number of a teacher's stored logits that each token of a training batch comes with."""
        objective = self.train_step.objective
        return objective.top_k if isinstance(objective, Distillation) else 0

    @property
    def planned_devices(self) -> int:
        """The number of devices for which the batch keys count."""
        return self.refit.planned_devices if self.refit else len(self.devices)

    def batch_sharding(self, rows: int) -> NamedSharding:
        return batch_sharding(self.config, self.model, rows)

    @property
    def compiler_options(self) -> dict[str, Any]:
        """What the job's programs are compiled with, besides the options of every program."""
        is_recurrent = any(mixer.state for mixer in self.model.spec.mixers)
        return (options_for_recurrence(self.devices) if is_recurrent else {}) | self.tuning.compiler_options

    def tuned(self, tuning: Tuning) -> "Job":
        """Returns the same job with other choices for the keys that are `auto`. Its state has the same layout."""
        job = build_job(
            self.config, self.devices, self.model.execution.packed, tuning, self.steps, self.refit, self.plan
        )
        return dataclasses.replace(self, train_step=job.train_step, tuning=tuning)

    def with_ramp(self, ramp: Ramp) -> "Job":
        """Returns the job with another `learning_rate_ramp`, which only the run's checkpoint can tell."""
        if ramp == self.config.optimizer.learning_rate_ramp:
            return self
        config = self.config.replace(learning_rate_ramp=ramp)
        train_step = build_train_step(_with_mesh(config, self.refit), self.model, self.plan, self.steps)
        return dataclasses.replace(self, config=config, train_step=train_step)

    def trace(self) -> Any:
        """Traces the training step."""
        batch = self._abstract_batch(self.plan.rows + self.plan.padding)
        return self.train_step.jitted().trace(self.train_step.abstract_state, batch)

    def trace_to_share(self) -> Any:
        """Traces the training step for all runs that differ from this one in their schedule and seed alone."""
        return sharing.trace_step(self.train_step, self._abstract_batch(self.plan.rows + self.plan.padding))

    def trace_objective(self) -> Any:
        """Traces the forward pass of one micro batch, as it runs in training."""
        state = self.train_step.abstract_state
        batch = self._abstract_batch(self.plan.micro)
        return jax.jit(self.train_step.micro_batch_sums).trace(state, batch)

    def trace_evaluation(self) -> Any:
        state = self.train_step.abstract_state
        batch = self._abstract_batch(self.plan.evaluation + self.plan.evaluation_padding, is_training=False)
        return jax.jit(self.train_step.eval_step).trace(state.params, state.buffers, batch)

    def lower(self) -> Any:
        return self.trace().lower()

    def _abstract_batch(self, rows: int, is_training: bool = True) -> Any:
        one_token = TaughtBatch.padding(1, 1, self.top_k) if is_training and self.top_k else Batch.padding(1, 1)
        sharding = self.batch_sharding(rows)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((rows, self.plan.length * x.size), x.dtype, sharding=sharding), one_token
        )

    def step_cost(self) -> StepCost:
        """Returns one device's work in a step. Frozen weights count as if they trained, except under LoRA."""
        mesh = self.model.execution.layout.mesh

        def flops_of(model: Transformer) -> float:
            return cost.weight_flops(model.spec) + cost.attention_flops(model.spec, self.config.batch.max_target_length)

        forward_only = [teacher.model for teacher in self.train_step.teachers.values()]
        if not self.config.distillation.distill_alpha:  # A teacher without a share is not run.
            forward_only = []
        if self.config.preference.use_dpo:
            forward_only.append(self.model)  # The reference model.
        flops = flops_of(self.model) + sum(flops_of(model) / 3 for model in forward_only)
        if self.model.adapters:  # Of a matrix's three products, the one for its own gradient is not made.
            flops -= cost.weight_flops(self.model.spec) / 3
        tokens = self.plan.tokens / mesh.size
        return StepCost(tokens, tokens * flops / 1e12, peak_tflops(mesh.devices.flat[0].device_kind))

    def report_idle_keys(self) -> None:
        execution = self.model.execution
        verdicts = {
            SPLASH: execution.attention.name == "splash",
            CONTEXT_PARALLEL: execution.layout.offered("activation_length"),
            EXPERT_PARALLEL: execution.layout.offered("exp"),
            PIPELINED: execution.layout.size(["stage"]) > 1,
        }
        self.config.report_idle_keys(verdicts)

    def describe(self) -> None:
        execution, plan = self.model.execution, self.plan
        mesh, memory, count = execution.layout.mesh, self.config.memory, self.model.parameter_count
        # On a GPU, a race has yet to settle what `autoselected` means.
        attention = self.config.attention.attention if execution.layout.platform == "gpu" else execution.attention.name
        if self.config.run.log_config:
            console.say(self.config.summary())
        for hint in self.config.hints():
            console.say(f"note: {hint}")
        console.say(f"devices: {mesh.size} x {mesh.devices.flat[0].device_kind}; mesh: {describe_mesh(mesh)}")
        # Scripts parse MaxText's form, in which a small model would have no digits left.
        size = f"{count / 1e9:.3f} billion" if count >= 1e7 else f"{count / 1e6:.3f} million"
        console.say(f"number parameters: {size}")
        console.say(
            f"model: {count:,} parameters, {len(self.model.spec.blocks)} layers, {execution.dtype}, attention="
            f"{attention} scan_layers={memory.scan_layers} remat_policy={memory.remat_policy}"
        )
        if teacher := self.train_step.teachers.get(UNSAVED_TEACHER):
            console.say(f"teacher: {teacher.model.parameter_count:,} parameters, from {teacher.path}")
        if self.train_step.freeze.names:
            trainable = jax.tree.leaves(self.train_step.freeze.trainable(self.model.weights))
            console.say(f"trainable: {sum(math.prod(weight.stored_shape) for weight in trainable):,} parameters")
        console.say(
            f"batch: {plan.tokens:,} tokens per step, "
            f"as {plan.accumulation} x {plan.micro} sequences of {plan.length}; {self.steps:,} steps"
        )
        if self.train_step.schedule and self.peak_rate != (stated := self.config.optimizer.learning_rate):
            console.say(f"learning rate: at this size, learning_rate={stated:g} gives a peak of {self.peak_rate:.3g}")


def build_job(
    config: Config,
    devices: Sequence[Any],
    packed: bool = True,
    tuning: Tuning | None = None,
    steps: int = 0,
    refit: Refit | None = None,
    plan: BatchPlan | None = None,
) -> Job:
    """Without `steps`, the job is the whole run. `phases.build_jobs` builds those of a run with several phases."""
    if inference_only := sorted(config.changed().keys() & keys_with(Trait.INFERENCE_ONLY)):
        raise Refusal(f"{inference_only[0]} is for inference, and this is training. Leave it out.")
    tuning = tuning or Tuning()
    with_mesh = _with_mesh(config, refit)
    if plan is None:
        plan = _refitted_plan(with_mesh, devices, refit.planned_devices) if refit else batch_plan(config, len(devices))
    model = build_model(with_mesh.replace(**tuning.keys), devices, plan.micro * plan.length, packed)
    check_weight_split(model.execution.layout, model.weights, config.mesh.sharding_tolerance)
    check_batch_split(model.execution.layout, plan.micro // _microbatches(config, model, plan))
    steps = steps or count_steps(config, plan)
    model = model_to_train(config, model)
    return Job(config, devices, plan, steps, build_train_step(with_mesh, model, plan, steps), tuning, refit=refit)


def rows_are_packed(config: Config) -> bool:
    """Returns whether a row may hold several documents. If none does, attention needs no segment ids."""
    keys = config.data
    return (
        keys.packing
        and keys.mask_across_documents
        and keys.dataset_type != "synthetic"
        and not config.preference.use_dpo
    )


def batch_sharding(config: Config, model: Transformer, rows: int) -> NamedSharding:
    layout = model.execution.layout
    return NamedSharding(layout.mesh, partition(layout.dividing(config.mesh.data_sharding[0], rows)))


def batch_plan(config: Config, devices: int) -> BatchPlan:
    plan = plan_batches(config.batch, devices)
    if config.preference.use_dpo:  # A row holds both sequences of a pair.
        return dataclasses.replace(plan, length=2 * plan.length)
    return plan


def _with_mesh(config: Config, refit: Refit | None) -> Config:
    return config.replace(**refit.mesh) if refit and refit.mesh else config


def _refitted_plan(config: Config, devices: Sequence[Any], planned_devices: int) -> BatchPlan:
    """Returns the batches that the keys give on the planned devices, cut so that no device gets more than there."""
    planned = batch_plan(config, planned_devices)
    layout = build_layout(config.mesh, devices)
    shards = layout.size(layout.offered("activation_batch"))
    if (stages := layout.size(["stage"])) > 1:
        shards *= count_microbatches(config.pipeline, stages)
    return planned.shared_by(shards, planned.micro * len(devices) / planned_devices)


def _microbatches(config: Config, model: Transformer, plan: BatchPlan) -> int:
    if (stages := model.execution.layout.size(["stage"])) == 1:
        return 1
    if plan.micro % (count := count_microbatches(config.pipeline, stages)):
        raise Refusal(
            f"A micro batch of {plan.micro} sequences cannot be cut into {count} pipeline microbatches. "
            "Change per_device_batch_size or num_pipeline_microbatches."
        )
    return count


def count_steps(config: Config, plan: BatchPlan, later: Mapping[int, BatchPlan] | None = None) -> int:
    """Returns the run's length, from `max_train_tokens`, `steps` or the length of the schedule.

    `later` has the batches of later phases, by their first steps.
    """
    budget = config.run.max_train_tokens
    if budget:
        if budget < plan.tokens:
            raise Refusal(f"max_train_tokens={budget} is less than the {plan.tokens} tokens of one step. Raise it.")
        start = 0
        for next_start, next_plan in (later or {}).items():
            if (next_start - start) * plan.tokens > budget:
                break
            budget -= (next_start - start) * plan.tokens
            start = next_start
            plan = next_plan
        affordable = start + budget // plan.tokens
        limit = config.changed().get("steps", -1)
        return affordable if limit == -1 else min(affordable, limit)
    steps = config.optimizer.learning_rate_schedule_steps if config.run.steps == -1 else config.run.steps
    if steps == -1:
        raise Refusal("steps and learning_rate_schedule_steps are both -1. Set one of them.")
    return steps


def compile_step(job: Job) -> Any:
    """Returns the job's training step, compiled with its own tuning."""
    device = job.model.execution.layout.device
    if sharing.applies_to(job.config):
        return sharing.SharedStep(_compile_to_share(job, job.trace_to_share), job.train_step)
    with _dumping(job) as dump_options:
        options = job.compiler_options | dump_options
        # A CPU program from the cache cannot be saved again: the file would lack its kernels.
        is_saved = bool(job.config.planning.compiled_trainstep_file)
        return compile_program(job.trace, device, options, use_cache=not (dump_options or is_saved))


def compile_without_update(job: Job) -> Any:
    """Returns the step for a batch that is skipped. It is a program of its own, so that other steps pay nothing."""
    guard = dataclasses.replace(job.train_step.guard, rejects_all=True)
    skipping = dataclasses.replace(job, train_step=dataclasses.replace(job.train_step, guard=guard))
    return compile_program(skipping.trace, job.model.execution.layout.device, job.compiler_options)


def compile_evaluation(job: Job) -> Any:
    """Returns the job's evaluation step. Its kernels are tuned as the training step's, so it takes the same options."""
    return _compile_to_share(job, job.trace_evaluation)


def _compile_to_share(job: Job, trace: Callable[[], Any]) -> Any:
    execution = job.model.execution
    name = trace.__name__, job.plan, job.tuning, job.refit, execution.packed, job.train_step.rewarmup
    return sharing.shared(
        job.config, name, lambda: compile_program(trace, execution.layout.device, job.compiler_options)
    )


@contextlib.contextmanager
def _dumping(job: Job) -> Iterator[dict[str, Any]]:
    """Yields the options that `dump_hlo` asks for, and afterwards copies the dump to its place, also after an error."""
    keys = job.config.runtime
    if not (keys.dump_hlo and (hosts.is_first() or keys.dump_hlo_upload_all)):
        yield {}
        return
    target = storage.as_named(keys.dump_hlo_gcs_dir or RunStore.named(job.config.run).path / "xla_dump")
    if keys.dump_hlo_upload_all:
        target /= str(jax.process_index())
    os.makedirs(keys.dump_hlo_local_dir, exist_ok=True)
    local = tempfile.mkdtemp(dir=keys.dump_hlo_local_dir)  # Its own, so that nothing else is copied or deleted.
    options: dict[str, Any] = {"xla_dump_to": local}
    for flag in keys.dump_hlo_xla_flags.split() or [f"xla_dump_hlo_module_re={keys.dump_hlo_module_name}"]:
        name, _, value = flag.removeprefix("--").partition("=")
        is_switch = value in ("true", "false") or "=" not in flag
        options[name] = value != "false" if is_switch else value
    try:
        yield options
    finally:
        storage.make_folder(target)
        for file in filter(Path.is_file, Path(local).rglob("*")):
            (target / file.name).write_bytes(file.read_bytes())
        if keys.dump_hlo_delete_local_after:
            shutil.rmtree(local)
        console.say(f"compiler dump: {target if options['xla_dump_to'] == local else options['xla_dump_to']}")
