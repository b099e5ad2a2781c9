"""Fits a model to a data set, and explains what is proved about it."""
