"""What passes between environments, policies and inference methods in one round."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Find a name when it is asked for, so that the rows can be had without loading JAX."""
        if name in __all__:
            for module in ("rows", "problems", "offers"):
                defined = vars(importlib.import_module(f"{__name__}.{module}"))
                if name in defined:
                    return defined[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
