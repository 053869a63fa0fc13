"""The search for a data mixture: draws weights for small trials, and proposes the weights for a large run."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import yaml
from scipy.stats import qmc

from MaxText import console
from MaxText.errors import Refusal
from MaxText.experiments import output
from MaxText.experiments.mixing_law import MixingLaw, best_weights, held_out_error
from MaxText.experiments.runner import FINISHED, Result
from MaxText.experiments.sources import tokens_by_source
from MaxText.experiments.trials import Trial, Variant
from MaxText.pyconfig import Config, Request
from MaxText.run.config import config_for_training
from MaxText.store.run_store import RunStore
from MaxText.training.job import batch_plan, count_steps

PROPOSAL = "mixture.yml"
_EVEN_SHARE = 0.06  # Of each draw, which all sources get alike. None is then absent, and each keeps its holdout.
_FOLDS = 8


def draw(config: Config) -> list[Variant]:
    """Returns equal weights, then those with each source nearly left out, and then draws from a flat Dirichlet.

    The draws are quasi-random, since a few random ones leave much untried. A higher `sweep_mixtures` only adds to them.
    """
    count = len(_names(config))
    _check(config, count)
    drawn = -np.log1p(-qmc.Halton(count, seed=0).random(config.experiments.sweep_mixtures - count - 1))
    shares = np.concatenate([np.ones((1, count)), 1 - np.eye(count), drawn])
    weights = (1 - _EVEN_SHARE) * shares / shares.sum(axis=1, keepdims=True) + _EVEN_SHARE / count
    return [
        Variant({"data_mixture": _with_weights(config, own)}, f"mixture={index}") for index, own in enumerate(weights)
    ]


@dataclasses.dataclass(frozen=True)
class Search:
    """The sources, and how much of each the target may take."""

    tokens: np.ndarray  # [sources], in one epoch of each.
    target_tokens: float
    most_epochs: float

    @classmethod
    def of(cls, base: Config, first: Trial, devices: int) -> "Search":
        """Sizes the sources, and refuses a target that no mixture can serve, before any trial is trained."""
        with console.showing_only(lambda line: False):
            config = config_for_training(first.request, resumes=False)
        sizes = tokens_by_source(config, devices)
        for name, tokens in sizes.items():
            if tokens is None:
                raise Refusal(
                    f"The size of data_mixture's {name} is unknown, and so are its epochs. Set token_cache=true."
                )
        plan = batch_plan(config, devices)
        keys = base.experiments
        target = keys.target_tokens or plan.tokens * count_steps(config, plan)
        search = cls(np.array([sizes[name] for name in _names(base)]), target, keys.mixture_max_epochs)
        if search.highest_weights.sum() < 1:
            raise Refusal(
                f"The sources have {search.tokens.sum():,.0f} tokens, so a run of {target:,.0f} would repeat some more "
                f"than mixture_max_epochs={keys.mixture_max_epochs:g} times.\n"
                "Add data, raise that, or lower target_tokens."
            )
        return search

    @property
    def highest_weights(self) -> np.ndarray:
        return np.minimum(self.most_epochs * self.tokens / self.target_tokens, 1)

    def propose(
        self, results: Sequence[Result], request: Request, config: Config, shared: Mapping[str, Any]
    ) -> list[str]:
        """Fits each set's loss, and writes the best mixture into the sweep's folder. Returns what to tell of it."""
        names = _names(config)
        done = [(trial, outcome) for trial, status, outcome in results if outcome and status == FINISHED]
        variants = np.unique([trial.variant for trial, _ in done], return_inverse=True)[1]
        if len(set(variants)) < _fewest_mixtures(len(names)):
            raise Refusal(
                f"Only {len(set(variants))} mixtures have finished. Lower learning_rate, or raise sweep_mixtures."
            )
        weights = np.array(
            [[own["weight"] for own in trial.values["data_mixture"] if own["weight"]] for trial, _ in done]
        )
        weights /= weights.sum(axis=1, keepdims=True)
        losses = np.array([[outcome.losses[name] for name in done[0][1].losses] for _, outcome in done])
        laws = [MixingLaw.fit(weights, own) for own in losses.T]

        # No source gets less than in any trial, unless its epochs demand it: the laws are not known to hold there.
        highest = self.highest_weights
        best = best_weights(laws, np.minimum(weights.min(axis=0), highest), highest)
        mixture = _with_weights(config, best, at_most=highest)
        path = RunStore.named(config.run).path / PROPOSAL
        output.write(path, yaml.safe_dump({"data_mixture": mixture, **shared}, sort_keys=False, allow_unicode=True))

        def expected(own: np.ndarray) -> str:
            return f"{np.mean([law.loss(own / own.sum()) for law in laws]):.4f}"

        error = held_out_error(weights, losses, variants % _FOLDS)
        lines = [f"Proposed for {self.target_tokens:,.0f} tokens, and written to {path}:"]
        for name, weight, most, tokens in zip(names, best, highest, self.tokens, strict=True):
            limit = ", as much as mixture_max_epochs allows" if weight > 0.999 * most and most < 1 else ""
            lines.append(f"  {name}: weight {weight:.3f}, {weight * self.target_tokens / tokens:.2f} epochs{limit}")
        keys = {"run_name": f"{config.run.run_name}-proposed", "data_mixture": mixture, **shared}
        return [
            "\n".join(lines),
            f"At the trials' size, the fit expects loss {expected(best)}; "
            f"for equal weights {expected(np.ones(len(best)))}, "
            f"and for the sources' natural weights {expected(self.tokens)}.\n"
            f"It misses a mixture that it has not seen by about {error:.4f}.",
            f"To train on it at the trials' size:\n  {output.train_command(request, config, keys)}",
        ]


def _names(config: Config) -> list[str]:
    """A source that the user has given no weight stays out."""
    return [source.name for source in config.data.data_mixture if source.weight]


def _fewest_mixtures(sources: int) -> int:
    """A set's law has one unknown more than there are sources, and one mixture has to be left to check it on."""
    return sources + 2


