"""Work in threads leaves the user's warnings switched on."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from arviz_stats.base import array_stats

from ppl_bandits.health import checks as health
from ppl_bandits.system.threads import thread_pool


def hushed():
    with warnings.catch_warnings(action="ignore"):
        time.sleep(0.1)  # so that the other thread, if it can, enters now and leaves last


def overlap(pool, work):
    with pool(2) as threads:
        list(threads.map(lambda wait: (time.sleep(wait), work()), [0, 0.05]))


def test_our_threads_put_the_filters_back():
    before = list(warnings.filters)
    overlap(thread_pool, hushed)
    assert warnings.filters == before


def test_checks_in_a_users_threads_take_turns(monkeypatch):
    monkeypatch.setattr(array_stats, "ess", lambda *_, **__: hushed() or 1.0)
    chains, before = np.random.default_rng(0).normal(size=(2, 100, 1)), list(warnings.filters)
    overlap(ThreadPoolExecutor, lambda: health._chain_statistics(chains, {"diverging": chains > 9}))
    assert warnings.filters == before
