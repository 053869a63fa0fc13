"""Conversations and preference pairs."""
