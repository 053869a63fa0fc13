"""When a key is in use: a condition on its field, and the one function that reports a key whose condition fails.

A field states its conditions as `Annotated[int, CONDITION]`, and a section those of all its keys in `conditions`.
A condition that the keys decide has a `test`. Any other is decided by the package that builds the part in question,
which then calls `report_idle_keys` with its verdict.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from MaxText import console
from MaxText.errors import Refusal
from MaxText.pyconfig.section import Section, Without


@dataclasses.dataclass(frozen=True)
class Condition:
    """What has to hold for a key to have an effect."""

    reason: str  # Completes "KEY has no effect", as "without eval_interval" does.
    test: Callable[[Mapping[str, Any]], object] | None = dataclasses.field(default=None, compare=False)
    fix: str = ""  # If there is one, the key is refused with it. Otherwise it gets a warning.
    in_any_command: bool = False  # Otherwise only training applies the test, since other commands share its config.
    switch: str = ""  # A new run is refused unless the user has written this key, which decides the condition.


def needs(key: str) -> Condition:
    """Returns the condition that another key is set. Every command refuses a key that fails it."""
    return Condition(f"without {key}", lambda keys: keys[key], "Set that too.", in_any_command=True)


def only_with(key: str, value: Any = None, changes_results: bool = False) -> Condition:
    """Returns the condition that another key has this value, or any value. Training warns of a key that fails it.

    With `changes_results`, a user who has forgotten that key would train another model, so a new run is refused.
    """
    if value is None:
        return Condition(f"without {key}", lambda keys: keys[key])
    switch = key if changes_results else ""
    return Condition(f"without {key}={str(value).lower()}", lambda keys: keys[key] == value, switch=switch)


def report_idle_keys(
    sections: Iterable[Section], verdicts: Mapping[Condition, object], chosen: Collection[str] = ()
) -> None:
    """Warns of, or refuses, each changed key that has no effect. The first condition that fails gives the reason.

    `verdicts` says of some conditions whether they hold. `chosen` has the keys that the user wrote for a new run.
    """
    idle: dict[str, Condition] = {}
    for key, condition in _conditions_of_changed_keys(sections):
        if not verdicts.get(condition, True):
            idle.setdefault(key, condition)

    for condition in dict.fromkeys(idle.values()):
        keys = [key for key in idle if idle[key] == condition]
        verb = "has" if len(keys) == 1 else "have"
        message = f"{', '.join(keys)} {verb} no effect {condition.reason}."
        if condition.fix:
            raise Refusal(f"{message} {condition.fix}")
        if condition.switch and condition.switch not in chosen and any(key in chosen for key in keys):
            raise Refusal(f"{message} Add that, or leave it out.")
        console.warn_once(message)


def verdicts_of_keys(
    sections: Iterable[Section], keys: Mapping[str, Any], in_training: bool
) -> dict[Condition, object]:
    """Returns the verdict on each condition that the keys decide by themselves."""
    return {
        condition: condition.test(keys)
        for _, condition in _conditions_of_changed_keys(sections)
        if condition.test and (in_training or condition.in_any_command)
    }


def _conditions_of_changed_keys(sections: Iterable[Section]) -> Iterator[tuple[str, Condition]]:
    for section in sections:
        for key in section.changed():
            marks = type(section).model_fields[key].metadata
            exempt = [excluded for mark in marks if isinstance(mark, Without) for excluded in mark.marks]
            for mark in (*section.conditions, *marks):
                if isinstance(mark, Condition) and mark not in exempt:
                    yield key, mark
