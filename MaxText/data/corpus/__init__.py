"""A corpus: its files, its holdout, its tokens and their cache."""
