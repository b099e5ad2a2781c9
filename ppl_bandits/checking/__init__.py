"""Checks whether a model fits the rewards that it has learnt."""
