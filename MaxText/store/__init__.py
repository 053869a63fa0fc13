"""What is stored: a run's folder, its checkpoints and records, and the models that a path can name."""
