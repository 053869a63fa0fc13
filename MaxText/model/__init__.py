"""The decoder: one block design, from which every family is specified."""
