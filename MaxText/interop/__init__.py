"""Reads and writes weights in the formats of other programs: Hugging Face's, and MaxText's Orbax checkpoints."""
