"""Compares arms like for like: on the occasions on which either could have been played."""
