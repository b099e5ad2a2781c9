"""A monitor as plain values and arrays, under keys that are part of a saved agent's format."""

from typing import Any

import jax
import numpy as np

from ppl_bandits.checking.monitor import Monitor
from ppl_bandits.checking.seen import Seen, at_positions, joined_rows
from ppl_bandits.checking.tallies import Tally
from ppl_bandits.rounds import Batch

_NUMBERS = ("arrived", "scored", "occasions", "totals", "period")
_TALLY = ("whole", "by_arm", "by_column", "by_time", "ranks", "recent")
_BY_POSITION = ("by_position", "shown", "matched")  # only where some row has had a position


def content_of(monitor: Monitor) -> dict[str, object]:
    """Return all that a live monitor knows."""
    monitor.gather()
    content = {name: getattr(monitor, name) for name in _NUMBERS} | {
        "waiting": [],
        "columns": monitor.columns,
        "edges": monitor.edges,
        "tallies": [(name, _tally_out(tally)) for name, tally in monitor.tallies.items()],
    }
    if monitor.waiting:
        seen = joined_rows(monitor.waiting)
        content["waiting"] = jax.tree.leaves(at_positions(seen, None))
        if seen.rows.position is not None:
            content["positions"] = seen.rows.position
    return content


def _tally_out(tally: Tally) -> dict[str, object]:
    keys = _TALLY + _BY_POSITION if len(tally.by_position) else _TALLY
    return dict(zip(keys, tally, strict=False))


def _tally_in(saved: dict[str, Any]) -> Tally:
    return Tally(*(saved[key] for key in _TALLY + _BY_POSITION if key in saved))


def restored(saved: dict[str, Any], seed: int, example: Batch) -> Monitor:
    """Undo `content_of`, for an agent whose rows are like `example`."""
    monitor = Monitor(seed, live=True, **{name: saved[name] for name in _NUMBERS})
    monitor.columns = [tuple(x) for x in saved["columns"]]
    monitor.edges = saved["edges"]
    monitor.tallies = {name: _tally_in(tally) for name, tally in saved["tallies"]}
    if saved["waiting"]:
        form = jax.tree.structure(Seen.of_batch(at_positions(example, None), np.zeros(1), 0.0))
        seen = jax.tree.unflatten(form, saved["waiting"])
        monitor.waiting = (at_positions(seen, saved.get("positions")),)
        monitor.held = len(saved["waiting"][0])
    return monitor
