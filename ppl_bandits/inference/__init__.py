"""Data in, posterior draws out: one folder for each method."""
