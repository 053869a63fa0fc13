"""Turns variants of a command into trials. Each is an ordinary run in SWEEP/VARIANT/seed=N."""

import dataclasses
import itertools
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xxhash
from etils import epath

from MaxText import storage, tokenizer
from MaxText.data.build.corpora import train_corpora
from MaxText.data.build.spec import DataSpec
from MaxText.data.build.tokenizer import tokenizer_for
from MaxText.errors import Refusal
from MaxText.experiments.output import as_text, brief
from MaxText.model.architecture import build_spec
from MaxText.parallel import hosts
from MaxText.pyconfig import Config, Request, Trait, aliases, keys_with, load
from MaxText.pyconfig.config import is_key
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.phases import BATCH_SIZE_KEYS
from MaxText.pyconfig.sections.experiments import ExperimentKeys
from MaxText.pyconfig.suggestions import did_you_mean
from MaxText.store.run_store import RunStore

SEED_KEYS = ("init_weights_seed", "data_shuffle_seed", "eval_holdout_seed")
_LONGEST_NAME = 120


class Variant(NamedTuple):
    """One combination of keys."""

    keys: dict[str, Any]
    name: str = ""  # Of its folder. Empty: one is made of the keys.


@dataclasses.dataclass(frozen=True)
class Trial:
    """A variant with one seed."""

    variant: str
    name: str  # Its path within the sweep's folder.
    values: dict[str, Any]  # Of each key that any variant sets.
    request: Request
    config: Config  # As written, without what weights or a stored run imply.

    @property
    def seed(self) -> int:
        return self.config.run.init_weights_seed

    @property
    def folder(self) -> RunStore:
        return RunStore.named(self.config.run)


def as_one_run(request: Request) -> Request:
    """Returns the request without the keys that make many runs of it."""
    return request.imposing({key: defaults()[key] for key in ExperimentKeys.model_fields})


def folder_of(config: Config) -> epath.Path:
    """Returns the sweep's folder."""
    root = RunStore.named(config.run)
    if root.config.exists():
        raise Refusal(f"{root.path} holds a run, and a sweep needs a folder of its own. Choose another run_name.")
    return root.path


def variants_of_sweep(config: Config) -> list[Variant]:
    """Returns the combinations that `sweep` names. Without any, the sweep is one of seeds alone."""
    keys = config.experiments
    listed = [dict(zip(keys.grid, values, strict=True)) for values in itertools.product(*keys.grid.values())]
    if isinstance(keys.sweep, tuple) and keys.sweep:
        listed = list(keys.sweep)
    variants = [Variant({aliases.RENAMED.get(key, key): value for key, value in own.items()}) for own in listed]
    fixed = {"run_name", "base_output_directory", "plugins", "hf_access_token"}
    fixed |= config.flat("experiments", "runtime", "launch").keys()
    for key in _keys_of(variants):
        if not is_key(key):
            raise Refusal(f"sweep has {key}, which is not a key.{did_you_mean(key, config.flat())}")
        if key in fixed:
            raise Refusal(f"sweep has {key}, which all trials of a sweep share. Run a sweep for each value.")
        if key in SEED_KEYS and keys.sweep_seeds > 1:
            raise Refusal(f"sweep has {key}, and sweep_seeds varies the seeds too. Keep one.")
    return variants


def plan(request: Request, base: Config, variants: Sequence[Variant], shared: Mapping[str, Any]) -> list[Trial]:
    """Returns all trials, checked. Those that can share a program follow each other. All get the `shared` keys.

    It reads no folder, since `launch` calls it where the bucket may be out of reach.
    """
    root = RunStore.named(base.run)
    if base.telemetry.metrics_file:
        raise Refusal("All trials would write the same metrics_file. Leave it out; each has its own metrics.jsonl.")
    varied = _keys_of(variants)
    request = as_one_run(request).imposing(_same_for_all(base, varied) | dict(shared))
    implied = base.flat()
    trials: list[Trial] = []
    for variant in variants:
        own = request.imposing(variant.keys)
        config = _checked(own, variant)
        typed = config.flat()
        name = variant.name or _name({key: typed[key] for key in variant.keys}, is_alone=len(variants) == 1)
        if any(trial.variant == name for trial in trials):
            raise Refusal(f"The sweep has {name} twice. Leave one out; sweep_seeds repeats each with other seeds.")
        # A key that nobody has set for this variant may be implied, by the demo or by loaded weights.
        values = {key: (typed if key in config.given else implied)[key] for key in varied}
        places = {"base_output_directory": str(root.path / name)}
        if local := config.checkpoint.local_checkpoint_directory:
            places["local_checkpoint_directory"] = f"{local}/{base.run.run_name}/{name}"
        for offset in range(base.experiments.sweep_seeds):
            run_name = f"seed={config.run.init_weights_seed + offset}"
            seeded = own.imposing(places | _seeds(config, offset) | {"run_name": run_name})
            trials.append(Trial(name, f"{name}/{run_name}".lstrip("/"), values, seeded, load(seeded)))
    return trials


