"""Models that are made from models."""
