"""A monitor as plain values and arrays, under keys that are part of a saved agent's format."""

from typing import Any

import jax
import numpy as np

from ppl_bandits.checking.monitor import Monitor
from ppl_bandits.checking.seen import Seen, joined
from ppl_bandits.checking.tallies import Tally
from ppl_bandits.rounds import Batch

_NUMBERS = ("arrived", "scored", "occasions", "totals", "period")
_TALLY = ("whole", "by_arm", "by_column", "by_time", "ranks", "recent")


def content_of(monitor: Monitor) -> dict[str, object]:
    """Return all that a live monitor knows."""
    monitor.gather()
    return {name: getattr(monitor, name) for name in _NUMBERS} | {
        "waiting": jax.tree.leaves(joined(monitor.waiting)) if monitor.waiting else [],
        "columns": monitor.columns,
        "edges": monitor.edges,
        "tallies": [(n, dict(zip(_TALLY, x, strict=True))) for n, x in monitor.tallies.items()],
    }


def restored(saved: dict[str, Any], seed: int, example: Batch) -> Monitor:
    """Undo `content_of`, for an agent whose rows are like `example`."""
    monitor = Monitor(seed, live=True, **{name: saved[name] for name in _NUMBERS})
    monitor.columns = [tuple(x) for x in saved["columns"]]
    monitor.edges = saved["edges"]
    monitor.tallies = {n: Tally(*(x[key] for key in _TALLY)) for n, x in saved["tallies"]}
    if saved["waiting"]:
        form = jax.tree.structure(Seen.of_batch(example, np.zeros(1), 0.0))
        monitor.waiting = (jax.tree.unflatten(form, saved["waiting"]),)
        monitor.held = len(saved["waiting"][0])
    return monitor
