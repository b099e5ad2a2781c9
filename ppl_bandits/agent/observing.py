"""Checks rewards against the ledger and the model, and hands them to the agent."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from ppl_bandits.agent.brain import Brain
from ppl_bandits.agent.core import Core, flatten_rewards
from ppl_bandits.agent.ledger import HELD, Reward, unflatten_rewards
from ppl_bandits.inputs.columns import as_columns, conform, count_rows, encode, one_row
from ppl_bandits.inputs.containers import listed
from ppl_bandits.inputs.labels import (
    BY_POSITION,
    aligned,
    are_positions,
    are_row_numbers,
    could_be,
    in_order_of,
    is_default,
    labels_of,
    reordering,
)
from ppl_bandits.rounds import Batch

_ONE_REWARD = (
    "The model takes one reward, so a dict's keys cannot name rewards. Pass that one by itself."
)


def _as_rows(brain: Brain, rewards: Any) -> Any:
    return conform("reward", encode("reward", rewards, None), brain.example.reward)


def _tidied(core: Core, name: str, rewards: Any) -> tuple[Any, bool]:
    """Unwrap rewards, and tell whether they were a dict whose keys can only be labels."""
    rewards = as_columns(name, rewards)
    if type(rewards) is dict and core.brain and not isinstance(core.brain.example.reward, dict):
        return pd.Series(rewards, dtype=object).rename_axis("key"), True
    return aligned(**{name: rewards})[name], False


def _is_known(core: Core, id: Any) -> bool:
    return id in core.ledger.open or id in core.ledger.settled


def _size(core: Core, id: Any) -> int:
    """Return how many arms a known decision played; 0 if that has been forgotten."""
    ledger = core.ledger
    if not isinstance(id, str | int | float | np.generic) or not _is_known(core, id):
        raise ValueError(
            f"The id {id!r} is unknown. Pass decision.id, of a decision that is pending or among "
            f"the last {ledger.max_remembered:,} to be closed."
        )
    if (first := ledger.first_row(id)) is not None:
        return len(ledger.span(first))
    return len(ledger.settled[id] or ()) // int(ledger.table.dtype["reward"].shape[0])


def observe_one(core: Core, id: Any, reward: Any, time: Any) -> None:
    """Take the reward of one decision, or the rewards of a slate in its order."""
    size = _size(core, id)
    assert core.brain is not None
    form = core.brain.example.reward
    reward, keyed = _tidied(core, "reward", reward)
    if (
        isinstance(form, dict)
        and isinstance(reward, pd.Series)
        and not form.keys().isdisjoint(reward.index)
    ):
        reward = reward.to_dict()
    if (labels := labels_of(reward)) is not None:
        reward = _by_arm(core, id, size, reward, labels, keyed)
    first = next(iter(reward.values()), None) if isinstance(reward, Mapping) else reward
    single = np.ndim(np.asarray(first, object)) < jax.tree.leaves(form)[0].ndim
    flat = flatten_rewards(_as_rows(core.brain, one_row("reward", reward) if single else reward))
    if size not in (0, len(flat)):
        raise ValueError(
            f"The decision {id!r} played {size} arm(s), but got {len(flat)} reward(s). Give one "
            "for each, in order."
        )
    _observe(core, [id], [tuple(flat.ravel().tolist())], time)


def _by_arm(core: Core, id: Any, size: int, reward: Any, labels: pd.Index, keyed: bool) -> Any:
    """Put a decision's labelled rewards in the order of its arms."""
    ledger, roster = core.ledger, core.roster
    # One label that names no arm and no other decision, as in row[["click"]], can mislead nobody.
    alone = len(labels) == 1 and not (isinstance(labels[0], str) and _is_known(core, labels[0]))
    if not (keyed or roster.has_any(labels)) and (
        alone or are_positions(labels) or list(labels) == [id] or not could_be(labels, roster.names)
    ):
        return reward
    if size == 1 and is_default(labels):
        return reward
    first = ledger.find(id)
    if first is None and len(labels) > 1:
        raise ValueError(
            f"The decision {id!r} is closed, and without a log its arms are not kept. Pass its "
            "rewards as a list, in order."
        )
    if first is None:
        return reward
    played = [roster.names[slot] for slot in ledger.table["arm"][ledger.span(first)]]
    fix = _ONE_REWARD if keyed else BY_POSITION
    return in_order_of("reward", reward, played, f"the arms of the decision {id!r}", fix)


def _by_id(core: Core, given: Any, ids: list[Any], rewards: Any, keyed: bool) -> Any:
    """Put labelled rewards in the order of the ids, by the rows of one table or by the ids."""
    if keyed:
        return in_order_of("rewards", rewards, ids, "the ids", _ONE_REWARD)
    labels, rows = labels_of(rewards), labels_of(given)
    if labels is None or (rows is not None and rows.is_(labels)):  # columns of one table
        return rewards
    same_rows = rows is not None and reordering(labels, rows) is not None
    if set(labels) == set(ids):
        if (
            same_rows
            and rows is not None
            and list(rows) != ids
            and labels.name in (None, rows.name)
        ):
            raise ValueError(
                "The labels of rewards could be the ids or the rows of ids. To match by id, pass "
                f"rewards.to_dict(). {BY_POSITION}"
            )
    elif same_rows:
        return aligned(ids=given, rewards=rewards)["rewards"]
    elif not could_be(labels, ids) and (
        rows is None or (is_default(rows) and are_row_numbers(labels))
    ):
        return rewards
    return in_order_of("rewards", rewards, ids, "the ids")


def observe_many(core: Core, given: Any, rewards: Any, time: Any) -> None:
    """Take one reward for each of many single decisions."""
    ids = listed("ids", given, None)
    for id in ids:
        if _size(core, id) > 1:
            raise ValueError(f"The decision {id!r} is a slate. Pass its rewards to observe.")
    rewards = encode("reward", _by_id(core, given, ids, *_tidied(core, "rewards", rewards)), None)
    count = count_rows(rewards=rewards)
    if count != len(ids):
        raise ValueError(f"Give one reward for each id, but got {count} for {len(ids)}.")
    flat = flatten_rewards(_as_rows(core.brain, rewards)).tolist() if core.brain and ids else []
    _observe(core, ids, list(map(tuple, flat)), time)


def _observe(core: Core, ids: list[Any], rewards: list[Reward], time: Any) -> None:
    ledger, brain, when = core.ledger, core.brain, core.time(time)
    arrived: dict[Any, Reward] = {}
    for id, reward in zip(ids, rewards, strict=True):
        first = ledger.open.get(id)
        held = first is not None and ledger.table["status"][first] == HELD
        known = ledger.reward(first) if held else arrived.get(id) or ledger.settled.get(id)
        if known is None:
            arrived[id] = reward
        elif known != reward:
            raise ValueError(
                f"The decision {id!r} already has the reward {list(known)}, but got "
                f"{list(reward)}. "
                "A reward cannot be changed; report each once it is final."
            )
    firsts = {id: first for id in arrived if (first := ledger.first_row(id)) is not None}
    if firsts and brain is not None:
        places = [row for first in firsts.values() for row in ledger.span(first)]
        flat = np.array([x for id in firsts for x in arrived[id]]).reshape(len(places), -1)
        rows = ledger.inputs(ledger.table[places], brain.example)
        batch = Batch(rows, unflatten_rewards(flat, brain.example), np.ones(len(places)))
        if found := brain.objection(batch):
            row, message = found
            raise ValueError(
                f"The decision {ledger.ids[places[row]]!r} got the reward {flat[row].tolist()}. "
                f"{message}"
            )
    core.receive(brain, arrived, when)
    core.report()
