"""The seeds of a posterior's draws, where the user gives none."""

import dataclasses
import threading

import jax
import numpy as np

from ppl_bandits.rounds import Batch

_LOCK = threading.Lock()  # for all streams, since one that held its own could not be pickled


@dataclasses.dataclass
class Stream:
    """Counts the seeds that have been given out, so that none comes twice."""

    used: int = 0

    def next_seed(self, source: tuple[int, ...]) -> int:
        """Return a new seed. Streams from different sources are independent."""
        with _LOCK:
            self.used += 1
            sequence = np.random.SeedSequence(source, spawn_key=(self.used,))
        return int(sequence.generate_state(1, np.uint64)[0])


def mark_of(batch: Batch | None) -> tuple[int, ...]:
    """Return numbers that tell data sets apart, whatever the order and grouping of their rows.

    A loop that fits anew in each round, always with the default seed, must not always draw at the
    same quantile.
    """
    if batch is None:
        return ()
    weight = np.asarray(batch.weight)
    columns = jax.tree.leaves((batch.rows.arm, batch.reward))
    with np.errstate(over="ignore", invalid="ignore"):
        sums = [weight.sum(), *((np.asarray(x).T * weight).sum() for x in columns)]
        rounded = np.array(sums, np.float32)  # which hides the order of summing
    return tuple(rounded.view(np.uint32).tolist())
