"""Measures a model without changing it."""
