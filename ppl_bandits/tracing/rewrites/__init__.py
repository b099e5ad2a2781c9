"""Puts quicker or safer code in the place of what JAX would trace."""
