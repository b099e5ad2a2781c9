"""Plays policies in an environment, compiled over time and runs."""
