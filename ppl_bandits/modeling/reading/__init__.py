"""Traces a user's NumPyro function into one graph."""
