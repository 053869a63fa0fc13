"""Token mixers: the part of a block in which tokens see earlier ones.

Each module here defines a `MixerSpec`, and a dict `MIXERS` with the function that builds it, by its name.
"""

import functools
from collections.abc import Callable

from MaxText.model import registry
from MaxText.model.mixers import plugged_in
from MaxText.model.pattern import Layer
from MaxText.model.spec import MixerSpec
from MaxText.pyconfig import Config

MixerTable = dict[str, Callable[[Layer], MixerSpec]]


def mixers(config: Config) -> MixerTable:
    """Returns the function that builds each mixer that `token_mixers` can name: the built-in ones and plug-ins'."""
    table = dict(registry.collect(__name__, "MIXERS"))
    for name in config.extensions.mixers:
        table[name] = functools.partial(plugged_in.build, name, config)
    return table
