"""Reads the ids, rewards and times that a caller reports."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from ppl_bandits.agent.feedback import additions
from ppl_bandits.agent.feedback.unseen import with_unseen, without_unseen
from ppl_bandits.agent.state.clock import Stamps
from ppl_bandits.agent.state.packed_rows import Words, split_rows
from ppl_bandits.agent.state.program import Program
from ppl_bandits.agent.state.records import Record
from ppl_bandits.agent.state.sticky_ids import Issued, given_id, id_before
from ppl_bandits.agent.store.base import DecisionStore
from ppl_bandits.inputs.columns import as_columns, conform, count_rows, encode, one_row
from ppl_bandits.inputs.containers import NameLike, is_list_like, listed, unwrapped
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
from ppl_bandits.system.arguments import check_choice
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Booleans, Columns, Name

_ONE_REWARD = (
    "The model takes one reward, so a dict's keys cannot name rewards. Pass that one by itself."
)
_PLAIN = frozenset({int, float, bool, np.int64, np.float64, np.bool_})
_IDS = (str, int, float, np.generic)
_FLOAT = struct.Struct("d")


def check_adding(store: DecisionStore, add: object) -> bool:
    """Return whether rewards are to be added, or raise if they cannot be."""
    check_choice("add", add, (False, True))
    if add and store.settings.window is None:
        raise ValueError(
            "add=True needs a window, inside which a reward may still change. Create the agent "
            "with window=, or report each reward once it is final."
        )
    if add and store.settings.delay is not None:
        raise ValueError(
            "add=True cannot be used with delay, which takes an open decision's reward for final "
            "once it has come. Report each reward whole, or create the agent without delay."
        )
    return bool(add)


def decisions(store: DecisionStore, ids: Sequence[object]) -> list[Record]:
    """Return the decisions that ids name, or raise."""
    if len(ids) == 1 and type(own := ids[0]) is int and (only := store.find([own])[0]):
        return [only]
    named = [x for x in ids if isinstance(x, _IDS)]
    found = store.find(named)
    records = list(filter(None, found))
    if len(records) < len(ids):
        known = {id(x) for x, record in zip(named, found, strict=True) if record}
        kept = f"among the last {store.settings.max_remembered:,} to be closed"
        raise ValueError(
            f"The id {next(x for x in ids if id(x) not in known)!r} is unknown. Pass "
            f"decision.id, of a decision that is pending or {kept}. One that was pruned, or "
            "made after the save or the copy that this agent came from, is not known."
        )
    if store.settings.sticky:
        return [
            _as_issued(store, id, record) if isinstance(id, Issued) else record
            for id, record in zip(ids, records, strict=True)
        ]
    return records


def _as_issued(store: DecisionStore, id: Issued, latest: Record) -> Record:
    """Return the decision that gave out an id. One from another agent names the `latest`."""
    record: Record | None = latest
    while record is not None and record.step > id.step:
        (record,) = store.find([id_before(record)])
    return record if record is not None and record.step == id.step else latest


def _packed(program: Program, rewards: Columns, add: bool) -> Words:
    """Return encoded rewards as words `[rows, numbers]`, in which equal numbers are equal."""
    form = program.example.reward
    rows = conform("reward", additions.completed(rewards, form) if add else rewards, form)
    words: Words = program.layout.reward.pack(jax.tree.map(lambda x: x + 0.0, rows))
    return words


def _tidied(program: Program | None, name: str, rewards: object) -> tuple[object, bool]:
    """Unwrap rewards, and tell whether they were a dict whose keys can only be labels."""
    rewards = as_columns(name, rewards)
    if type(rewards) is dict and program and not isinstance(program.example.reward, dict):
        return pd.Series(rewards, dtype=object).rename_axis("key"), True
    return aligned(**{name: rewards})[name], False


def of_one(store: DecisionStore, record: Record, reward: object, add: bool) -> bytes:
    """Read the reward of one decision, or the rewards of a slate in its order."""
    program = store.snapshot.bound
    form = program.example.reward
    if type(reward) in _PLAIN and record.size == 1 and getattr(form, "ndim", None) == 1:
        number = cast(float, reward)
        if abs(number) < 2**53:  # the usual reward, which needs none of the reading below
            return _FLOAT.pack(number + 0.0)
    if program.layout.slate_size:
        return _of_whole_slate(store, record, reward, add)
    if type(reward) is dict and record.size == 1 and (usual := _plain_parts(reward, form)):
        return usual
    if getattr(form, "ndim", None) == 1 and (usual := _plain_list(reward, record.size)):
        return usual
    seen = None
    if isinstance(reward, list | tuple | np.ndarray):  # rows of parts cannot be tidied with a None
        reward, seen = without_unseen(reward)
    uneven = add and additions.are_uneven(reward, form)
    keyed = False
    if not uneven:
        reward, keyed = _tidied(program, "reward", reward)
    if (
        isinstance(form, dict)
        and isinstance(reward, pd.Series)
        and not form.keys().isdisjoint(reward.index)
    ):
        reward = reward.to_dict()
    if (labels := labels_of(reward)) is not None:
        reward = _by_arm(store, record, reward, labels, keyed)
    if seen is None:
        reward, seen = without_unseen(reward)
    words = with_unseen(_rows(program, reward, seen, add=add, uneven=uneven), seen)
    if len(words) != record.size and (record.size or record.is_empty):
        raise ValueError(
            f"The decision {given_id(record)!r} played {record.size} arm(s), but got {len(words)} "
            "reward(s). Give one for each, in order, with None for any that was not seen."
        )
    return words.tobytes()


def _plain_parts(reward: dict[object, object], form: Columns) -> bytes | None:
    """Pack a reward that has one plain number for each of its parts; None for any other."""
    if not isinstance(form, dict) or reward.keys() != form.keys():
        return None
    if any(part.ndim != 1 for part in form.values()):
        return None
    return _plain_list([reward[name] for name in sorted(form)], len(form))  # as JAX orders them


def _plain_list(rewards: object, size: int) -> bytes | None:
    """Pack the usual rewards of a slate, which need no other reading; None for any others."""
    if type(rewards) is np.ndarray and rewards.dtype.kind in "bif" and rewards.ndim == 1:
        rewards = rewards.tolist()
    if type(rewards) is not list or len(rewards) != size:
        return None
    if not all(type(x) in _PLAIN and abs(x) < 2**53 for x in rewards):
        return None
    return b"".join([_FLOAT.pack(x + 0.0) for x in rewards])


def _rows(
    program: Program, reward: object, seen: Booleans | None, *, add: bool, uneven: bool
) -> Words:
    """Read the rewards of some rows, or of one."""
    if (isinstance(reward, list | tuple) and not reward) or (seen is not None and not seen.any()):
        return np.zeros((0, program.layout.reward.width), np.uint64)
    if uneven:
        return _packed(program, additions.of_uneven(reward), add)
    first = next(iter(reward.values()), None) if isinstance(reward, Mapping) else reward
    ndim = jax.tree.leaves(program.example.reward)[0].ndim
    if np.ndim(np.asarray(first, object)) < ndim:
        reward = one_row("reward", reward)
    return _packed(program, encode("reward", reward, None), add)


def _of_whole_slate(store: DecisionStore, record: Record, reward: object, add: bool) -> bytes:
    """Read a slate's one reward, and give it to the row of each member."""
    program = store.snapshot.bound
    reward, _ = _tidied(program, "reward", reward)
    if isinstance(program.example.reward, dict) and isinstance(reward, pd.Series):
        reward = reward.to_dict()
    words = _rows(program, reward, None, add=add, uneven=False)
    if len(words) != 1:
        raise ValueError(
            f"The model takes one reward for a whole slate, but the decision {given_id(record)!r} "
            f"got {len(words)}. Pass that one by itself."
        )
    return words.tobytes() * record.size