def _with_weights(config: Config, weights: Iterable[float], at_most: Iterable[float] = ()) -> list[dict[str, Any]]:
    rounded = [float(f"{weight:.4g}") for weight in weights]
    for index, most in enumerate(at_most):
        if rounded[index] > most * (1 - 1e-3):  # Neither its own rounding nor the others' may take it past its limit.
            rounded[index] = float(f"{most * (1 - 1e-3):.4g}")
    by_name = dict(zip(_names(config), rounded, strict=True))
    sources = [source | {"weight": by_name.get(source["name"], 0.0)} for source in config.flat("data")["data_mixture"]]
    return [{field: value for field, value in source.items() if value != ""} for source in sources]


def _check(config: Config, sources: int) -> None:
    if sources < 2:
        raise Refusal("sweep_mixtures weighs the sources of data_mixture. Name at least two there.")
    if config.experiments.sweep_mixtures < (fewest := _fewest_mixtures(sources)):
        raise Refusal(
            f"sweep_mixtures={config.experiments.sweep_mixtures} is too few to fit {sources} sources. "
            f"Raise it to {fewest} at least; {4 * sources} is better."
        )
    if config.run.eval_interval <= 0 or not (config.evaluation.eval_sets or config.data.names_eval_data):
        raise Refusal("sweep_mixtures needs a loss to fit. Set eval_interval, and eval_sets or eval_holdout_fraction.")
    if config.data.data_mixture_unit != "token":
        raise Refusal("sweep_mixtures weighs tokens, since the epochs follow from those. Leave data_mixture_unit out.")
    if any("data_mixture" in entry.keys for entry in config.phases.phases):
        raise Refusal("sweep_mixtures looks for one mixture, but phases changes it. Search for each phase by itself.")
