"""Reads rows from the past for an agent to learn, each named batch once."""

import hashlib

import jax
import numpy as np

from ppl_bandits.agent.feedback import past_logging, past_slates
from ppl_bandits.agent.feedback.log_inputs import log_inputs, log_reward
from ppl_bandits.agent.learning import revising
from ppl_bandits.agent.learning.outgrowing import fitted_to
from ppl_bandits.agent.learning.past_rows import checked_past
from ppl_bandits.agent.learning.scheduling import Updater
from ppl_bandits.agent.state.arm_table import ArmTable
from ppl_bandits.agent.state.growing import with_columns, with_slates_of
from ppl_bandits.agent.state.records import Logging, PastRows
from ppl_bandits.agent.state.snapshot import Snapshot
from ppl_bandits.inputs.columns import conform, encode
from ppl_bandits.inputs.containers import listed
from ppl_bandits.inputs.labels import aligned, check_not_by_arm
from ppl_bandits.inputs.levels import Draft
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.inputs.occasions import Occasions, read_occasions
from ppl_bandits.inputs.positions import read_positions
from ppl_bandits.logs.log import Log, check_log, in_log_order
from ppl_bandits.modeling.reading.signature import check_not_its_own
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.learner import ModelPolicy, takes_slates
from ppl_bandits.rounds import Rows


def learn(
    updater: Updater,
    arm: object,
    reward: object,
    inputs: dict[str, object],
    counting: dict[str, object],
    id: object,
    time: object,
) -> None:
    """Take rows or a log, as if they had been decided at their times, or else just now.

    `inputs` holds the context, features and position, and `counting` the weight and the trials.
    """
    store = updater.store
    id = None if id is None else plain_name(id, "An id")
    old = store.snapshot
    policy = old.setup.policy
    arms = old.setup.arms
    categories = store.vocabulary.draft(old)
    if isinstance(policy, ModelPolicy):
        check_not_its_own(policy.model, counting)
    whole = bool(old.setup.slate_size) or takes_slates(policy)
    if not isinstance(arm, Log):
        given = inputs | counting | {"time": time}
        if whole and inputs["position"] is None:
            arm, reward, given = past_slates.member_by_member(arm, reward, given)
        rows, occasions, time = _from_arguments(arms, arm, reward, given, categories)
        logging = Logging()
        if rows.position is not None and rows.position.any():
            logging = Logging(group=np.asarray(rows.position), in_slates=True)
    elif all(x is None for x in (reward, *inputs.values())):
        rows, occasions = _from_log(old, arm, counting, categories)
        logging = past_logging.of_log(arm, arms)
        time = in_log_order(arm, time=time)["time"]
        if time is None:
            past_logging.check_unit(arm, store)
    else:
        raise ValueError(
            "A log takes the place of all the data, so pass it alone, or with weight, trials, time "
            "or id."
        )
    logging = past_logging.with_times(logging, store, time, len(occasions.row))
    sized = (
        with_slates_of(old, past_slates.size_of_slates(rows, occasions))
        if whole and len(rows.arm)
        else old
    )
    digest = "" if id is None else _digest(arms, rows, occasions)
    if id is not None and (known := store.past_digest(id)) is not None:
        if known != digest:
            raise ValueError(
                f"The batch {id!r} was already learnt, with different data. What has been learnt "
                "cannot be changed; pass any further rows under a new id."
            )
        updater.after_storing()  # the first call may not have lived to learn it
        return
    data = None
    times = past_logging.on_clock(logging, store, len(occasions.row))
    occasions = occasions.counted()
    if len(occasions.row):
        rows = take(rows, occasions.row)
        new = with_columns(sized, context=rows.context, features=rows.features)
        if rows.features is None:
            rows = rows._replace(features=take(arms.features, rows.arm))
        new, rows = fitted_to(store, new, rows, categories, lead=1)
        reward = conform("reward", occasions.reward, new.bound.example.reward)
        data = rows, jax.tree.map(np.array, occasions._replace(reward=reward))
        checked_past(new.bound, PastRows(id, digest, 0, data))
        revising.revise(updater, old, new)
        if categories.new:
            store.add_levels(categories.additions())
    if data or id is not None:
        store.add_past(PastRows(id, digest, store.counters.decisions, data, times, logging))
    updater.after_storing()


def _from_arguments(
    arms: ArmTable,
    arm: object,
    reward: object,
    others: dict[str, object],
    categories: Draft,
) -> tuple[Rows, Occasions, object]:
    """Return the rows, and any times in their order."""
    if isinstance(arm, str) or not hasattr(arm, "__len__"):
        raise ValueError(f"arm must list the arm of each row, or be a log, but got {arm!r}.")
    if reward is None:
        raise ValueError("learn needs each row's reward. Pass reward=, or a log in place of arm.")
    if others["features"] is not None and arms.features is not None:
        raise ValueError("The arms have fixed features, from `arms`. Leave features out.")
    given = aligned(arm=arm, reward=reward, **others)
    arm = given.pop("arm")
    slots = arms.slots(listed("arm", arm, None), retired=True)
    check_not_by_arm(arm, given)
    rows = Rows(slots, *(encode(name, given[name], categories) for name in ("context", "features")))
    reward = encode("reward", given["reward"], None)
    occasions = read_occasions(given["weight"], given["trials"], reward, **rows._asdict())
    position = read_positions(given["position"], len(slots))
    return rows._replace(position=position), occasions, given["time"]


def _from_log(
    snapshot: Snapshot, log: Log, counting: dict[str, object], categories: Draft
) -> tuple[Rows, Occasions]:
    """Return a log's rows, with the inputs that the policy takes."""
    check_log(log)
    rows = log._batch.rows
    slots = np.array(snapshot.setup.arms.latest_slot_of.find_written(log.arms))[rows.arm]
    if slots.min() < 0:
        raise ValueError(
            f"The log plays {log.arms[rows.arm[slots.argmin()]]!r}, which the agent lacks. Add "
            "that arm, or leave its rows out."
        )
    counting = in_log_order(log, **counting)
    if log._trials is not None and counting["trials"] is not None:
        raise ValueError("The log has its own trials, from read_log. Leave trials out.")
    if log._trials is not None:
        counting["trials"] = log._trials
    rows = Rows(slots, *log_inputs(snapshot, log, rows.features, categories), log._position)
    return rows, read_occasions(**counting, reward=log_reward(snapshot, log, rows, categories))


def _digest(arms: ArmTable, rows: Rows, occasions: Occasions) -> str:
    """Hash what rows say, whatever their order and their types. Saved agents hold the result."""
    count = len(rows.arm)
    data = {
        "arm": arms.first_slots[rows.arm],
        "context": rows.context,
        "features": rows.features,
        "position": rows.position if np.any(rows.position) else None,
        "reward": occasions.reward,
        "weight": occasions.weight,
        "trials": np.ones(count) if occasions.trials is None else occasions.trials,
    }
    hasher = hashlib.sha256()
    columns = []
    for path, array in jax.tree.leaves_with_path(data) if count else ():
        hasher.update(repr(([part.key for part in path], array.shape)).encode())
        numbers = array.reshape(count, -1) * 1  # booleans as integers
        # A whole number past 2**53 differs from its neighbours only in its remainder.
        columns += [numbers + 0.0, np.fmod(numbers, 4096) + 0.0]  # -0.0 + 0.0 is 0.0
    if columns:
        table = np.ascontiguousarray(np.hstack(columns), "<f8")
        hasher.update(np.sort(table.view(f"V{table[0].nbytes}"), axis=0).tobytes())
    return hasher.hexdigest()
