"""Reads a NumPyro function: its log density, its expected reward and its structure."""
