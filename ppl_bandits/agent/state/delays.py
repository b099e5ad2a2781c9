"""Reads how long rewards take to come, and tells what share has come by a given age."""

import numpy as np
import numpyro.distributions as dist

from ppl_bandits.inputs import spans
from ppl_bandits.inputs.containers import is_list_like, listed, unwrapped
from ppl_bandits.numerics import random
from ppl_bandits.types import Floats

_KEPT = 1000  # quantiles of the delays
_DRAWN = 100_000
_OTHER_UNIT = 1000  # plain numbers that are all so many times shorter than a span are not seconds
_MAY_BE_MINUTES = 50


def read_delays(delay: object, window: object) -> tuple[list[float], bool | None]:
    """Return quantiles of the delays that fall inside the window, in order.

    Whether they have a unit comes second. It is None if they plainly share the window's.
    """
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
    length = spans.span("window", window)
    delays = np.array([spans.span("Each delay", x, zero=True) for x in given])
    plain = all(map(spans.is_plain, given))
    inside = np.sort(delays[delays <= length])
    if not inside.size:
        raise ValueError(
            f"None of the {len(delays):,} delays is within the window of {window!r}. Give both "
            "in the same unit, or lengthen the window."
        )
    if spans.is_plain(window) and not plain and 2 * len(inside) < len(delays):
        raise ValueError(
            f"The delays are spans, beside which the window {window!r} would count as seconds and "
            "leave most of them out. Give the window its unit, as in '7D'."
        )
    if plain and not spans.is_plain(window) and 0 < _OTHER_UNIT * inside[-1] < length:
        raise ValueError(
            f"The delays are plain numbers up to {inside[-1]:g}, which would count as seconds "
            f"beside the window {window!r}. Give them, or their distribution, in seconds, or pass "
            "spans, as from pd.to_timedelta(delays, unit='D')."
        )
    count = min(len(inside), _KEPT)
    middles = ((np.arange(count) + 0.5) * len(inside) / count).astype(int)
    kept: list[float] = inside[middles].tolist()
    if not plain:
        return kept, True
    return kept, False if 0 < _MAY_BE_MINUTES * inside[-1] < length else None


def arrived_share(delays: list[float], age: Floats) -> Floats:
    """Return the share of rewards that come within each age."""
    return np.searchsorted(delays, age, "right") / len(delays)
