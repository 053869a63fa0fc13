"""A checked configuration: every key, in the section that owns it."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from MaxText.errors import Refusal
from MaxText.pyconfig import limits, plugin_keys, usage
from MaxText.pyconfig.extensions import Extensions
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.request import Once
from MaxText.pyconfig.section import Section, Trait
from MaxText.pyconfig.sections.checkpoint import CheckpointKeys, GuardKeys
from MaxText.pyconfig.sections.cluster import LaunchKeys, MeshKeys, PipelineKeys, PlanningKeys, RuntimeKeys
from MaxText.pyconfig.sections.data import DataKeys, InspectKeys, TokenizerKeys
from MaxText.pyconfig.sections.distillation import DistillationKeys
from MaxText.pyconfig.sections.evaluation import EvaluationKeys
from MaxText.pyconfig.sections.execution import AttentionKeys, ExpertKernelKeys, MemoryKeys
from MaxText.pyconfig.sections.experiments import ExperimentKeys
from MaxText.pyconfig.sections.fine_tuning import ChatKeys, LoraKeys
from MaxText.pyconfig.sections.inference import DecodeKeys, ServeKeys
from MaxText.pyconfig.sections.model import ExpertKeys, ExportKeys, ModelKeys, PositionKeys
from MaxText.pyconfig.sections.optimizer import OptimizerKeys
from MaxText.pyconfig.sections.precision import PrecisionKeys, QuantizationKeys
from MaxText.pyconfig.sections.preference import PreferenceKeys
from MaxText.pyconfig.sections.recovery import RecoveryKeys
from MaxText.pyconfig.sections.run import BatchKeys, PhaseKeys, RunKeys
from MaxText.pyconfig.sections.telemetry import TelemetryKeys

_LINE_WIDTH = 120
_SHOWN_AT_EACH_END = 32  # Of a long value.


@dataclasses.dataclass(frozen=True)
class Config:
    """Every key of a command, checked and frozen. A function takes only the section that it needs."""

    run: RunKeys
    batch: BatchKeys
    phases: PhaseKeys
    evaluation: EvaluationKeys
    model: ModelKeys
    positions: PositionKeys
    experts: ExpertKeys
    precision: PrecisionKeys
    quantization: QuantizationKeys
    attention: AttentionKeys
    expert_kernel: ExpertKernelKeys
    memory: MemoryKeys
    optimizer: OptimizerKeys
    chat: ChatKeys
    lora: LoraKeys
    preference: PreferenceKeys
    distillation: DistillationKeys
    tokenizer: TokenizerKeys
    data: DataKeys
    checkpoint: CheckpointKeys
    export: ExportKeys
    guards: GuardKeys
    recovery: RecoveryKeys
    telemetry: TelemetryKeys
    runtime: RuntimeKeys
    mesh: MeshKeys
    pipeline: PipelineKeys
    planning: PlanningKeys
    launch: LaunchKeys
    decode: DecodeKeys
    serve: ServeKeys
    inspect: InspectKeys
    experiments: ExperimentKeys

    # The value of each key that `register_key` has added.
    plugin_keys: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    # The keys that the user has set, even to their defaults: in a YAML file, by naming a preset, or as an argument.
    # What a command implies (the demo, a saved run's shape) is not among them, nor a line of a copied base.yml that
    # was left as it was.
    given: frozenset[str] = frozenset()
    # Those of them that the user wrote, and that no packaged config or preset has brought.
    chosen: frozenset[str] = frozenset()
    # The keys that have the resumed run's stored value. A command must not choose another for them.
    kept: frozenset[str] = frozenset()
    # What to tell the user about MaxText's keys that were given and are not built.
    unbuilt_notes: tuple[str, ...] = ()
    # The code that plug-ins and `api.train` have added.
    extensions: Extensions = dataclasses.field(default_factory=Extensions, compare=False)
    # What this command has looked up so far. All of its configs share that.
    once: Once = dataclasses.field(default_factory=Once, compare=False)

    @property
    def sections(self) -> list[Section]:
        return [getattr(self, name) for name in SECTIONS]

    def flat(self, *sections: str, secrets: bool = False) -> dict[str, Any]:
        """Returns the keys of the named sections as plain YAML values; if none is named, all keys, plug-ins' too."""
        keys: dict[str, Any] = {}
        for name in sections or SECTIONS:
            section = getattr(self, name)
            keys |= section.model_dump(mode="json", exclude=set() if secrets else set(section.secrets))
        if not sections:
            keys |= copy.deepcopy(dict(self.plugin_keys))
        return keys

    def changed(self) -> dict[str, Any]:
        """Returns the keys that differ from their defaults, without secrets. For what the user set, see `given`."""
        usual = _default_values() | plugin_keys.values_in({})
        return {key: value for key, value in self.flat().items() if value != usual.get(key)}

    def replace(self, **keys: Any) -> "Config":
        """Returns a checked copy with other values, which the program chose: `given` stays as it is."""
        config = build(self.flat(secrets=True) | keys, self.given, self.unbuilt_notes)
        return dataclasses.replace(
            config, chosen=self.chosen, kept=self.kept, extensions=self.extensions, once=self.once
        )

    def override(self, **keys: Any) -> "Config":
        """Returns a checked copy with other values, which the user chose: they are added to `given`."""
        return dataclasses.replace(
            self.replace(**keys), given=self.given | keys.keys(), chosen=self.chosen | keys.keys()
        )

    def summary(self) -> str:
        """Returns the keys that the user has changed, in a few short lines, and how many others differ."""
        changed = self.changed()
        words = []
        for key in filter(self.chosen.__contains__, changed):
            text = " ".join(str(changed[key]).split())
            if len(text) > 2 * _SHOWN_AT_EACH_END + len("..."):
                text = f"{text[:_SHOWN_AT_EACH_END]}...{text[-_SHOWN_AT_EACH_END:]}"
            words.append(f"{key}={text}")
        if others := len(changed.keys() - self.chosen):
            words.append(f"({others} more are set by packaged configs or the weights)")
        lines = ["keys:"]
        for word in words:
            if len(lines[-1]) + len(word) >= _LINE_WIDTH:
                lines.append(" " * len("keys:"))
            lines[-1] += f" {word}"
        return "\n".join(lines)

    def report_idle_keys(self, verdicts: Mapping[usage.Condition, object]) -> None:
        """Warns of, or refuses, the changed keys whose conditions are false in `verdicts`."""
        usage.report_idle_keys(self.sections, verdicts)

    def report_keys_idle_in_training(self, is_new_run: bool = False) -> None:
        """Reports the changed keys that other keys leave without effect on training."""
        verdicts = usage.verdicts_of_keys(self.sections, self.flat(), in_training=True)
        usage.report_idle_keys(self.sections, verdicts, self.chosen if is_new_run else ())

    def hints(self) -> list[str]:
        """Returns one line for each key that was set and has no effect."""
        reasons = {key: reason for section in SECTIONS.values() for key, reason in section.hints.items()}
        lines = [f"{key} has no effect: {reasons[key]}." for key in self.changed() if key in reasons]
        return [*lines, *self.unbuilt_notes]


