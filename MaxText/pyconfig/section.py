"""The base class of all sections, and the types and traits that their keys share.

A trait is a fact about a key that code outside its section asks for, such as whether a resume may change it. A section
gives all its keys those in its `traits`. A field adds one with `Annotated[int, Trait.COMPILED]`, and opts out with
`Annotated[int, Without(Trait.COMPILED)]`. `pyconfig.keys_with(trait)` lists the keys that have one.
"""

import enum
import functools
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from MaxText.pyconfig.files import defaults

_LARGEST_INT = 2**63 - 1
_LARGEST_FLOAT = 3.4e38  # What float32 holds.


class Trait(enum.Enum):
    """One fact that holds for some keys."""

    GUARDED = "A resume refuses a change to the key, unless allow_resume_changes lists it."
    DATA_ORDER = "The key decides which sequences there are, or their order. Such a key is guarded too."
    NAMES_DATA = "Setting the key says what to train on."
    COMPILED = "The key is built into the compiled train step, so a saved step is valid for one value only."
    INFERENCE_ONLY = "Training refuses the key."
    PER_CALL = "One call of `generate` may override the key."
    LAUNCH_ONLY = "`launch` uses the key itself, and does not pass it on to the job."


class Without:
    """Marks a field that lacks traits or conditions which the rest of its section has."""

    def __init__(self, *marks: object) -> None:
        self.marks = frozenset(marks)


# Marks a key of a guarded section that changes neither what the model computes nor what it is trained on.
FREE_ON_RESUME = Without(Trait.GUARDED, Trait.DATA_ORDER)


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _fits(value: Any) -> Any:
    limit = _LARGEST_INT if isinstance(value, int) else _LARGEST_FLOAT
    if abs(value) > limit:
        raise ValueError(f"should be at most {limit:.2g}")
    return value


Int = Annotated[int, BeforeValidator(_not_a_bool), AfterValidator(_fits)]
Float = Annotated[float, BeforeValidator(_not_a_bool), Field(allow_inf_nan=False), AfterValidator(_fits)]
Positive = Annotated[Int, Field(gt=0)]
Count = Annotated[Int, Field(ge=0)]
CountOrUnset = Annotated[Int, Field(ge=-1)]  # -1 stands for unset.
PositiveFloat = Annotated[Float, Field(gt=0)]
NonNegative = Annotated[Float, Field(ge=0)]
Share = Annotated[Float, Field(ge=0, le=1)]  # A fraction of a whole.
Rate = Annotated[Float, Field(ge=0, lt=1)]  # A probability or a decay, for which 1 makes no sense.
Seed = Annotated[Count, Field(lt=2**32)]
AutoBool = bool | Literal["auto"]


def _positive_or_unset(value: Any) -> Any:
    if value in (0, "0"):
        raise ValueError("should be positive, or -1")
    return value


PositiveOrUnset = Annotated[CountOrUnset, BeforeValidator(_positive_or_unset)]


class Section(BaseModel):
    """A frozen group of keys. A key works unless it is listed in `hints` or `refused`, with the reason."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), defer_build=True)

    traits: ClassVar[set[Trait]] = set()  # What holds for each key here, unless its field says otherwise.
    conditions: ClassVar[tuple[object, ...]] = ()  # Each key here is in use only under these. See `usage.py`.
    hints: ClassVar[dict[str, str]] = {}  # Keys that have no effect. Changing one gets a note.
    refused: ClassVar[dict[str, str]] = {}  # Keys that must keep their defaults.
    secrets: ClassVar[tuple[str, ...]] = ()  # Keys that are never logged or saved.

    @classmethod
    def traits_of(cls, key: str) -> set[Trait]:
        """Returns the section's traits, as the key's own field adds to them or takes from them."""
        traits = set(cls.traits)
        for mark in cls.model_fields[key].metadata:
            if isinstance(mark, Trait):
                traits.add(mark)
            elif isinstance(mark, Without):
                traits = {trait for trait in traits if trait not in mark.marks}
        if Trait.DATA_ORDER in traits:
            traits.add(Trait.GUARDED)
        return traits

    def check(self) -> None:
        """Raises `Refusal` if keys of this section contradict each other."""

    def changed(self) -> list[str]:
        """Returns the keys that differ from their defaults."""
        usual = _with_defaults(type(self))
        return [key for key, value in self if value != getattr(usual, key)]


@functools.cache
def _with_defaults(kind: type[Section]) -> Section:
    return kind(**{key: defaults()[key] for key in kind.model_fields})
