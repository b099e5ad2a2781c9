"""Teaches an agent rows from the past, each named batch once."""

import hashlib
from typing import Any

import jax
import numpy as np

from ppl_bandits.agent import watching
from ppl_bandits.agent.core import Core, flatten_rewards
from ppl_bandits.agent.from_log import log_inputs
from ppl_bandits.inputs.columns import Categories, conform, encode
from ppl_bandits.inputs.containers import listed
from ppl_bandits.inputs.labels import aligned, check_not_by_arm
from ppl_bandits.inputs.names import plain_name
from ppl_bandits.inputs.occasions import Occasions, read_occasions, repetitions, tallied
from ppl_bandits.logs.log import Log, check_log, in_log_order
from ppl_bandits.modeling.signature import check_not_its_own
from ppl_bandits.modeling.totals import insufficient
from ppl_bandits.modeling.weighting import weighted
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.base import Policy
from ppl_bandits.policies.learner import Learner, ModelPolicy
from ppl_bandits.policies.model_free import UCB, Uniform
from ppl_bandits.rounds import Batch, Rows

_ONE_BY_ONE = "bernoulli_trial and predictor replace the reward of each occasion"


def learn(
    core: Core, arm: Any, reward: Any, inputs: dict[str, Any], counting: dict[str, Any], id: Any
) -> None:
    """Update on rows or on a log, as if they had been decided just now.

    `inputs` holds the context and the features, and `counting` the weight and the trials.
    """
    id, categories = None if id is None else plain_name(id, "An id"), dict(core.categories)
    if isinstance(core.policy, ModelPolicy):
        check_not_its_own(core.policy.model, counting)
    if not isinstance(arm, Log):
        rows, occasions = _from_arguments(core, arm, reward, inputs | counting, categories)
    elif all(x is None for x in (reward, *inputs.values())):
        rows, occasions = _from_log(core, arm, counting, categories)
    else:
        raise ValueError(
            "A log takes the place of all the data, so pass it alone, or with weight, trials or id."
        )
    content = "" if id is None else _content(core, rows, occasions)
    if id in core.batches:
        if core.batches[id] != content:
            raise ValueError(
                f"The batch {id!r} was already learnt, with different data. What has been learnt "
                "cannot be changed; pass any further rows under a new id."
            )
        return
    if len((occasions := occasions.counted()).row):
        core.note_columns(context=rows.context, features=rows.features)
        _teach(core, take(rows, occasions.row), occasions, categories)
    if id is not None:
        core.batches[id] = content
    core.report()


def _from_arguments(
    core: Core, arm: Any, reward: Any, others: dict[str, Any], categories: Categories
) -> tuple[Rows, Occasions]:
    if isinstance(arm, str) or not hasattr(arm, "__len__"):
        raise ValueError(f"arm must list the arm of each row, or be a log, but got {arm!r}.")
    if reward is None:
        raise ValueError("learn needs each row's reward. Pass reward=, or a log in place of arm.")
    if others["features"] is not None and core.roster.features is not None:
        raise ValueError("The arms have fixed features, from `arms`. Leave features out.")
    given = aligned(arm=arm, reward=reward, **others)
    arm = given.pop("arm")
    slots = core.roster.slots(listed("arm", arm, None), retired=True)
    check_not_by_arm(arm, given)
    rows = Rows(slots, *(encode(name, given[name], categories) for name in ("context", "features")))
    reward = encode("reward", given["reward"], None)
    return rows, read_occasions(given["weight"], given["trials"], reward, **rows._asdict())


def _from_log(
    core: Core, log: Log, counting: dict[str, Any], categories: Categories
) -> tuple[Rows, Occasions]:
    """Return a log's rows, with the inputs that the policy takes."""
    check_log(log)
    rows, reward, _ = log._batch
    slots = np.array(core.roster.latest_slot_of.find_written(log.arms))[rows.arm]
    if slots.min() < 0:
        raise ValueError(
            f"The log plays {log.arms[rows.arm[slots.argmin()]]!r}, which the agent lacks. Add "
            "that arm, or leave its rows out."
        )
    occasions = read_occasions(**in_log_order(log, **counting), reward=reward)
    return Rows(slots, *log_inputs(core, log, rows.features, categories)), occasions


def _teach(core: Core, rows: Rows, occasions: Occasions, categories: Categories) -> None:
    features = take(core.roster.features, rows.arm) if rows.features is None else rows.features
    brain, context, features = core.fitted_to(rows.arm, rows.context, features, categories, lead=1)
    occasions = occasions._replace(reward=conform("reward", occasions.reward, brain.example.reward))
    rows = Rows(rows.arm, context, features)
    batch, behind = _batch_for(brain.policy, rows, occasions)
    if found := brain.objection(batch):
        place, message = found
        held = flatten_rewards(behind.reward)[place].tolist()
        raise ValueError(
            f"Row {behind.row[place]} has the reward {held}{behind.of_trials(place)}. {message}"
        )
    decided = np.full(len(batch.weight), core.counters.decisions)
    core.adopt(brain.taught(batch, decided, core.clock), categories)
    core.counters.updates += 1
    watching.note_past(core, rows, occasions)
    core.counts = tallied(core.counts, rows.arm, occasions.counts)


def _batch_for(policy: Policy, rows: Rows, occasions: Occasions) -> tuple[Batch, Occasions]:
    """Return what teaches `policy` as the occasions would, and the user's row behind each row."""
    if isinstance(policy, Learner) and policy.substitute is None:
        return weighted(policy.model, rows, occasions)
    if isinstance(policy, Learner):
        if occasions.trials is not None:
            raise insufficient(_ONE_BY_ONE)
        rows, occasions = take((rows, occasions), repetitions(occasions.weight, _ONE_BY_ONE))
        return Batch(rows, occasions.reward, np.ones(len(rows.arm))), occasions
    if occasions.trials is not None and type(policy) not in (UCB, Uniform):
        raise insufficient(f"{type(policy).__name__} has no model from which to prove that")
    return Batch(rows, occasions.mean_reward, occasions.counts), occasions


def _content(core: Core, rows: Rows, occasions: Occasions) -> str:
    """Hash what rows say, whatever their order and their types. Saved agents hold the result."""
    names, count = core.roster.names, len(rows.arm)
    first = {name: slot for slot, name in reversed(list(enumerate(names)))}  # an arm may return
    data = {
        "arm": np.array([first[name] for name in names])[rows.arm],
        "context": rows.context,
        "features": rows.features,
        "reward": occasions.reward,
        "weight": occasions.weight,
        "trials": np.ones(count) if occasions.trials is None else occasions.trials,
    }
    hasher, columns = hashlib.sha256(), []
    for path, array in jax.tree.leaves_with_path(data) if count else ():
        hasher.update(repr(([part.key for part in path], array.shape)).encode())
        numbers = array.reshape(count, -1) * 1  # booleans as integers
        # A whole number past 2**53 differs from its neighbours only in its remainder.
        columns += [numbers + 0.0, np.fmod(numbers, 4096) + 0.0]  # -0.0 + 0.0 is 0.0
    if columns:
        table = np.ascontiguousarray(np.hstack(columns), "<f8")
        hasher.update(np.sort(table.view(f"V{table[0].nbytes}"), axis=0).tobytes())
    return hasher.hexdigest()
