"""Chooses how a job is laid out on its hardware."""
