"""Looks after the experiments in a database without their models. Nothing here loads JAX."""
