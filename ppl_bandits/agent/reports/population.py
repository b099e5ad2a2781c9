"""A sample of the contexts that an agent has learnt from, to average its reports over."""

import jax
import numpy as np

from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.inputs.columns import decode

_COUNT = 1000


def contexts_of(store: DecisionStore) -> object:
    """Return contexts as a caller gives them, each about as often as it has come."""
    snapshot = store.snapshot
    if snapshot.program is None or (first := snapshot.program.example.rows.context) is None:
        return None
    evidence = snapshot.totalled().totals.evidence
    sums = evidence and evidence.folded(snapshot.setting).sums
    if sums and (sample := sums.sample):
        # The sample favours some rows, so each is drawn by the occasions that it stands for.
        ends = np.cumsum(sample.plays.weight / sample.chance)
        index = ends.searchsorted((np.arange(_COUNT) + 0.5) / _COUNT * ends[-1])
        columns, structure = jax.tree.flatten(first)  # which come first among a sample's inputs
        pairs = zip(sample.inputs, columns, strict=False)
        contexts = jax.tree.unflatten(structure, [x[index].astype(y.dtype) for x, y in pairs])
    else:
        contexts = jax.tree.map(lambda x: x.repeat(_COUNT, 0), first)
    return decode("context", contexts, store.vocabulary.with_closed(snapshot.setup))
