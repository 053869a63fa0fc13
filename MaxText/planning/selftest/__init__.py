"""Checks the kernels and the mesh axes on the devices at hand, and times the candidates."""
