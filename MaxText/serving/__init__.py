"""The OpenAI-compatible server of completions and chat."""
