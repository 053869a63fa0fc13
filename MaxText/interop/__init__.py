"""Translates configs, weights and adapters to and from Hugging Face's formats."""
