"""Checks rewards against the ledger and the model, and hands them to the agent."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from ppl_bandits.agent.brain import Brain
from ppl_bandits.agent.core import Core, flatten_rewards
from ppl_bandits.agent.ledger import HELD, Reward, unflatten_rewards
from ppl_bandits.logs.inputs import conform, count_rows, encode, is_labelled, one_row
from ppl_bandits.logs.log import unit_rows
from ppl_bandits.modeling.data import as_arrays
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch


def _as_rows(brain: Brain, rewards: Any) -> Any:
    if isinstance(rewards, list | tuple) and rewards and isinstance(rewards[0], Mapping):
        rewards = encode("reward", rewards, {})
    return conform("reward", as_arrays("reward", rewards), brain.example.reward)


def _size(core: Core, id: Any) -> int:
    """Return how many arms a known decision played; 0 if that has been forgotten."""
    ledger = core.ledger
    if not isinstance(id, str | int | float | np.generic) or (
        id not in ledger.open and id not in ledger.settled
    ):
        raise ValueError(
            f"The id {id!r} is unknown. Pass decision.id, of a decision that is pending or among "
            f"the last {ledger.max_remembered:,} to be closed."
        )
    if id in ledger.open:
        return len(ledger.span(ledger.open[id]))
    return len(ledger.settled[id] or ()) // int(ledger.table.dtype["reward"].shape[0])


def observe_one(core: Core, id: Any, reward: Any, time: Any) -> None:
    """Take the reward of one decision, or the rewards of a slate in its order."""
    size = _size(core, id)
    assert core.brain is not None
    form = core.brain.example.reward
    if is_labelled(reward) and id in core.ledger.open:
        played = core.ledger.table["arm"][core.ledger.span(core.ledger.open[id])]
        reward = _in_order(reward, [core.roster.names[slot] for slot in played])
    first = next(iter(reward.values()), None) if isinstance(reward, Mapping) else reward
    listed = isinstance(first, list | tuple) and any(isinstance(x, Mapping) for x in first)
    single = not listed and np.ndim(np.asarray(first, object)) < jax.tree.leaves(form)[0].ndim
    flat = flatten_rewards(_as_rows(core.brain, one_row(reward, "reward") if single else reward))
    if size not in (0, len(flat)):
        raise ValueError(
            f"The decision {id!r} played {size} arm(s), but got {len(flat)} reward(s). Give one "
            "for each, in order."
        )
    _observe(core, [id], [tuple(flat.ravel().tolist())], time)


def _in_order(rewards: Any, labels: list[Any]) -> Any:
    """Return rewards that are indexed by these very labels in their order, and others as is."""
    return rewards.loc[labels] if set(rewards.index) == set(labels) else rewards


def listed_ids(ids: Any) -> list[Any]:
    """Return a caller's ids as a list."""
    if not pd.api.types.is_list_like(ids, allow_sets=False):
        raise ValueError(f"ids must be a list, in order, but got {ids!r}.")
    return list(ids.tolist() if hasattr(ids, "tolist") else ids)


def observe_many(core: Core, given: Any, rewards: Any, time: Any) -> None:
    """Take one reward for each of many single decisions."""
    ids = listed_ids(given)
    beside = isinstance(given, pd.Series) and given.index.equals(getattr(rewards, "index", None))
    if is_labelled(rewards) and not beside:
        rewards = _in_order(rewards, ids)
    for id in ids:
        if _size(core, id) > 1:
            raise ValueError(f"The decision {id!r} is a slate. Pass its rewards to observe.")
    count = count_rows("rewards", encode("reward", rewards, {}))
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
    pending = [id for id in arrived if id in ledger.open]
    if pending and brain is not None:
        places = [row for id in pending for row in ledger.span(ledger.open[id])]
        flat = np.array([x for id in pending for x in arrived[id]]).reshape(len(places), -1)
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


def learn(core: Core, arm: Any, reward: Any, context: Any, features: Any) -> None:
    """Update on past rows, as if they had been decided just now."""
    if isinstance(arm, str) or not hasattr(arm, "__len__"):
        raise ValueError(f"arm must list the arm of each row, but got {arm!r}.")
    roster, categories = core.roster, dict(core.categories)
    slots, context = roster.slots(arm, retired=True), encode("context", context, categories)
    if features is not None and roster.features is not None:
        raise ValueError("The arms have fixed features, from `arms`. Leave features out.")
    features = (
        take(roster.features, slots)
        if features is None
        else encode("features", features, categories)
    )
    reward = encode("reward", reward, {})
    if not count_rows("arm, reward, context and features", (slots, reward, context, features)):
        return
    brain, context, features = core.fitted_to(slots, context, features, lead=1)
    batch = unit_rows(slots, context, features, _as_rows(brain, reward))
    if found := brain.objection(batch):
        held = flatten_rewards(batch.reward)[found[0]].tolist()
        raise ValueError(f"Row {found[0]} has the reward {held}. {found[1]}")
    core.adopt(
        brain.taught(batch, np.full(len(slots), core.counters.decisions), core.clock), categories
    )
    core.counters.updates += 1
    np.add.at(core.counts, slots, 1)
    core.report()
