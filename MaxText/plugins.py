"""Imports plug-ins, and collects what they and the arguments of `api.train` add to a command."""

import contextlib
import dataclasses
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import optax

from MaxText import pyconfig
from MaxText.errors import Refusal
from MaxText.model.mixers.plugged_in import Mixer
from MaxText.pyconfig import Request, plugin_keys
from MaxText.pyconfig.extensions import Extensions, Keys, name_of
from MaxText.training.callbacks import UserCallback
from MaxText.training.user_objective import LossFunction, Objective


class Plugin:
    """What a plug-in's `register(plugin)` function is given.

    Most methods take a function that makes the thing. It is called once the keys are final, with all of them.
    """

    def __init__(self, name: str, extensions: Extensions) -> None:
        self._origin = f"the plug-in {name}"
        self._extensions = extensions

    def add_key(self, name: str, default: Any, help: str) -> None:
        """Adds a key, whose type is that of its default. It is saved with the run, and guarded on a resume."""
        pyconfig.register_key(name, default, help)

    def add_format(
        self, name: str, read: Callable[[str], Iterable[Any]], suffixes: Sequence[str] = (), version: int = 1
    ) -> None:
        """Adds a file format, which `grain_file_type=NAME` or one of the suffixes selects.

        `read(path)` yields a file's documents, always in the same order: texts, id sequences or mappings of columns.
        Raise `version` when it comes to yield other documents, so that token caches are built anew.
        """
        from MaxText.data.formats.table import register_format

        register_format(name, read, suffixes=suffixes, version=version)

    def add_mixer(self, name: str, make: Callable[[Keys, int], Mixer]) -> None:
        """Adds a token mixer, which `token_mixers` can then name. `make(keys, embed)` also gets the model's width."""
        if name == "attention" or name in self._extensions.mixers:
            raise Refusal(f"There is a mixer named {name} already, so {self._origin} cannot add one. Rename it.")
        self._extensions.mixers[name] = make

    def add_callback(self, make: Callable[[Keys], UserCallback]) -> None:
        """Adds the function that `make(keys)` returns to those that are called after each step."""
        self._extensions.callbacks.append(make)

    def set_optimizer(self, make: Callable[[Keys, optax.Schedule], optax.GradientTransformation]) -> None:
        """Trains with `make(keys, schedule)`. `schedule` is the learning rate that the keys describe."""
        self._extensions.replace("optimizer", self._origin, make)

    def set_objective(self, make: Callable[[Keys], LossFunction | Objective]) -> None:
        """Minimises the loss that `make(keys)` returns."""
        self._extensions.replace("objective", self._origin, make)

    def set_dataset(self, make: Callable[[Keys], Any]) -> None:
        """Trains on `make(keys)`: a Grain `MapDataset`, or any sequence, of texts or id sequences."""
        self._extensions.replace("dataset", self._origin, make)


@contextlib.contextmanager
def loaded(request: Request) -> Iterator[Request]:
    """Yields the request with its plug-ins' `Extensions`. Their keys exist until the block ends."""
    extensions = request.extensions.copy()
    keys_before = dict(plugin_keys.REGISTERED)
    try:
        for source in dict.fromkeys(pyconfig.requested_plugins(request)):
            _register(source, extensions)
        yield dataclasses.replace(request, extensions=extensions)
    finally:
        plugin_keys.REGISTERED.clear()
        plugin_keys.REGISTERED.update(keys_before)


def _register(source: str, extensions: Extensions) -> None:
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise Refusal(f"plugins names {source}, but there is no such file. Check the path.")
    with _blaming(source):
        module = _run_file(Path(source).expanduser()) if source.endswith(".py") else importlib.import_module(source)
    register = getattr(module, "register", None)
    if not callable(register):
        raise Refusal(f"The plug-in {source} has no function register(plugin). Add one that says what it brings.")
    with _blaming(source):
        register(Plugin(name_of(source), extensions))


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"maxloom_plugin_{path.stem}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # Dataclasses and pickle look a class's module up there.
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _blaming(source: str) -> Iterator[None]:
    """Turns an error in a plug-in into a refusal that says where it arose."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if frame.filename.startswith("<") else f" ({frame.filename}, line {frame.lineno})"
        raise Refusal(
            f"The plug-in {source} cannot be loaded: {type(error).__name__}: {error}{place}.\n"
            "Each entry of plugins is a .py file, or a module that Python can import."
        ) from error
