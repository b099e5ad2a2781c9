"""The table of an agent's decisions and rewards over time."""

import jax
import numpy as np

from ppl_bandits.agent.reports.comparing import unanswered_plays
from ppl_bandits.agent.state.packed_rows import as_words
from ppl_bandits.agent.state.records import batch_of
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.agent.state.valid_rewards import default_reward
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.evidence.evidence import Sums
from ppl_bandits.evidence.moments import MOST_PARTS
from ppl_bandits.inputs.names import as_index
from ppl_bandits.system.lazy import pd


def history_of(store: DecisionStore) -> pd.DataFrame:
    """Return a row for each period and each arm that was played in it."""
    snapshot = store.snapshot
    names = ["mean_reward"] if snapshot.program is None else _reward_columns(snapshot)
    sums = Sums.empty(np.zeros(1 if snapshot.program is None else len(snapshot.bound.parts.binary)))
    dated = bool(store.clock.dated)
    if snapshot.program is not None:
        sums, given_dates = _with_unlearnt(store, snapshot, sums)
        dated |= given_dates

    timed = sums.timed
    untimed = sums.untimed
    any_timed = bool(len(timed.arm))
    start = np.concatenate([timed.start, np.where(any_timed, np.nan, untimed.start)])
    period = pd.Index(start)
    if any_timed and dated:
        period = pd.to_datetime(period, unit="s", utc=True).round("us")
    elif not (start % 1).any():
        period = period.astype(np.int64)
    slot = snapshot.setup.arms.first_slots
    keys = [period, slot[np.concatenate([timed.arm, untimed.arm])]]
    cells = (
        pd.DataFrame(np.concatenate([timed.sums, untimed.sums])).groupby(keys, dropna=False).sum()
    )

    decisions = cells[0]
    table = pd.DataFrame(
        {"decisions": decisions if (decisions % 1).any() else decisions.astype(int)}
    )
    table["share"] = decisions / decisions.groupby(level=0, dropna=False).transform("sum")
    for place, name in enumerate(names):
        table[name] = cells[2 + place] / cells[1]
    arms = as_index(snapshot.setup.arms.names).take(cells.index.get_level_values(1).to_numpy())
    labels = cells.index.get_level_values(0), arms
    return table.set_axis(pd.MultiIndex.from_arrays(labels, names=["period", "arm"]))


def _with_unlearnt(store: DecisionStore, snapshot: Snapshot, empty: Sums) -> tuple[Sums, bool]:
    """Return the sums with every decision in their timelines, and whether `learn` gave dates."""
    records = [record for record in store.ahead_of(snapshot) if record.counted()]
    evidence = snapshot.totalled().totals.evidence
    assert evidence is not None
    sums = evidence.folded(snapshot.setting).sums or empty
    program = snapshot.bound
    default = default_reward(program, store.settings)
    for closed in (True, False):
        if some := [record for record in records if record.closed == closed]:
            plays = unanswered_plays(snapshot, some)
            if closed:
                packed = batch_of(some, program.layout, default)
                batch, _ = program.layout.unpacked(as_words(*packed))
                plays = plays._replace(reward=program.parts.flat(batch.reward))
            place = plays.step - 1 + evidence.given
            sums = sums.with_history(plays, place, len(snapshot.setup.arms.names))
    return sums, bool(evidence.dated)


def _reward_columns(snapshot: Snapshot) -> list[str]:
    """Name the mean of each number of the reward."""
    names = []
    for path, array in jax.tree.leaves_with_path(snapshot.bound.example.reward):
        name = f"mean_{path[0].key if path else 'reward'}"
        names += [name] if array.ndim == 1 else [f"{name}_{n}" for n in range(array.size)]
    return names[:MOST_PARTS]
