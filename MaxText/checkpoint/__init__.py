"""Saves and restores plain trees with Orbax."""
