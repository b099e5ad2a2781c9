"""The report of an experiment: one HTML page for a reader who writes no code."""
