"""Metrics, the event log, profiles and the HTML report: what a run shows of itself."""
