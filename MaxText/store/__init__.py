"""What a run keeps in its folder: its checkpoints, its keys and its records."""
