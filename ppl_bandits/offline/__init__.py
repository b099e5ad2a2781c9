"""Judges policies on logged decisions."""
