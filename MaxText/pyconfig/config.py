"""A checked configuration: every key, in the section that owns it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, get_type_hints

from pydantic import ValidationError

from MaxText.errors import Refusal
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.section import Section
from MaxText.pyconfig.sections.checkpoint import CheckpointKeys, GuardKeys
from MaxText.pyconfig.sections.cluster import LaunchKeys, MeshKeys, PipelineKeys, PlanningKeys, RuntimeKeys
from MaxText.pyconfig.sections.data import DataKeys, InspectKeys, TokenizerKeys
from MaxText.pyconfig.sections.execution import AttentionKeys, MemoryKeys
from MaxText.pyconfig.sections.inference import DecodeKeys, ServeKeys
from MaxText.pyconfig.sections.model import ExpertKeys, ExportKeys, ModelKeys, PositionKeys
from MaxText.pyconfig.sections.optimizer import OptimizerKeys
from MaxText.pyconfig.sections.precision import PrecisionKeys
from MaxText.pyconfig.sections.preference import PreferenceKeys
from MaxText.pyconfig.sections.quantization import QuantizationKeys
from MaxText.pyconfig.sections.run import BatchKeys, RunKeys
from MaxText.pyconfig.sections.telemetry import TelemetryKeys


@dataclasses.dataclass(frozen=True)
class Config:
    run: RunKeys
    batch: BatchKeys
    model: ModelKeys
    positions: PositionKeys
    experts: ExpertKeys
    precision: PrecisionKeys
    quantization: QuantizationKeys
    attention: AttentionKeys
    memory: MemoryKeys
    optimizer: OptimizerKeys
    preference: PreferenceKeys
    tokenizer: TokenizerKeys
    data: DataKeys
    checkpoint: CheckpointKeys
    export: ExportKeys
    guards: GuardKeys
    telemetry: TelemetryKeys
    runtime: RuntimeKeys
    mesh: MeshKeys
    pipeline: PipelineKeys
    planning: PlanningKeys
    launch: LaunchKeys
    decode: DecodeKeys
    serve: ServeKeys
    inspect: InspectKeys
    given: frozenset[str] = frozenset()  # Keys that something above base.yml has set.

    def flat(self, *sections: str, secrets: bool = False) -> dict[str, Any]:
        """The keys of the named sections, or of all, as plain YAML values."""
        keys: dict[str, Any] = {}
        for name in sections or SECTIONS:
            section = getattr(self, name)
            keys |= section.model_dump(mode="json", exclude=set() if secrets else set(section.secrets))
        return keys

    def changed(self) -> dict[str, Any]:
        """The keys that differ from base.yml, without secrets."""
        usual = _default_values()
        return {key: value for key, value in self.flat().items() if value != usual[key]}

    def replace(self, **keys: Any) -> "Config":
        return build(self.flat(secrets=True) | keys, self.given)

    def hints(self) -> list[str]:
        """One line for each changed key that has no effect."""
        return [
            f"{key} has no effect: {reason}."
            for key in self.changed()
            if (reason := OWNERS[key].hints.get(key)) is not None
        ]


SECTIONS: dict[str, type[Section]] = {name: kind for name, kind in get_type_hints(Config).items() if name != "given"}
OWNERS: dict[str, type[Section]] = {key: kind for kind in SECTIONS.values() for key in kind.model_fields}


def build(keys: Mapping[str, Any], given: frozenset[str] = frozenset()) -> Config:
    """Checks a complete set of flat keys."""
    config = _typed(keys, given)
    usual = _default_values()
    for key, value in config.flat(secrets=True).items():
        if (reason := OWNERS[key].refused.get(key)) and value != usual[key]:
            raise Refusal(f"{key} cannot be changed from {usual[key]!r}: {reason}.")
    for name in SECTIONS:
        getattr(config, name).check()
    return config


@functools.cache
def _default_values() -> dict[str, Any]:
    return _typed(defaults(), frozenset()).flat(secrets=True)


def _typed(keys: Mapping[str, Any], given: frozenset[str]) -> Config:
    sections: dict[str, Any] = {}
    faults: dict[str, list[str]] = {}
    for name, kind in SECTIONS.items():
        try:
            sections[name] = kind(**{key: keys[key] for key in kind.model_fields})
        except ValidationError as error:
            for fault in error.errors():
                key, *within = fault["loc"]
                text = fault["msg"].removeprefix("Value error, ").removeprefix("Input ").replace("tuple", "list")
                if fault["type"] in ("missing", "extra_forbidden"):
                    text = f"{within[-1]}: {text}"
                faults.setdefault(str(key), []).append(text)
    if faults:
        shown = {key: "..." if key in OWNERS[key].secrets else f"{keys[key]!r:.120}" for key in faults}
        raise Refusal("\n".join(f"{key}={shown[key]}: {', or '.join(texts[:3])}." for key, texts in faults.items()))
    return Config(**sections, given=given)
