"""Compares `configs/efficient.yml` with tuned AdamW in PyTorch, and with itself at half and at double its rates."""

import dataclasses
import math
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pygal
import yaml
from contenders import HERE, maxloom, pytorch
from timing import Command, Run, side_by_side
from workloads import SHAPES

EFFICIENT = HERE.parent / "configs" / "efficient.yml"
PEER_STEPS = 1000
_FIRST_RATE = 4e-3
_FIRST_LENGTH = 400
_SHORTER = 0.75  # From one length of the recipe's run to the next.
_STEPS_PER_TURN = 50
_SMOOTHED_STEPS = 10


class Task(NamedTuple):
    """What both sides train."""

    corpus: Path  # A folder that `texts.prepare` has filled.
    width: int
    seed: int
    dtype: str

    @property
    def shape(self) -> str:
        return f"text-{self.width}"

    def peer(self, rate: float, compilation_cache: str) -> Command:
        files = (self.corpus / "train.npy", self.corpus / "held_out.npy")
        options = (f"--rate={rate}", f"--seed={self.seed}", f"--dtype={self.dtype}")
        return pytorch(self.shape, PEER_STEPS, *files, *options, TORCHINDUCTOR_CACHE_DIR=compilation_cache)

    def recipe(self, steps: int = _FIRST_LENGTH, python: str = sys.executable, **changes: Any) -> Command:
        keys = SHAPES[self.shape].keys() | {
            "dataset_type": "auto",
            "grain_train_files": self.corpus / "train.npy",
            "grain_eval_files": self.corpus / "held_out.npy",
            "token_file_separator": -1,
            "init_weights_seed": self.seed,
            "data_shuffle_seed": self.seed,
            "dtype": self.dtype,
            "steps": steps,
            "eval_interval": steps,
        }
        return maxloom(keys | changes, python=python, config=EFFICIENT)


class Race(NamedTuple):
    """The result of one task."""

    peer_runs: dict[float, Run]  # By rate.
    recipe_runs: dict[int, Run]  # By length.
    other_pythons: dict[str, Run]  # The recipe's first length under each.

    @property
    def rate(self) -> float:
        return _best_rate(self.peer_runs)

    @property
    def peer(self) -> Run:
        return self.peer_runs[self.rate]

    @property
    def steps(self) -> float:
        losses = {length: run.eval_loss for length, run in self.recipe_runs.items()}
        return steps_to_reach(self.peer.eval_loss, losses)

    @property
    def seconds(self) -> float:
        """For so many steps, at the pace of the one run that took turns with the peer's."""
        return self.seconds_at_the_pace_of(self.recipe_runs[_FIRST_LENGTH])

    def seconds_at_the_pace_of(self, run: Run) -> float:
        ends = run.step_ends
        return ends[0] + (self.steps - 1) * (ends[-1] - ends[0]) / (len(ends) - 1)


def steps_to_reach(target: float, losses: Mapping[int, float]) -> float:
    """Interpolates in the logarithm of the length, between the shortest run that gets there and the next shorter."""
    enough = min(length for length, loss in losses.items() if loss <= target)
    too_few = max(length for length in losses if length < enough)
    share = (losses[too_few] - target) / (losses[too_few] - losses[enough])
    return too_few * (enough / too_few) ** share


def race(task: Task, rate: float | None = None, other_pythons: Sequence[str] = ()) -> Race:
    """Without a `rate`, the peer's is searched until the best lies between two others."""
    first = rate or _FIRST_RATE
    with tempfile.TemporaryDirectory() as cache:
        sides = {"recipe": task.recipe(), "peer": task.peer(first, cache)}
        sides |= {python: task.recipe(python=python) for python in other_pythons}
        runs = side_by_side(sides, _STEPS_PER_TURN)
        peer_runs = {first: runs["peer"]}
        while not rate and (best := _best_rate(peer_runs)) in (min(peer_runs), max(peer_runs)):
            further = best / 2 if best == min(peer_runs) else best * 2
            # Only the first run compiles and takes turns. The rate does not change the pace, so all have its clock.
            run = _alone(task.peer(further, cache))
            peer_runs[further] = dataclasses.replace(run, step_ends=runs["peer"].step_ends)

    # The schedule spans the run, so each length is a run of its own.
    target = peer_runs[_best_rate(peer_runs)].eval_loss
    length = _FIRST_LENGTH
    recipe_runs = {length: runs["recipe"]}
    while len(reached := {run.eval_loss <= target for run in recipe_runs.values()}) == 1:
        length = round(length * _SHORTER if reached.pop() else length / _SHORTER)
        if length > 2 * PEER_STEPS:
            sys.exit(f"The recipe does not reach the loss {target} in twice the peer's steps.")
        recipe_runs[length] = _alone(task.recipe(length))
    return Race(peer_runs, recipe_runs, {python: runs[python] for python in other_pythons})


def report(result: Race) -> None:
    print("    AdamW:", ", ".join(f"{run.eval_loss} at {rate:g}" for rate, run in sorted(result.peer_runs.items())))
    print("    recipe:", ", ".join(f"{run.eval_loss} in {steps}" for steps, run in sorted(result.recipe_runs.items())))
    peer_seconds = result.peer.step_ends[-1]
    print(f"    steps: {PEER_STEPS} against {result.steps:.0f}, {PEER_STEPS / result.steps:.2f}x")
    print(f"    seconds: {peer_seconds:.0f} against {result.seconds:.0f}, {peer_seconds / result.seconds:.2f}x")
    for python, run in result.other_pythons.items():
        seconds = result.seconds_at_the_pace_of(run)
        print(f"    seconds under {python}: {seconds:.0f}, {peer_seconds / seconds:.2f}x")
    starts = (result.peer.step_ends[0], result.recipe_runs[_FIRST_LENGTH].step_ends[0])
    print(f"    of those, to the first step: {starts[0]:.0f} against {starts[1]:.0f}", flush=True)


def plot(result: Race, title: str, path: Path) -> None:
    """Draws the training loss of two whole runs against the time since their commands started."""
    labels = {"x_title": "seconds", "y_title": "training loss", "legend_at_bottom": True, "truncate_legend": -1}
    chart = pygal.XY(title=title, width=720, height=400, show_dots=False, js=[], **labels)
    chart.add("AdamW under torch.compile", _curve(result.peer))
    chart.add("efficient.yml", _curve(result.recipe_runs[_FIRST_LENGTH]))
    chart.render_to_file(str(path))


def losses_around_the_rule(task: Task, **changes: Any) -> list[float]:
    """Returns the recipe's loss at half of its rates, at them, and at double."""
    rate = yaml.safe_load(EFFICIENT.read_text())["learning_rate"]
    return [_alone(task.recipe(learning_rate=rate * factor, **changes)).eval_loss for factor in (0.5, 1, 2)]


def _best_rate(runs: Mapping[float, Run]) -> float:
    return min(runs, key=lambda rate: runs[rate].eval_loss)


def _alone(command: Command) -> Run:
    return side_by_side({"the run": command})["the run"]


def _curve(run: Run) -> list[tuple[float, float]]:
    losses = [float(loss) for loss in re.findall(r"completed step:.* loss: ([\d.]+)", run.output)]
    parts = np.array_split(np.column_stack([run.step_ends, losses]), math.ceil(len(losses) / _SMOOTHED_STEPS))
    return [tuple(part.mean(0).round(3).tolist()) for part in parts]
