"""Converts between a slate model's rows, and those of records and logs: one for each arm played."""

import numpy as np

from ppl_bandits.rounds.rows import Batch, Rows
from ppl_bandits.system import trees
from ppl_bandits.types import HostArray, Integers


def first_members(rows: Rows) -> Rows:
    """Return the arm, context and features of each row, or of its slate's first member."""
    features = rows.features if rows.slate is None else trees.take(rows.features, (slice(None), 0))
    return Rows(rows.arm, rows.context, features)


def joined(batch: Batch, size: int) -> Batch:
    """Make one row of each `size` rows in turn, which share their context, reward and weight."""
    rows = batch.rows
    slate, features = trees.mapped(
        lambda x: x.reshape(len(x) // size, size, *x.shape[1:]), (rows.arm, rows.features)
    )
    first = trees.take(batch, slice(None, None, size))
    return first._replace(rows=Rows(first.rows.arm, first.rows.context, features, slate=slate))


def filled(rows: Rows, size: int) -> Rows:
    """Make of each single arm's row the slate that has it in every place."""
    slate, features = trees.mapped(lambda x: x[:, None].repeat(size, 1), (rows.arm, rows.features))
    return Rows(rows.arm, rows.context, features, slate=slate)


def with_next_arms(arm: HostArray, size: int, num_arms: int) -> HostArray:
    """Return a slate for each arm, in which the next arms follow it round the list."""
    return (arm[:, None] + np.arange(size)) % num_arms


def members(batch: Batch) -> Batch:
    """Undo `joined`, in NumPy. Each member repeats the reward of its slate."""
    rows = batch.rows
    assert rows.slate is not None
    count, size = rows.slate.shape
    arm, features = trees.mapped(lambda x: x.reshape(-1, *x.shape[2:]), (rows.slate, rows.features))
    each = trees.take(
        batch._replace(rows=Rows(rows.arm, rows.context)), np.arange(count).repeat(size)
    )
    position = np.tile(np.arange(size), count)
    return each._replace(rows=Rows(arm, each.rows.context, features, position))


def logged_slates(batch: Batch) -> tuple[Batch, Integers]:
    """Join logged rows into whole slates, and return the number of each slate's first row."""
    position = batch.rows.position
    size = 1 if position is None else int(position.max()) + 1
    count = len(batch.weight)
    if size == 1:
        raise ValueError(
            "The model takes whole slates, but the log has no positions. Give it a row for each "
            "arm of each slate, and pass read_log their position=."
        )
    out_of_turn = np.append(position != np.arange(count) % size, count % size > 0)
    if out_of_turn.any():
        raise ValueError(
            f"The model takes whole slates, so the log's positions must run through all {size} for "
            f"each in turn, which they stop doing at row {out_of_turn.argmax()}. Sort the rows by "
            "decision and position, and leave out slates of other sizes."
        )
    first = np.arange(0, count, size)
    for name, shared in (("reward", batch.reward), ("context", batch.rows.context)):
        for x in trees.leaves(shared):
            expected = x[first.repeat(size)]
            differs = (x != expected) & ((x == x) | (expected == expected))  # NaN is a missing cell
            if differs.any():
                raise ValueError(
                    f"The model takes one {name} for a whole slate, but row "
                    f"{differs.reshape(count, -1).any(-1).argmax()} of the log differs from its "
                    f"slate's first. Repeat the slate's {name} in each of its rows."
                )
    return joined(batch, size), first
