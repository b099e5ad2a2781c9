"""Samplers, solvers and other array code that knows nothing about bandits."""
