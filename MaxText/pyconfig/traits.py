"""Facts about a key that code outside its section asks for, such as whether a resume may change it.

A section gives all its keys the traits in its `traits`. A field adds one with `Annotated[int, Trait.COMPILED]`, and
opts out with `Annotated[int, Without(Trait.COMPILED)]`. `pyconfig.keys_with(trait)` lists the keys that have one.
"""

import enum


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