def _by_arm(
    store: DecisionStore, record: Record, reward: object, labels: pd.Index, keyed: bool
) -> object:
    """Put a decision's labelled rewards in the order of its arms."""
    arms = store.snapshot.setup.arms
    id = given_id(record)
    # One label that names no arm and no other decision, as in row[["click"]], can mislead nobody.
    alone = len(labels) == 1 and not (isinstance(labels[0], str) and store.find([labels[0]])[0])
    if not (keyed or arms.has_any(labels)) and (
        alone or are_positions(labels) or list(labels) == [id] or not could_be(labels, arms.names)
    ):
        return reward
    if record.size == 1 and is_default(labels):
        return reward
    if not record.rows and len(labels) > 1:
        raise ValueError(
            f"The decision {id!r} is closed, and without a log its arms are not kept. Pass its "
            "rewards as a list, in order."
        )
    if not record.rows:
        return reward
    played = [arms.names[slot] for slot in record.slots()]
    fix = _ONE_REWARD if keyed else BY_POSITION
    return in_order_of("reward", reward, played, f"the arms of the decision {id!r}", fix)


def by_id(
    given: object, ids: list[NameLike], rewards: object, keyed: bool, name: str = "rewards"
) -> object:
    """Put a labelled column in the order of the ids, by the rows of one table or by the ids."""
    if keyed:
        return in_order_of(name, rewards, ids, "the ids", _ONE_REWARD)
    labels = labels_of(rewards)
    rows = labels_of(given)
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
                f"The labels of {name} could be the ids or the rows of ids. To match by id, "
                f"pass {name}.to_dict(). {BY_POSITION}"
            )
    elif same_rows:
        return aligned(ids=given, **{name: rewards})[name]
    elif not could_be(labels, ids) and (
        rows is None or (is_default(rows) and are_row_numbers(labels))
    ):
        return rewards
    return in_order_of(name, rewards, ids, "the ids")


