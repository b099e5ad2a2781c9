"""Decides small batches in two shapes, so that a server's ever-changing batches compile nothing."""

from collections.abc import Callable, Iterator

import numpy as np

from ppl_bandits.agent.serving.drawing import Drawn, in_order
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.types import Integers

LARGEST = 128
"""The most requests that are decided so. A larger batch is worth code of its own."""
TOGETHER = 64
"""How many equal requests one call decides. Any other call decides one."""
_FEWEST_TOGETHER = 4

Draw = Callable[[Request, int], Drawn]
"""Decides requests that come after so many others, which are not in the store yet."""


def steadily(draw: Draw, request: Request, ahead: int) -> Drawn:
    """Do as `draw`, by calling it for one request or for `TOGETHER` equal ones at a time."""
    parts = []
    for places in _runs(request):
        one = request.taken(places[:1])
        if len(places) == 1:
            drawn = draw(one, ahead)
        else:
            drawn = draw(one._replace(size=TOGETHER), ahead).first(len(places))
        parts.append((places, drawn))
        ahead += len(places)
    return in_order(parts)


def _runs(request: Request) -> Iterator[Integers]:
    """Yield the places of equal requests that are worth deciding together, and of each other."""
    kind = request.kinds()
    order = kind.argsort(kind="stable")
    start = 0
    for stop in np.bincount(kind).cumsum().tolist():
        while start < stop:
            left = stop - start
            count = min(left, TOGETHER) if left >= _FEWEST_TOGETHER else 1
            yield order[start : start + count]
            start += count
