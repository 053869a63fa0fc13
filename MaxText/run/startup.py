"""Starts the devices, and checks that all hosts were given the same run. Hosts that differ would train in silence."""

import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from MaxText import __version__
from MaxText.data.build import lingua
from MaxText.data.build.loaders import Data
from MaxText.errors import Refusal
from MaxText.evaluation.evaluator import EvalData
from MaxText.parallel import health, hosts, runtime
from MaxText.planning.auto_config import auto_configure
from MaxText.pyconfig import Config
from MaxText.store.run_store import RunStore
from MaxText.telemetry.watchdog import Watchdog

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "sentencepiece", "tiktoken", "tokenizers")
# These say where something lies on one host. What lies there is compared instead, where it matters.
_PLACES = {
    "base_output_directory",
    "compiled_trainstep_file",
    "dataset_path",
    "dump_hlo_local_dir",
    "eval_tasks_dir",
    "files",
    "grain_eval_files",
    "grain_train_files",
    "hf_eval_files",
    "hf_train_files",
    "jax_cache_dir",
    "lingua_data_root",
    "load_lingua_state_path",
    "local_checkpoint_directory",
    "metrics_file",
    "plugins",
    "superset_tokenizers",
    "token_cache_dir",
    "tokenizer_path",
}
_OF_ONE_HOST = {"grain_worker_count", "jax_debug_log_modules", "prometheus_port"}
_MOST_SHOWN = 6


def start_for_training(config: Config, watchdog: Watchdog | None = None) -> tuple[Config, list[Any]]:
    """Joins the other processes. Returns the keys as settled for this hardware, and the devices of all hosts.

    A command that trains gives its `watchdog`, and has the hosts checked.
    """
    devices = runtime.start(config.runtime, bool(watchdog) and config.recovery.step_timeout_seconds >= 0)
    if watchdog:
        watchdog.watch_peers()
    check_settings(config)
    if watchdog:
        health.check_hosts(devices)
    config = lingua.fit_batch(config, len(devices))
    if config.planning.auto_config:
        config = auto_configure(config, devices)
    return config, devices


def check_settings(config: Config) -> None:
    """Compares the versions and the keys."""
    if hosts.place()[1] == 1:
        return
    versions = {f"the version of {name}": importlib.metadata.version(name) for name in _LIBRARIES}
    facts = {"the version of maxloom": __version__} | versions | _without_places(config.flat())
    _compare(facts, "Give every host the same command, files and environment.")


def check_inputs(data: Sequence[Data], eval_data: EvalData) -> None:
    """Compares the content of the tokenizer and of all data."""
    facts = {f"the content of the evaluation set {documents.name}": documents.digest for documents in eval_data.sets}
    for phase, own in enumerate(data):
        where = f" in phase {phase}" if phase else ""
        facts |= {f"the content of {key}{where}": digest for key, digest in own.identity.items()}
        facts |= {f"the files of {corpus.key}": corpus.fingerprint.content for corpus in own.corpora}
        facts[f"the content of the evaluation data{where}"] = own.evaluation_digest
    _compare(facts, "A host may have a stale copy. Copy the files again, or read them from shared storage.")


def check_folder_is_shared(folder: RunStore) -> None:
    if not hosts.shares(folder.path):
        raise Refusal(
            f"The hosts do not all see the same {folder.path}, so no checkpoint could be restored.\n"
            "Set base_output_directory to a gs:// or s3:// folder, or to a file system that they share."
        )


def _without_places(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_places(inner) for key, inner in value.items() if key not in _PLACES | _OF_ONE_HOST}
    return list(map(_without_places, value)) if isinstance(value, list) else value


def _compare(facts: dict[str, Any], advice: str) -> None:
    """Refuses on all hosts. The facts themselves are sent only if their digests differ, since a pod has many hosts."""
    digests = hosts.gather(xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True).encode()))
    if len(set(digests)) == 1:
        return
    other = next(index for index, digest in enumerate(digests) if digest != digests[0])
    told = hosts.gather([hosts.name(), facts] if hosts.place()[0] in (0, other) else None)
    (first_name, first), (other_name, second) = told[0], told[other]
    differing = [name for name in first | second if first.get(name) != second.get(name)]
    lines = [f"Host 0 ({first_name}) and host {other} ({other_name}) differ in:"]
    lines += [f"  {name}: {first.get(name)!s:.60} and {second.get(name)!s:.60}" for name in differing[:_MOST_SHOWN]]
    raise hosts.known_to_all(Refusal("\n".join([*lines, advice])))
