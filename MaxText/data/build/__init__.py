"""From the data keys to corpora, a tokenizer and loaders."""
