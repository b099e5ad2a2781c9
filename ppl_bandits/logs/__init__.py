"""Logged decisions, and reading them from the files that people keep."""