def shared_tokenizer(base: Config, variants: Sequence[Variant]) -> dict[str, Any]:
    """Trains one tokenizer where trials on different data would each train their own. Returns the key that names it."""
    varied = set(_keys_of(variants))
    changes_tokenizer = varied & {"vocab_size", "model_name", "load_parameters_path", *base.flat("tokenizer")}
    changes_text = varied & (base.flat("data").keys() & keys_with(Trait.DATA_ORDER))
    if base.data.eval_holdout_fraction == 0:
        changes_text -= {"data_shuffle_seed"}
    if changes_tokenizer or not changes_text or tokenizer.is_named(base.tokenizer):
        return {}
    names_data = base.changed().keys() & keys_with(Trait.NAMES_DATA)
    config = base if names_data else base.override(**variants[0].keys)
    spec = DataSpec.of(config)
    if config.data.dataset_type == "synthetic" or spec.tokenizer_choice.are_ids_fixed:
        return {}
    path = RunStore.named(base.run).path / "tokenizer.model"

    def train_once() -> bool:
        if not path.exists() and (trained := tokenizer_for(spec, train_corpora(spec))):
            (model,) = trained.inner.files().values()
            if storage.is_remote(path):
                storage.write(path, model)
            else:  # The jobs of an array write it at the same time.
                draft = path.with_name(f".{uuid.uuid4().hex}")
                storage.write(draft, model)
                draft.replace(path)
        return path.exists()

    return {"tokenizer_path": str(path)} if hosts.from_first(train_once) else {}


def _keys_of(variants: Sequence[Variant]) -> list[str]:
    return list(dict.fromkeys(key for variant in variants for key in variant.keys))


def _same_for_all(base: Config, varied: Sequence[str]) -> dict[str, Any]:
    """Returns the keys that keep the token cache and the evaluation data the same in all trials."""
    keys: dict[str, Any] = {}
    is_real = base.data.dataset_type != "synthetic"
    if is_real and not base.data.token_cache_dir and not storage.is_remote(base.run.base_output_directory):
        keys["token_cache_dir"] = str(DataSpec.of(base).cache_root)
    if base.data.eval_holdout_fraction:
        keys["eval_holdout_seed"] = base.data.holdout_seed
    is_counted_in_batches = base.run.eval_steps > 0 or not is_real
    is_evaluated = base.run.eval_interval > 0 and not base.batch.eval_per_device_batch_size
    if is_evaluated and is_counted_in_batches and BATCH_SIZE_KEYS.intersection(varied):
        keys["eval_per_device_batch_size"] = base.batch.per_device_batch_size
    return keys


def _seeds(config: Config, offset: int) -> dict[str, int]:
    """A seed changes the first weights and the order of the data. Synthetic data is its own evaluation, so it stays."""
    keys = {"init_weights_seed": config.run.init_weights_seed + offset}
    if config.data.dataset_type != "synthetic" and not config.data.load_lingua_state_path:
        keys["data_shuffle_seed"] = config.data.data_shuffle_seed + offset
    if config.data.eval_holdout_fraction:
        keys["eval_holdout_seed"] = config.data.holdout_seed
    return keys


def _checked(request: Request, variant: Variant) -> Config:
    """Loads a variant's keys, so that a typo in the last is refused before the first is trained."""
    try:
        config = load(request)
        is_shaped_here = config.model.vocab_size > 0 and not config.checkpoint.weights_path
        if is_shaped_here and config.changed().keys() & keys_with(Trait.NAMES_DATA):
            build_spec(config, warns=False)
    except Refusal as refusal:
        words = " ".join(f"{key}={brief(value)}" for key, value in variant.keys.items())
        raise Refusal(f"In the trial with {words or 'no further keys'}: {refusal}") from None
    return config


def _name(values: Mapping[str, Any], is_alone: bool) -> str:
    """Returns a folder's name that depends on the values alone, so that a sweep can grow."""
    if not values:
        return "" if is_alone else "base"
    words = []
    for key, value in sorted(values.items()):
        text = as_text(value)
        if not re.fullmatch(r"[\w.+-]{1,32}", text, re.ASCII):
            readable = re.sub(r"[^\w.]+", "-", brief(value), flags=re.ASCII).strip("-")[-32:]
            text = f"{readable}-{_digest(value)}"
        words.append(f"{key}={text}")
    name = "+".join(words)
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}-{_digest(name)}"


def _digest(value: Any) -> str:
    return xxhash.xxh32_hexdigest(json.dumps(value, sort_keys=True).encode())
