"""Tuning records as `data_rules=1` reads them. Stored runs need these very tokens, so their faults must stay."""
