"""Conversations as text and as ids, by a model's chat template."""