def of_many(
    store: DecisionStore,
    given: object,
    ids: list[NameLike],
    rewards: object,
    add: bool,
    *,
    in_slates: bool = False,
) -> list[bytes]:
    """Read the reward of one row for each of the `ids`, which were `given` so.

    Where they are rows `in_slates`, one may be None.
    """
    program = store.snapshot.program
    form = program.example.reward if program else None
    if isinstance(form, dict):
        rewards = _as_rows(ids, rewards, form)
    if in_slates:
        assert program is not None
        rewards, seen = without_unseen(in_order_of_ids(program, given, ids, rewards))
        uneven = add and additions.are_uneven(rewards, form)
        words = _rows(
            program,
            as_columns("rewards", rewards) if not uneven else rewards,
            seen,
            add=add,
            uneven=uneven,
        )
        words = with_unseen(words, seen)
        if len(words) != len(ids):
            raise ValueError(f"Give one reward for each id, but got {len(words)} for {len(ids)}.")
        return split_rows(words)
    if add and additions.are_uneven(rewards, form):
        encoded = additions.of_uneven(by_id(given, ids, rewards, keyed=False))
    else:
        rewards, keyed = _tidied(program, "rewards", rewards)
        encoded = encode("reward", by_id(given, ids, rewards, keyed), None)
    if (count := count_rows(rewards=encoded)) != len(ids):
        raise ValueError(f"Give one reward for each id, but got {count} for {len(ids)}.")
    return split_rows(_packed(program, encoded, add)) if program and ids else []


def of_each(
    store: DecisionStore,
    given: object,
    ids: list[NameLike],
    records: list[Record],
    rewards: object,
    add: object,
) -> tuple[list[bytes], list[bool]]:
    """Read each id's reward as `of_one` does, and whether it is to be added."""
    rewards = unwrapped("rewards", rewards)
    if isinstance(rewards, Mapping | pd.DataFrame):
        raise ValueError("Beside a list for add, rewards must list each id's reward, in order.")
    flags = listed("add", by_id(given, ids, unwrapped("add", add), keyed=False, name="add"), None)
    each = listed("rewards", by_id(given, ids, rewards, keyed=False), None)
    if not len(flags) == len(each) == len(ids):
        raise ValueError(
            f"Give one reward and one add for each of the {len(ids)} ids, but got {len(each)} "
            f"and {len(flags)}."
        )
    adding = [flag is not False and check_adding(store, flag) for flag in flags]
    reports = zip(records, each, adding, strict=True)
    return [of_one(store, *report) for report in reports], adding


def in_order_of_ids(program: Program, given: object, ids: list[NameLike], rewards: object) -> Any:
    """Put any rewards that have labels in the order of the ids, and leave their entries unread."""
    rewards = unwrapped("rewards", rewards)
    form = program.example.reward
    parts = form.keys() if isinstance(form, dict) else set()
    if type(rewards) is dict and parts.isdisjoint(rewards):
        return by_id(given, ids, pd.Series(rewards, dtype=object).rename_axis("key"), keyed=True)
    if isinstance(rewards, Iterator):
        return listed("rewards", rewards)
    return by_id(given, ids, aligned(rewards=rewards)["rewards"], keyed=False)


def _as_rows(ids: list[NameLike], rewards: object, form: Mapping[Name, object]) -> object:
    """List rewards of several parts that come one by one, or in a dict by id."""
    if isinstance(rewards, Iterator):
        return listed("rewards", rewards)
    if not (isinstance(rewards, Mapping) and rewards and form.keys().isdisjoint(rewards)):
        return rewards
    if not all(isinstance(row, Mapping) for row in rewards.values()):
        return rewards
    each = pd.Series(rewards, dtype=object).rename_axis("key")
    return listed("rewards", in_order_of("rewards", each, ids, "the ids"), None)


def times_of_many(
    store: DecisionStore, given: object, ids: list[NameLike], time: object
) -> Stamps | None:
    """Read one time for all the `ids`, or one for each."""
    time = unwrapped("time", time)
    clock = store.clock
    if time is None:
        return None
    if not is_list_like(time):
        return clock.read_one(time, store.settings)
    keyed = isinstance(time, Mapping)
    time = pd.Series(time, dtype=object).rename_axis("key") if keyed else time
    each = listed("time", by_id(given, ids, time, keyed, "time"), None)
    if len(each) != len(ids):
        raise ValueError(f"Give one time, or one for each id, but got {len(each)} for {len(ids)}.")
    return clock.read_each(each, store.settings)
