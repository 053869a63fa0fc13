"""A ladder of small runs: three sizes for each budget of `ladder_flops`, trained as a sweep."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from MaxText import console
from MaxText.errors import Refusal
from MaxText.experiments import output, runner, table, trials
from MaxText.experiments.law import Rung
from MaxText.experiments.recipe import USUAL_RATIO, Recipe
from MaxText.experiments.shapes import Shape, nearest
from MaxText.experiments.trials import Trial, Variant
from MaxText.parallel import hosts
from MaxText.pyconfig import Config, Request
from MaxText.pyconfig.sections.experiments import MOST_TRIALS
from MaxText.training.schedule import decay_length

_SIZES_IN_A_BUDGET = 3
_FEWEST_STEPS = 10


class Planned(NamedTuple):
    """One run of the ladder."""

    budget: float
    shape: Shape
    keys: dict[str, Any]

    @property
    def name(self) -> str:
        return f"width={self.shape.spec.embed}+steps={self.keys['steps']}"

    @property
    def tokens(self) -> int:
        return self.keys["steps"] * self.keys["global_batch_size"] * self.shape.config.batch.max_target_length


def sizes_for(budget: float, shapes: Sequence[Shape]) -> list[Shape]:
    """Returns the models for a budget. Their sizes lie near powers of two, so that budgets have models in common."""
    exponents = range(int(math.log2(shapes[0].working_size)), int(math.log2(shapes[-1].working_size)) + 1)
    picked = (nearest(shapes, 2**exponent, lambda shape: shape.working_size) for exponent in exponents)
    distinct = {shape.spec.embed: shape for shape in picked}.values()

    def distance(shape: Shape) -> float:
        return abs(math.log(budget / shape.flops_per_token / shape.working_size / USUAL_RATIO))

    return sorted(sorted(distinct, key=distance)[:_SIZES_IN_A_BUDGET], key=lambda shape: shape.spec.embed)


@dataclasses.dataclass(frozen=True)
class Ladder:
    """The runs, by size and then by length."""

    runs: Sequence[Planned]

    @classmethod
    def sized(cls, recipe: Recipe, shapes: Sequence[Shape]) -> "Ladder":
        keys = recipe.config.experiments
        if (count := len(keys.ladder_flops) * _SIZES_IN_A_BUDGET * keys.sweep_seeds) > MOST_TRIALS:
            raise Refusal(f"The ladder has {count:,} trials, and {MOST_TRIALS:,} is the limit. Shorten ladder_flops.")
        runs = {}
        for budget in keys.ladder_flops:
            for shape in sizes_for(budget, shapes):
                run = Planned(budget, shape, recipe.keys(shape, budget / shape.flops_per_token, recipe.devices))
                runs[run.name] = run
                if run.keys["steps"] < max(_FEWEST_STEPS, 2 * recipe.config.optimizer.warmup_steps):
                    raise Refusal(
                        f"ladder_flops has {budget:g}, which buys a model of width {shape.spec.embed} only "
                        f"{run.keys['steps']} step(s).\nRaise it, or lower the batch, vocab_size or warmup_steps."
                    )
        return cls(sorted(runs.values(), key=lambda run: (run.shape.spec.embed, run.tokens)))

    @property
    def rungs(self) -> list[Rung]:
        """The runs before they have a loss."""
        return [Rung(run.shape.parameters, run.tokens, math.nan) for run in self.runs]

    def describe(self) -> None:
        heads = ("FLOPs", "width", "layers", "parameters", "tokens", "batch", "steps", "learning rate")
        rows = [
            [f"{run.budget:.3g}", str(run.shape.spec.embed), str(len(run.shape.spec.blocks))]
            + [
                f"{count:,}"
                for count in (run.shape.parameters, run.tokens, run.keys["global_batch_size"], run.keys["steps"])
            ]
            + [f"{run.keys['learning_rate']:g}"]
            for run in self.runs
        ]
        output.say_table(heads, rows)

    def as_trials(self, request: Request, config: Config) -> list[Trial]:
        return trials.plan(request, config, [Variant(run.keys, run.name) for run in self.runs], {})

    def train(self, request: Request, config: Config) -> list[Rung]:
        """Trains or resumes the runs, and returns those that have finished."""
        planned = self.as_trials(request, config)
        shown = ("base_emb_dim", "base_num_decoder_layers", "global_batch_size", "learning_rate", "steps")
        planned = [dataclasses.replace(trial, values={key: trial.values[key] for key in shown}) for trial in planned]
        folder = trials.folder_of(config)
        results = runner.run_trials(
            planned,
            lambda results: table.write_results(folder, results),
            further_keys=lambda trial: hosts.from_first(_branching, trial, planned),
        )
        for trial, status, _ in results:
            if status != runner.FINISHED:
                console.warn(f"{trial.name} is left out of the fit: its status is {status}.")
        done = table.finished(results)
        return [Rung(outcome.totals["parameters"], outcome.totals["tokens"], outcome.loss) for outcome in done]


def _branching(trial: Trial, every: Sequence[Trial]) -> dict[str, Any]:
    """Returns the keys with which a run saves the end of its stable phase, and starts from that of a shorter one.

    Under WSD, the runs of one size are the same until their decay. So that trunk is trained only once.
    """
    kin = [other for other in every if _start_of(other) == _start_of(trial) and _last_stable_step(other)]
    steps = trial.config.run.steps
    keys: dict[str, Any] = {}
    if not _last_stable_step(trial):
        return keys
    if any(other.config.run.steps > steps for other in kin):
        keys["checkpoint_period"] = _last_stable_step(trial)
    for other in reversed(kin):
        checkpoint = other.folder.checkpoints / str(_last_stable_step(other))
        is_shorter = other.config.run.steps < steps and runner.status_in(other.folder) == runner.FINISHED
        if is_shorter and not trial.folder.has_checkpoints() and checkpoint.exists():
            console.say(f"  it branches from step {checkpoint.name} of {other.name}")
            return keys | {"load_full_state_path": str(checkpoint)}
    return keys


def _start_of(trial: Trial) -> tuple[int, ...]:
    return trial.config.model.base_emb_dim, trial.config.optimizer.warmup_steps, trial.seed


def _last_stable_step(trial: Trial) -> int:
    """Returns the last step at the peak learning rate, or 0 if there is none that can be saved."""
    config = trial.config
    keys = config.optimizer
    if keys.lr_schedule_type != "wsd" or not config.checkpoint.enable_checkpointing:
        return 0
    step = config.run.steps - decay_length(keys, config.run.steps) - 1
    return step if step >= keys.warmup_steps else 0
