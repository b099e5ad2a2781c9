"""Exact posteriors, for the models that are proved to have one."""
