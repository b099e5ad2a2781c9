"""What an agent's choices return."""

from typing import Any, NamedTuple

from ppl_bandits.numerics.types import Floats


class Decision(NamedTuple):
    """One arm, and the probability with which it was chosen (None with propensities off)."""

    id: Any
    arm: Any
    propensity: float | None


class Slate(NamedTuple):
    """Several arms, best first, and the probability of each being in its position."""

    id: Any
    arms: list[Any]
    propensities: list[float] | None


class Point(NamedTuple):
    """An arm, and the point of a convex set to play it with."""

    id: Any
    arm: Any
    features: Floats
