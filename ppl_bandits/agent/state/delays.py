"""Reads how long rewards take to come, and tells what share has come by a given age."""

import numbers

import numpy as np
import numpyro.distributions as dist

from ppl_bandits.inputs import times
from ppl_bandits.inputs.containers import is_list_like, listed, unwrapped
from ppl_bandits.numerics import random
from ppl_bandits.types import Floats

_KEPT = 1000  # quantiles of the delays
_DRAWN = 100_000
_OTHER_UNIT = 1000  # plain numbers that are all so many times shorter than a span are not seconds


def read_delays(delay: object, window: object) -> list[float] | None:
    """Return quantiles of the delays that fall inside the window, in order."""
    if delay is None:
        return None
    if window is None:
        raise ValueError("delay needs a window, after which no more reward is awaited. Set one.")
    if isinstance(delay, dist.Distribution) and not delay.shape():
        delay = np.asarray(delay.sample(random.key_from_seed(0), (_DRAWN,)), float)
    delay = unwrapped("delay", delay)
    if not is_list_like(delay):
        raise ValueError(
            "delay must list how long past rewards took to come, such as "
            f"paid_at - shown_at for past purchases, but got {delay!r}."
        )
    given = listed("delay", delay, None)
    length = times.span("window", window)
    delays = np.array([times.span("Each delay", x, zero=True) for x in given])
    plain = all(isinstance(x, numbers.Real) and not isinstance(x, np.timedelta64) for x in given)
    inside = np.sort(delays[delays <= length])
    if not inside.size:
        raise ValueError(
            f"None of the {len(delays):,} delays is within the window of {window!r}. Give both "
            "in the same unit, or lengthen the window."
        )
    if plain and not isinstance(window, numbers.Real) and 0 < _OTHER_UNIT * inside[-1] < length:
        raise ValueError(
            f"The delays are plain numbers up to {inside[-1]:g}, which would count as seconds "
            f"beside the window {window!r}. Give them, or their distribution, in seconds, or pass "
            "spans, as from pd.to_timedelta(delays, unit='D')."
        )
    count = min(len(inside), _KEPT)
    middles = ((np.arange(count) + 0.5) * len(inside) / count).astype(int)
    kept: list[float] = inside[middles].tolist()
    return kept


def arrived_share(delays: list[float], age: Floats) -> Floats:
    """Return the share of rewards that come within each age."""
    return np.searchsorted(delays, age, "right") / len(delays)
