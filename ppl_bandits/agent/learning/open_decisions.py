"""Learns, for the time being, from the decisions whose windows are still open.

Suppose that a decision has the chance p of a reward other than the default, and that the share F
of such rewards have come by its age. Its likelihood is p F if one has come, and 1 - p F if not. Let
λ be (1 - p) / (1 - p F). A reward that has come counts λ times, and takes λ (1 - F) defaults away.
A decision without one counts as λ F defaults. That gives both the score of the true likelihood and
its information. Since p is not known, it is estimated and the weights are refined.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from ppl_bandits.agent.state.compiled.form import COUNTERS
from ppl_bandits.agent.state.compiled.updating import chance_of_rewards
from ppl_bandits.agent.state.delays import arrived_share
from ppl_bandits.agent.state.packed_rows import PackedBatch, Words, as_words, split_rows
from ppl_bandits.agent.state.settings import Settings
from ppl_bandits.agent.state.snapshot import Progress, Provisional, Snapshot
from ppl_bandits.agent.state.valid_rewards import default_reward
from ppl_bandits.agent.store import pages
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.evidence.plays import distinct_pairs
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds.padding import padded_size
from ppl_bandits.types import Booleans, Floats, Integers

_CHANGE = 0.05  # of the open decisions, which have to be new or answered before a refresh
_AGEING = 0.01  # or else this share of the window has to have passed
_ROUNDS = 8  # the most refinements
_SETTLED = 0.01  # the change in the weights that ends them
_AT_ONCE = 4**7  # rows whose chances one call finds. In one for all, most rows could be padding


class OpenRows(NamedTuple):
    """The rows of the decisions that a snapshot has not learnt, in order. Some may have closed."""

    words: Words
    reward: Floats
    step: Integers
    position: Integers
    time: Floats
    closed: Booleans

    def packed(self) -> PackedBatch:
        """Return them as a batch in which each counts once."""
        weight = np.ones(len(self.step))
        columns = self.words, self.reward, weight, self.step, self.position
        return PackedBatch._make(column.tobytes() for column in columns)


def is_stale(snapshot: Snapshot, now: Progress, settings: Settings, at_all: bool) -> bool:
    """Tell whether the open decisions have changed enough to be worth learning again."""
    assert settings.window is not None
    if (known := snapshot.provisional) is None:
        return bool(now.pending)
    before = known.progress
    events = now.decisions - before.decisions + now.answers - before.answers
    passed = abs(now.time - before.time) / settings.window
    if at_all:
        return events > 0 or passed > 0
    return events > _CHANGE * before.pending or passed > _AGEING


def rows_ahead_of(snapshot: Snapshot, store: DecisionStore) -> OpenRows | None:
    """Return the rows that count and that a snapshot has not learnt, if there are any."""
    parts: list[pages.Counted] = []
    store.read_ahead_of(snapshot, lambda x: parts.extend(map(pages.Counted.of, pages.alike(x))))
    parts = [part for part in parts if len(part.owner)]
    if not parts:
        return None
    layout = snapshot.bound.layout
    default = default_reward(snapshot.bound, store.settings)
    each = (
        OpenRows(
            words=part.rows(layout),
            reward=part.rewards(layout, default),
            step=part.order[:, -1],
            position=part.position,
            time=part.time,
            closed=part.closed,
        )
        for part in parts
    )
    return pages.gathered(each, pages.places_by_step(parts))


def rows_needed(rows: OpenRows | None) -> int:
    """Return the size of the batch that these are learnt in: a power of 4, so that few compile."""
    return 0 if rows is None else padded_size(len(rows.step), growth=4)


def of_open(
    snapshot: Snapshot, rows: OpenRows | None, now: Progress, settings: Settings
) -> Provisional | None:
    """Return the state of a snapshot, which has room for them, after these rows too."""
    if rows is None:
        return None
    assert settings.delay is not None
    program = snapshot.bound
    default = default_reward(snapshot.bound, settings)
    made = rows.time
    together = program.layout.slate_size or 1
    batch = _padded(rows, together)
    real = slice(len(made))
    nothing = np.frombuffer(default)
    rewards = np.frombuffer(batch.rewards).reshape(batch.size, -1).copy()
    rewards[list(program.input_errors(batch))] = nothing  # these wait for their other parts
    batch = batch._replace(rewards=rewards.tobytes())
    came = (rewards != nothing).any(-1)[real]
    share = np.where(rows.closed, 1.0, arrived_share(settings.delay, now.time - made))
    kept = settings.fading(now.time - made) * np.ones(len(made))
    arm = program.layout.slots(batch.rows)[real]
    chance = _by_arm(arm, came, share)
    distinct, place = _distinct(rows, together)
    for _ in range(_ROUNDS):
        weight = _weights(arm, came, share, chance)
        ahead = _learnt(snapshot, batch.weighted(weight * kept), now, settings)
        of_model = _of_model(ahead, distinct, default, settings)
        if of_model is None:
            break
        chance = of_model[place]
        if np.abs(_weights(arm, came, share, chance) - weight).sum() <= _SETTLED * weight.sum():
            break
    return Provisional(ahead.leaves, ahead.problems, now)


def _padded(rows: OpenRows, together: int) -> PackedBatch:
    return rows.packed().padded(padded_size(len(rows.step) // together, growth=4), together)


def _distinct(rows: OpenRows, together: int) -> tuple[list[PackedBatch], Integers]:
    """Return batches of the rows that the model can tell apart, and each row's place among them.

    It takes them so many `together`. Finding all the rows' chances would take most of the time,
    and without a context very few of them differ.
    """
    inputs = rows.words.copy()
    inputs[:, 1] = rows.position  # in place of the propensity, which the model does not read
    keys = split_rows(inputs.reshape(len(inputs) // together, -1))
    kinds = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    kind = np.fromiter(map(kinds.__getitem__, keys), np.int64, len(keys))
    _, first = np.unique(kind, return_index=True)
    members = np.arange(together)
    batches = []
    for start in range(0, len(first), _AT_ONCE):  # only the last is padded
        index = together * first[start : start + _AT_ONCE, None] + members
        batches.append(_padded(take(rows, index.ravel()), together))
    return batches, (together * kind[:, None] + members).ravel()


def _weights(arm: Integers, came: Booleans, share: Floats, chance: Floats) -> Floats:
    chance = np.nan_to_num(chance).clip(1e-9, 1 - 1e-9)
    counted = (1 - chance) / (1 - chance * share)
    defaults = counted * share * ~came
    # No row can have a negative weight. So rows of the same arm and a like chance give up those
    # defaults, each in proportion to what it would be expected to.
    band = np.round(logit(chance)).astype(np.int64)
    _, alike = distinct_pairs(arm, band - band.min())
    expected = defaults * chance * (1 - share) / (1 - chance * share)
    taken = np.bincount(alike, counted * (1 - share) * came)
    ratio = taken / np.maximum(np.bincount(alike, expected), 1e-100)
    return np.where(came, counted, np.maximum(defaults - expected * ratio[alike], 0))


def _by_arm(arm: Integers, came: Booleans, share: Floats) -> Floats:
    """Estimate each row's chance of a reward from its arm's rows (Vernade, Cappé and Perchet)."""
    return np.asarray(np.bincount(arm, came) / (np.bincount(arm, share) + 1))[arm].clip(0, 0.95)


def _learnt(snapshot: Snapshot, batch: PackedBatch, now: Progress, settings: Settings) -> Snapshot:
    faded = snapshot.share_kept(now.time, settings)
    new = snapshot.updated(batch, settings.seed, now.decisions, faded=faded)
    assert new is not None
    return new.refitted(settings.seed)


def _of_model(
    ahead: Snapshot, batches: list[PackedBatch], default: bytes, settings: Settings
) -> Floats | None:
    """Return the model's chance of a reward for each row, if the default has a probability."""
    program = ahead.bound
    if not program.checked:
        return None
    counters = COUNTERS.pack(settings.seed, 0, ahead.updates)  # so all batches get the same draws
    chances = []
    for batch in batches:
        words = as_words(counters, *batch._replace(rewards=default * batch.size))
        chance, is_mass = program.run(chance_of_rewards, ahead.leaves, words)
        if not is_mass:
            return None
        chances.append(np.asarray(chance))
    return np.asarray(1 - np.concatenate(chances))
