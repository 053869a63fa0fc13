"""Writes trained weights out: as a Hugging Face folder, an adapter, a run of parameters alone, or an average."""
