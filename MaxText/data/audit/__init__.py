"""Finds duplicates, repetitive documents and evaluation text in a corpus."""
