"""The OpenAI-compatible completion server."""
