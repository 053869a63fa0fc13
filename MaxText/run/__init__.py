"""Assembles the parts. The only code that sees every key."""
