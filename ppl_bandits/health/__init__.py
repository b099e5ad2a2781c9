"""The one route from a method's diagnostics to a verdict."""
