"""The base of all sections, and the classes that a key can be in."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from MaxText.errors import Refusal
from MaxText.pyconfig.files import defaults


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Int = Annotated[int, BeforeValidator(_not_a_bool)]
Float = Annotated[float, BeforeValidator(_not_a_bool), Field(allow_inf_nan=False)]
Positive = Annotated[Int, Field(gt=0)]
Count = Annotated[Int, Field(ge=0)]
CountOrUnset = Annotated[Int, Field(ge=-1)]
PositiveFloat = Annotated[Float, Field(gt=0)]
NonNegative = Annotated[Float, Field(ge=0)]
Share = Annotated[Float, Field(ge=0, le=1)]
Rate = Annotated[Float, Field(ge=0, lt=1)]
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

    hints: ClassVar[dict[str, str]] = {}
    refused: ClassVar[dict[str, str]] = {}
    secrets: ClassVar[tuple[str, ...]] = ()

    def check(self) -> None:
        """Raises `Refusal` if keys of this section contradict each other."""

    def need(self, switch: str, *keys: str) -> None:
        """Refuses keys that were changed while the one that they depend on is off."""
        for key in keys:
            if not getattr(self, switch) and getattr(self, key) != defaults()[key]:
                raise Refusal(f"{key}={getattr(self, key)} has no effect without {switch}. Set that too.")
