"""The types of the keys, grouped by owner. Defaults and explanations are in configs/base.yml."""
