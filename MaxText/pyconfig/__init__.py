"""Loads, merges and type-checks the flat keys. This package imports no JAX."""

from MaxText.pyconfig.config import Config, keys_with
from MaxText.pyconfig.layers import load, requested_plugins
from MaxText.pyconfig.plugin_keys import register_key
from MaxText.pyconfig.request import Request
from MaxText.pyconfig.section import Trait

__all__ = ["Config", "Request", "Trait", "keys_with", "load", "register_key", "requested_plugins"]
