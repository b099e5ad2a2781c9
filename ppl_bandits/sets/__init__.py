"""Decisions that are not one of a few arms: a point of a convex set, or a set of arms."""

import ppl_bandits.system.frameworks  # noqa: F401
from ppl_bandits.sets.convex import Ball, Box, Ellipsoid
from ppl_bandits.sets.polytope import Polytope
from ppl_bandits.sets.slates import Coverage

__all__ = ["Ball", "Box", "Coverage", "Ellipsoid", "Polytope"]
