"""Loads, merges and type-checks the flat keys. Imports no JAX."""

from MaxText.pyconfig.config import Config
from MaxText.pyconfig.layers import Request, load

__all__ = ["Config", "Request", "load"]
