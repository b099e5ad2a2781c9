"""What passes between environments, policies and inference methods in one round."""

from ppl_bandits.rounds.offers import Candidates, Choice, Offer
from ppl_bandits.rounds.problems import (
    BLIND,
    CheckFlags,
    InferenceWarning,
    Problem,
    Problems,
    has_failed,
    joined,
    occurred,
)
from ppl_bandits.rounds.rows import Batch, LevelCounts, Rows, Score

__all__ = [
    "BLIND",
    "Batch",
    "Candidates",
    "CheckFlags",
    "Choice",
    "InferenceWarning",
    "LevelCounts",
    "Offer",
    "Problem",
    "Problems",
    "Rows",
    "Score",
    "has_failed",
    "joined",
    "occurred",
]
