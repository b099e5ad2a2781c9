"""Tallies for decisions that have none: the decisions that were made around them."""

import itertools
import struct

import numpy as np

from ppl_bandits.agent.serving.candidates import pools_of
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.agent.state.packed_rows import WORD, as_words, split_rows
from ppl_bandits.evidence.plays import ENTRY, as_objects

_ALIKE = 16  # decisions in a tally
_MOST_POOLS = 1024
_ONCE = struct.pack("<f", 1.0)
_SLOT = ENTRY["arm"].itemsize


class Neighbours:
    """A process's latest decisions, for each set of eligible arms and each position of a slate."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, int], bytes] = {}

    def tallies(self, request: Request, rows: list[bytes], pick: int) -> list[bytes]:
        """Return the tallies of new decisions, given the words of their rows."""
        if request.usual and len(rows) == 1 and pick == 1:
            return [self._with(rows[0], (request.usual.pool, 0))]
        pools = [request.usual.pool] if request.usual else pools_of(request.candidates)
        if request.leader is not None:
            pools = [hash((pool, request.leader)) for pool in pools]
        if pick != 1:
            each = zip(rows, itertools.cycle(pools), strict=False)
            return [self._of_slate(slate, pool, pick) for slate, pool in each]
        if len(pools) > 1:
            return [self._with(row, (pool, 0)) for row, pool in zip(rows, pools, strict=True)]

        # In a batch, each run of decisions is the tally of them all.
        whole = len(rows) - len(rows) % _ALIKE
        tallies = []
        if whole:
            entries = np.ones(whole, ENTRY)
            entries["arm"] = as_words(*rows[:whole])[:: len(rows[0]) // WORD]
            runs = split_rows(entries.reshape(-1, _ALIKE))
            tallies = as_objects(runs).repeat(_ALIKE).tolist()
            self._latest[pools[0], 0] = runs[-1]
        return tallies + [self._with(row, (pools[0], 0)) for row in rows[whole:]]

    def _with(self, row: bytes, kind: tuple[int, int]) -> bytes:
        """Note the arm with which a row starts, and return the latest entries of its kind."""
        earlier = self._latest.get(kind)
        if earlier is None:
            earlier = b""
            if len(self._latest) >= _MOST_POOLS:
                self._latest.clear()
        latest = self._latest[kind] = earlier[(1 - _ALIKE) * WORD :] + row[:_SLOT] + _ONCE
        return latest

    def _of_slate(self, rows: bytes, pool: int, pick: int) -> bytes:
        """Do the same for each position, and fill the tallies up, since they have one length."""
        starts = [len(rows) // pick * position for position in range(pick)]
        each = (self._with(rows[at : at + WORD], (pool, pick << 32 | at)) for at in starts)
        return b"".join(tally.ljust(_ALIKE * WORD, b"\0") for tally in each)
