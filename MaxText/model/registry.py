"""Finds the built-in mixers, families and optimizers, so that adding one means adding a file and editing no list."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any


@functools.cache
def collect(package: str, table: str) -> Mapping[str, Any]:
    """Imports every module of a package, and merges the dicts that they define under the name `table`."""
    merged: dict[str, Any] = {}
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        entries = getattr(importlib.import_module(f"{package}.{found.name}"), table, {})
        for name, entry in entries.items():
            if name in merged:
                raise ValueError(f"{package}.{found.name} registers {name} in {table}, which another module has done.")
            merged[name] = entry
    return merged
