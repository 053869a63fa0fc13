"""Wires the packages into a training run."""
