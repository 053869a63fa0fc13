"""The order of the data. Saved positions depend on it, so its results must never change."""
