"""Opens a trained model, to run it or to export it."""
