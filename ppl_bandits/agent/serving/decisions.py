"""What an agent's choices return."""

from typing import NamedTuple

from ppl_bandits.types import Floats, Name


class Decision(NamedTuple):
    """One arm that an agent chose.

    Attributes
    ----------
    id
        What to pass to `observe` with the reward.
    arm
        The name of the arm.
    propensity
        The probability with which it was chosen, or None with propensities off.
    """

    id: Name
    arm: Name
    propensity: float | None


class Slate(NamedTuple):
    """Several arms that an agent chose together.

    Attributes
    ----------
    id
        What to pass to `observe` with the rewards.
    arms
        The names of the arms, best first.
    propensities
        The probability of each arm being in its position, or None with propensities off.
    """

    id: Name
    arms: list[Name]
    propensities: list[float] | None


class Point(NamedTuple):
    """An arm, and the point of a convex set to play it with.

    Attributes
    ----------
    id
        What to pass to `observe` with the reward.
    arm
        The name of the arm.
    features
        The point that was chosen.
    """

    id: Name
    arm: Name
    features: Floats
