"""Finds the modes of a small posterior, so that chains can jump between them."""
