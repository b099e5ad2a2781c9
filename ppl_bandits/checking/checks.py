"""The checks that are run on each site."""

import enum
from typing import NamedTuple

from ppl_bandits.checking.scores import LEVEL, OUTLIERS, SKEW, SPREAD, TAILS, ZEROS


class By(enum.Enum):
    """What divides the rows into the groups that a check compares."""

    ARM = enum.auto()
    INPUT = enum.auto()
    POSITION = enum.auto()
    TIME = enum.auto()


class Check(NamedTuple):
    """A test of one score, in all rows together or between groups of them."""

    name: str
    score: int
    by: By | None
    share: float
    """Its share of the chance of accusing a right model."""


CHECKS = (
    Check("level", LEVEL, None, share=0.03),
    Check("spread", SPREAD, None, share=0.06),
    Check("skew", SKEW, None, share=0.03),
    Check("tails", TAILS, None, share=0.04),
    Check("outliers", OUTLIERS, None, share=0.03),
    Check("zeros", ZEROS, None, share=0.04),
    Check("level by arm", LEVEL, By.ARM, share=0.1),
    Check("spread by arm", SPREAD, By.ARM, share=0.03),
    Check("level by input", LEVEL, By.INPUT, share=0.1),
    Check("spread by input", SPREAD, By.INPUT, share=0.02),
    Check("level by position", LEVEL, By.POSITION, share=0.5),
    Check("spread by position", SPREAD, By.POSITION, share=0.02),
    Check("level over time", LEVEL, By.TIME, share=0.5),
    Check("spread over time", SPREAD, By.TIME, share=0.02),
)
