"""A request becomes decisions."""
