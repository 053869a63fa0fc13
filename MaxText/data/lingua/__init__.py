"""Continues the data of a lingua run."""