SECTIONS: dict[str, type[Section]] = {
    name: kind for name, kind in get_type_hints(Config).items() if kind in Section.__subclasses__()
}
# The section that each built-in key belongs to.
OWNERS: dict[str, type[Section]] = {key: kind for kind in SECTIONS.values() for key in kind.model_fields}
# Nothing is known of what a plug-in does with its keys, so they get the cautious answers.
_PLUGIN_TRAITS = (Trait.GUARDED, Trait.COMPILED)


def is_key(name: str) -> bool:
    """Returns whether a section or a plug-in defines this key."""
    return name in OWNERS or name in plugin_keys.REGISTERED


def keys_with(trait: Trait) -> frozenset[str]:
    """Returns the names of the keys that have a trait."""
    names = {key for key, section in OWNERS.items() if trait in section.traits_of(key)}
    if trait in _PLUGIN_TRAITS:
        names.update(plugin_keys.REGISTERED)
    return frozenset(names)


def same_value(key: str, first: Any, second: Any) -> bool:
    """Returns whether two values, as a user wrote them, mean the same for a key: "1e-1" and 0.1 do."""
    if key not in OWNERS:
        return str(first).lower() == str(second).lower()
    adapter = TypeAdapter(OWNERS[key].model_fields[key].rebuild_annotation())
    try:
        return adapter.validate_python(first) == adapter.validate_python(second)
    except ValidationError:
        return first == second


def build(keys: Mapping[str, Any], given: frozenset[str] = frozenset(), unbuilt_notes: tuple[str, ...] = ()) -> Config:
    """Returns the `Config` of a complete set of flat keys. Raises `Refusal` if a value or a combination is wrong."""
    sections = _typed_sections(keys)
    config = Config(**sections, plugin_keys=plugin_keys.values_in(keys), given=given, unbuilt_notes=unbuilt_notes)
    usual = _default_values()
    values = config.flat(secrets=True)
    limits.check(values)
    for section in sections.values():
        for key, reason in section.refused.items():
            if values[key] != usual[key]:
                raise Refusal(f"{key} cannot be changed from {usual[key]!r}: {reason}.")
    config.report_idle_keys(usage.verdicts_of_keys(config.sections, values, in_training=False))
    for section in sections.values():
        section.check()
    return config


@functools.cache
def _default_values() -> dict[str, Any]:
    """Returns the keys of base.yml in the form that `Config.flat` gives them."""
    return Config(**_typed_sections(defaults())).flat(secrets=True)


def _typed_sections(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each section by its name. Raises one `Refusal` that lists all values of a wrong type."""
    sections = {}
    faults: dict[str, list[str]] = {}
    for name, kind in SECTIONS.items():
        try:
            sections[name] = kind(**{key: keys[key] for key in kind.model_fields})
        except ValidationError as error:
            for fault in error.errors():
                faults.setdefault(str(fault["loc"][0]), []).append(_describe_fault(fault))
    if faults:
        shown = {key: "..." if key in OWNERS[key].secrets else f"{keys[key]!r:.120}" for key in faults}
        raise Refusal("\n".join(f"{key}={shown[key]}: {', or '.join(texts[:3])}." for key, texts in faults.items()))
    return sections


def _describe_fault(fault: Mapping[str, Any]) -> str:
    """Returns one of pydantic's errors in the words of a YAML file."""
    text = fault["msg"].removeprefix("Value error, ").removeprefix("Input ").replace("tuple", "list")
    if fault["type"] in ("missing", "extra_forbidden"):  # These are about a field inside the key's value.
        return f"{fault['loc'][-1]}: {text}"
    return text
